"""Paddle's part in `safeops.scan` and `safeops.without`."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Callable

import numpy as np
import paddle
from paddle.io.dataloader import collate

from safeops._backends.paddle import tensors
from safeops._backends.paddle.adapter import BACKEND
from safeops._backends.paddle.training.loader import LOADERS
from safeops._causes.rows import reloading
from safeops._causes.rows.loaders import Source
from safeops._causes.scan import scanners, sources
from safeops._causes.scan.scanners import Gradients, SavedModels, Scanner
from safeops._causes.scan.sources import RowSource
from safeops._causes.scan.unwanted import RestOfStream, Unwanted


class _SavedLayers(SavedModels):
    def __init__(self) -> None:
        layers = [each for each in scanners.instances(paddle.nn.Layer) if "_parameters" in vars(each)]
        named = [pair for layer in layers for pair in (*layer.named_parameters(), *layer.named_buffers())]
        # The longest name of each is that in its whole model. A norm's statistics are parameters with no gradient.
        found = {id(tensor): (name, tensor) for name, tensor in sorted(named, key=lambda pair: len(pair[0]))}.values()
        found = [pair for pair in found if isinstance(pair[1], paddle.Tensor) and pair[1]._is_initialized()]  # type: ignore[assignment]
        self._weights = [(name, tensor) for name, tensor in found if not tensor.stop_gradient]
        self._copies = [(tensor, tensor.detach().clone()) for _, tensor in found if tensor.stop_gradient]

    def run(self, forward: Callable[[], Any], backward: bool) -> Gradients:
        with paddle.set_grad_enabled(backward):
            loss = forward()
            if not backward:
                return ()
            gradients = paddle.grad(loss, [weight for _, weight in self._weights], allow_unused=True)
        pairs = zip(self._weights, gradients)
        return [(name, each) for (name, _), each in pairs if each is not None and tensors.is_dense(each)]

    def restore(self) -> None:
        with paddle.no_grad():
            for tensor, values in self._copies:
                paddle.assign(values, tensor)


def _as_tensors(value: Any) -> Any:
    """As the loader does with what its collate function returns."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return paddle.to_tensor(value)
    if isinstance(value, Mapping):
        return {key: _as_tensors(item) for key, item in value.items()}
    return list(map(_as_tensors, value)) if isinstance(value, (list, tuple)) else value


def _delivered(batch: Any) -> Any:
    return _as_tensors([batch] if isinstance(batch, (np.ndarray, paddle.Tensor, numbers.Number)) else batch)


class _RestOfStream(RestOfStream, paddle.io.IterableDataset):  # type: ignore[misc]
    def is_split_among_workers(self) -> bool:
        return getattr(paddle.io.get_worker_info(), "num_workers", 1) > 1


class PaddleScanner(Scanner):
    backend = BACKEND

    def rows_of(self, loader: Any) -> RowSource | None:
        if not isinstance(loader, paddle.io.DataLoader):
            return None
        dataset, sampler, batched = loader.dataset, loader.batch_sampler, loader.auto_collate_batch
        join = loader.collate_fn or (collate.default_collate_fn if batched else collate.default_convert_fn)
        if isinstance(dataset, paddle.io.IterableDataset):
            size = loader.batch_size if batched else 1
            return sources.Streamed(dataset, size, lambda rows: _delivered(join(rows if batched else rows[0])))
        source = Source(dataset, join, batched, loader.num_workers, loader.worker_init_fn)
        is_whole = type(getattr(sampler, "sampler", None)) in (paddle.io.SequenceSampler, paddle.io.RandomSampler)
        if not batched:
            drawn: Any = range(len(dataset))
        elif type(sampler) is paddle.io.DistributedBatchSampler or (
            is_whole and type(sampler) is paddle.io.BatchSampler
        ):
            drawn = sources.in_batches(range(len(dataset)), sampler.batch_size)
        else:
            drawn = copy.copy(sampler)
            drawn.drop_last = False
        return sources.Indexed(LOADERS, source, drawn, len(dataset), _delivered)

    def save_models(self) -> SavedModels:
        return _SavedLayers()

    def random_streams_kept(self) -> AbstractContextManager[None]:
        def restore(saved: Any) -> None:
            LOADERS.set_random_state(saved[0])
            paddle.set_rng_state(saved[1])

        return reloading.random_streams_kept(lambda: (LOADERS.random_state(), paddle.get_rng_state()), restore)

    def without(self, dataset: Any, unwanted: Unwanted) -> Any:
        if isinstance(dataset, paddle.io.IterableDataset):
            return _RestOfStream(dataset, unwanted.among(None))
        return unwanted.subset(LOADERS, dataset) if hasattr(dataset, "__getitem__") else None


SCANNER = PaddleScanner()
