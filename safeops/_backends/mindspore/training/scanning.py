"""MindSpore's part in `safeops.scan` and `safeops.without`. A row is an index into the first node of a pipeline."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import dataset as ds
from mindspore import nn, ops
from mindspore.dataset.engine import datasets as nodes

from safeops._backends.mindspore.adapter import BACKEND
from safeops._causes.rows import reloading
from safeops._causes.rows.datasets import Sample
from safeops._causes.scan import scanners, sources
from safeops._causes.scan.failures import Failure
from safeops._causes.scan.scanners import Gradients, SavedModels, Scanner
from safeops._causes.scan.sources import RowSource
from safeops._causes.scan.unwanted import Unwanted
from safeops._core.errors import ConfigError

_REORDERING = (nodes.ShuffleDataset, nodes.RepeatDataset)
_ROW_BY_ROW = (nodes.MapDataset, nodes.ProjectDataset, nodes.RenameDataset)
_BATCHING = (nodes.BatchDataset, getattr(nodes, "PaddedBatchDataset", nodes.BatchDataset))


class _SavedCells(SavedModels):
    def __init__(self) -> None:
        cells = [each for each in scanners.instances(nn.Cell) if "_params" in vars(each)]
        found = {id(each): each for cell in cells for each in cell.get_parameters(expand=False)}.values()
        self._weights = [each for each in found if each.requires_grad]
        self._copies = [(each, each.asnumpy().copy()) for each in found if not (each.requires_grad or each.has_init)]

    def run(self, forward: Callable[[], Any], backward: bool) -> Gradients:
        if not backward:
            forward()
            return ()
        gradients = ms.grad(forward, None, self._weights)()
        return [(weight.name, each) for weight, each in zip(self._weights, gradients) if BACKEND.is_tensor(each)]

    def restore(self) -> None:
        for parameter, values in self._copies:
            ops.assign(parameter, ms.Tensor(values, parameter.dtype))


def _chain(dataset: Any) -> list[Any]:
    """A pipeline's nodes from its end back to its source, or to where several sources meet."""
    return [dataset, *(_chain(dataset.children[0]) if len(dataset.children) == 1 else ())]


def _is_indexed(chain: list[Any]) -> bool:
    *steps, source = chain
    is_mappable = isinstance(source, nodes.MappableDataset) and hasattr(getattr(source, "source", []), "__getitem__")
    return is_mappable and all(isinstance(step, (*_REORDERING, *_ROW_BY_ROW, *_BATCHING)) for step in steps)


def _copy(chain: list[Any], sampler: Any = None, size: int | None = None) -> Any:
    """The same pipeline, with another sampler if one is given. With `size` it is in order, and drops no row."""
    result = None
    for node in reversed(chain):
        if size is None or not isinstance(node, _REORDERING):
            node = copy.copy(node)
            node.parent, node.dataset_size = [], None
            if result is not None:
                node.children, result.parent = [result], [node]
            elif sampler is not None:
                node.sampler, node.num_samples, node.num_shards, node.shard_id = sampler, 0, None, None
            if size is not None and isinstance(node, _BATCHING):
                node.batch_size, node.drop_remainder = size, False
            result = node
    return result


def _length(source: Any) -> int:
    return int(_copy([source], ds.SequentialSampler()).get_dataset_size())


def _items(dataset: Any, **options: Any) -> Iterator[Any]:
    return iter(dataset.create_tuple_iterator(num_epochs=1, **options))


class _Pipeline(RowSource):
    def __init__(self, chain: list[Any], size: int) -> None:
        self._chain, self._size = chain, size
        self.total = self.length = _length(chain[-1])

    def batches(self) -> Iterator[tuple[list[Any], Any]]:
        """An error ends a pipeline, perhaps before it has given the batches in front of the bad one."""
        running = None
        for rows in sources.in_batches(range(self.length or 0), self._size):
            running = running or _items(_copy(self._chain, ds.SequentialSampler(rows[0]), self._size))
            batch = sources.attempted(next, running)
            if isinstance(batch, Failure):
                running, batch = None, self.load(rows)
            yield rows, batch

    def load(self, rows: list[Any]) -> Any:
        return sources.attempted(lambda: next(_items(_copy(self._chain, ds.SubsetSampler(rows), len(rows)))))

    def sample(self, row: Any) -> Sample:
        return Sample(row)

    def far_apart(self) -> list[Any]:
        return list(range(0, self.length or 0, max((self.length or 0) // 32, 1)))


def _stacked(rows: list[Any]) -> list[Any]:
    return [ms.Tensor(np.stack(column)) for column in zip(*rows)]


class MindSporeScanner(Scanner):
    backend = BACKEND

    def rows_of(self, loader: Any) -> RowSource | None:
        if not isinstance(loader, nodes.Dataset):
            return None
        chain = _chain(loader)
        batching = [node for node in chain if isinstance(node, _BATCHING)]
        if _is_indexed(chain) and len(batching) < 2:
            return _Pipeline(chain, batching[0].batch_size if batching else 1)
        if type(loader) is nodes.BatchDataset and loader.per_batch_map is None and len(batching) == 1:
            return sources.Streamed(_items(_copy(chain[1:], size=1), output_numpy=True), loader.batch_size, _stacked)
        raise ConfigError(
            "scan: the rows of this pipeline have no indices, so it must end in a plain batch(), with no per_batch_map."
        )

    def save_models(self) -> SavedModels:
        return _SavedCells()

    def random_streams_kept(self) -> AbstractContextManager[None]:
        if hasattr(ms, "get_rng_state"):  # since 2.3
            return reloading.random_streams_kept(ms.get_rng_state, ms.set_rng_state)
        return reloading.random_streams_kept(lambda: None, lambda _: None)

    def without(self, dataset: Any, unwanted: Unwanted) -> Any:
        if not isinstance(dataset, nodes.Dataset):
            return None
        chain = _chain(dataset)
        source, sampler = chain[-1], getattr(chain[-1], "sampler", None)
        if not _is_indexed(chain) or type(sampler) not in (ds.SequentialSampler, ds.RandomSampler):
            raise ConfigError(
                "without: this pipeline has no indices, or has a sampler of its own or shards. "
                "Leave the rows out of the Python source that it reads."
            )
        length = _length(source)
        kind = ds.SubsetSampler if type(sampler) is ds.SequentialSampler else ds.SubsetRandomSampler
        return _copy(chain, kind(unwanted.kept(length, range(length)), source.sampler.num_samples or None))


SCANNER = MindSporeScanner()
