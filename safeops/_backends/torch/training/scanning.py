"""torch's part in `safeops.scan` and `safeops.without`."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Callable
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.utils import data

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.training.loader import LOADERS
from safeops._causes.rows import reloading
from safeops._causes.rows.loaders import Source
from safeops._causes.scan import scanners, sources
from safeops._causes.scan.scanners import Gradients, SavedModels, Scanner
from safeops._causes.scan.sources import RowSource
from safeops._causes.scan.unwanted import RestOfStream, Unwanted
from safeops._core.errors import ConfigError

_CONSTANT_FROM = 2**20  # an integer buffer this large is a quantised weight, which would not fit in memory twice


def _ranks() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class _SavedModules(SavedModels):
    def __init__(self) -> None:
        self._modules = [each for each in scanners.instances(Module) if internals.is_built(each)]
        self._weights = {id(each): each for module in self._modules for each in module.parameters(recurse=False)}
        if _ranks()[1] > 1 and any(map(internals.is_sharded, self._modules)):
            raise ConfigError("scan: a sharded model needs all ranks to run the same batches. Scan before sharding it.")
        self._gradients = [(weight, weight.grad) for weight in self._weights.values() if weight.is_leaf]
        self._buffers = [(buffers, dict(buffers)) for buffers in map(internals.buffers_of, self._modules) if buffers]
        tensors = [each for _, buffers in self._buffers for each in buffers.values()]
        tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)  # with `max_norm`, a lookup rescales its rows
        tensors += [module.weight for module in self._modules if isinstance(module, tables) and module.max_norm]
        self._copies = [(each, each.detach().clone()) for each in tensors if _may_change(each)]
        self._undo = contextlib.ExitStack()
        for module in self._modules if _ranks()[1] > 1 else ():
            self._keep_to_this_rank(module)

    def _keep_to_this_rank(self, module: Any) -> None:
        """Ranks run different numbers of batches, so a collective in one would hang."""
        if isinstance(module, torch.nn.SyncBatchNorm):
            self._undo.enter_context(mock.patch.object(module, "training", False))
        elif isinstance(module, torch.nn.parallel.DistributedDataParallel):
            self._undo.enter_context(mock.patch.object(module, "forward", module.module.__call__))

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        """The longest name of each weight, which is that in its whole model."""
        pairs = [(name, id(weight)) for module in self._modules for name, weight in module.named_parameters()]
        return {key: name for name, key in sorted(pairs, key=lambda pair: len(pair[0]))}

    def run(self, forward: Callable[[], Any], backward: bool) -> Gradients:
        with torch.set_grad_enabled(backward):
            loss = forward()
            if not backward:
                return ()
            if not loss.requires_grad:
                raise ConfigError("scan: with backward=True, the loss that step returns must have a gradient.")
            for weight, _ in self._gradients:
                weight.grad = None
            loss.backward()
        pairs = ((weight, weight.grad) for weight, _ in self._gradients if weight.grad is not None)
        dense = ((weight, internals.sparse_values(each) if each.is_sparse else each) for weight, each in pairs)
        return [(self._names[id(weight)], each) for weight, each in dense if BACKEND.has_values(each)]

    def restore(self) -> None:
        for buffers, before in self._buffers:
            buffers.update(before)
        for tensor, values in self._copies:
            if tensor.shape != values.shape:  # a quantisation observer resizes its buffers
                tensor.resize_as_(values)
            tensor.data.copy_(values)

    def close(self) -> None:
        for weight, gradient in self._gradients:
            weight.grad = gradient
        self._undo.close()


def _may_change(tensor: Any) -> bool:
    if tensor is None or torch.nn.parameter.is_lazy(tensor) or not BACKEND.has_values(tensor) or tensor.is_inference():
        return False
    is_expanded = BACKEND.stored(tensor) is not tensor
    return not is_expanded and (tensor.is_floating_point() or tensor.numel() < _CONSTANT_FROM)


def _known_keys(sampler: Any) -> Sequence[Any] | None:
    """Every key that one of torch's own samplers can give, on any rank and in any epoch."""
    if isinstance(sampler, (data.SequentialSampler, data.RandomSampler)):
        return range(len(sampler.data_source))
    if isinstance(sampler, data.DistributedSampler):
        return range(len(sampler.dataset))
    if isinstance(sampler, data.WeightedRandomSampler):
        return list(sampler.weights.nonzero().flatten().tolist())
    return sampler.indices if isinstance(sampler, data.SubsetRandomSampler) else None


def _copied(sampler: Any) -> Iterable[Any]:
    """A pass over a sampler of the user's own, which leaves its epoch and its generator as they are."""
    if not hasattr(sampler, "__dict__"):
        return sampler  # type: ignore[no-any-return]
    twin = copy.copy(sampler)
    for name, value in vars(sampler).items():
        if name == "drop_last":
            twin.drop_last = False
        elif isinstance(value, torch.Generator):
            vars(twin)[name] = torch.Generator(value.device).set_state(value.get_state())
        elif isinstance(value, data.Sampler):
            vars(twin)[name] = _copied(value)
    return twin  # type: ignore[no-any-return]


def _indexed(loader: Any, source: Source, deliver: Callable[[Any], Any]) -> RowSource:
    outer = loader.batch_sampler if source.batched else loader.sampler
    # Accelerate shards a batch sampler with a wrapper, and Ultralytics repeats one for ever.
    is_sharded = type(outer).__name__ == "BatchSamplerShard"
    inner = getattr(outer, "batch_sampler" if is_sharded else "sampler", None)
    sampler: Any = inner if is_sharded or isinstance(inner, data.BatchSampler) else outer
    size = sampler.batch_size if type(sampler).__iter__ is data.BatchSampler.__iter__ else None
    sampler = sampler if size is None else sampler.sampler
    is_sharded |= isinstance(sampler, data.DistributedSampler)
    rank, ranks = _ranks() if is_sharded else (0, 1)
    keys = _known_keys(sampler)
    drawn: Iterable[Any] = itertools.islice(_copied(sampler) if keys is None else keys, rank, None, ranks)
    total = None if keys is None else math.ceil((len(keys) - rank) / ranks)
    rows = sources.Indexed(LOADERS, source, drawn if size is None else sources.in_batches(drawn, size), total, deliver)
    rows.is_share = is_sharded or keys is None
    return rows


class _RestOfStream(RestOfStream, data.IterableDataset):  # type: ignore[misc]
    def is_split_among_workers(self) -> bool:
        return getattr(data.get_worker_info(), "num_workers", 1) > 1


class TorchScanner(Scanner):
    backend = BACKEND

    def rows_of(self, loader: Any) -> RowSource | None:
        if not isinstance(loader, data.DataLoader):
            return None
        # Accelerate's loaders move each batch to their device.
        device, accelerate = getattr(loader, "device", None), sys.modules.get("accelerate.utils")
        deliver: Callable[[Any], Any] = lambda batch: batch  # noqa: E731
        if device is not None and accelerate is not None:
            deliver = functools.partial(accelerate.send_to_device, device=device)
        dataset, collate = loader.dataset, loader.collate_fn
        if isinstance(dataset, data.IterableDataset):
            size = loader.batch_size
            return sources.Streamed(dataset, size or 1, lambda rows: deliver(collate(rows if size else rows[0])))
        context = loader.multiprocessing_context
        workers = (loader.num_workers, loader.worker_init_fn, context and context.get_start_method())
        return _indexed(loader, Source(dataset, collate, loader.batch_sampler is not None, *workers), deliver)

    def save_models(self) -> SavedModels:
        return _SavedModules()

    def random_streams_kept(self) -> AbstractContextManager[None]:
        return reloading.random_streams_kept(LOADERS.random_state, LOADERS.set_random_state)

    def rank(self) -> int:
        return _ranks()[0]

    def gather(self, value: Any) -> list[Any]:
        values = [value] * _ranks()[1]
        if len(values) > 1:
            dist.all_gather_object(values, value)
        return values

    def without(self, dataset: Any, unwanted: Unwanted) -> Any:
        if isinstance(dataset, data.IterableDataset):
            return _RestOfStream(dataset, unwanted.among(None))
        if isinstance(dataset, Tensor):
            return dataset[unwanted.kept(len(dataset), range(len(dataset)))]
        return unwanted.subset(LOADERS, dataset) if hasattr(dataset, "__getitem__") else None


SCANNER = TorchScanner()
