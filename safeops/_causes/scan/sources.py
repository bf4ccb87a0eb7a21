"""The rows that a scan reads: by index, as the loader's own workers would, or from a stream.

The loader itself is never iterated, so its sampler, its generator and its workers stay as they are.
"""

from __future__ import annotations

import abc
import collections
import itertools
import math
import multiprocessing
import random
import signal
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any, Callable, NamedTuple

import numpy as np

from safeops._causes.rows import datasets, draws
from safeops._causes.rows.datasets import Sample
from safeops._causes.rows.loaders import Loaders, Source
from safeops._causes.rows.reloading import Reloader
from safeops._causes.scan.failures import Failure, failure
from safeops._core.checks.violations import Violation
from safeops._core.runtime.state import Rehearsal, state

_SPREAD = 32


class RowSource(abc.ABC):
    """A row is whatever `load` takes a list of."""

    total: int | None = None  # how many this process will read
    length: int | None = None  # of the dataset under any subsets
    is_share = False  # other ranks read other rows of the same dataset

    @abc.abstractmethod
    def batches(self) -> Iterator[tuple[list[Any], Any]]:
        """Each with its rows. One that could not be loaded is a `Failure`."""

    @abc.abstractmethod
    def load(self, rows: list[Any]) -> Any:
        """A batch of these rows, or a `Failure`."""

    @abc.abstractmethod
    def sample(self, row: Any) -> Sample: ...

    def annotated(self, violation: Violation) -> list[Sample]:
        """The rows that hold the refused value by the dataset's own annotations, if it has any."""
        return []

    def easily_missed(self) -> list[Any]:
        """Rows that random augmentation may have made to look good. One is repeated for each further try it needs."""
        return []

    def far_apart(self) -> list[Any]:
        """A few rows from all over the data, if they can be had."""
        return []

    def close(self) -> None:  # noqa: B027 - most have nothing to close
        pass


def in_batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while len(batch := list(itertools.islice(iterator, size))) == size:
        yield batch
    if batch:
        yield batch


def attempted(load: Callable[..., Any], *args: Any) -> Any:
    try:
        return load(*args)
    except Exception as error:
        return failure(error, "loading")


class Streamed(RowSource):
    """A row is a position in the stream, with the sample that was there."""

    def __init__(self, samples: Iterable[Any], size: int, collate: Callable[[list[Any]], Any]) -> None:
        self._samples, self._size, self._collate = samples, size, collate

    def batches(self) -> Iterator[tuple[list[Any], Any]]:
        return ((rows, self.load(rows)) for rows in in_batches(enumerate(self._samples), self._size))

    def load(self, rows: list[Any]) -> Any:
        # A collate function may take keys out of a sample, and this one may be needed again.
        return attempted(self._collate, [dict(sample) if type(sample) is dict else sample for _, sample in rows])

    def sample(self, row: Any) -> Sample:
        return Sample(row[0])


class _Reader(NamedTuple):
    loaders: Loaders
    source: Source

    def load(self, form: str, keys: list[Any]) -> Any:
        return attempted(self.loaders.fetch, self.source, draws.as_drawn(self.loaders, form, keys))

    def sample(self, form: str, key: Any) -> Sample:
        reloader = Reloader(self.loaders, self.source, math.inf)
        return datasets.sample(reloader, key, lambda key: self.load(form, [key]))


_reader: _Reader  # a worker's


def _start_worker(reader: _Reader, started: Any) -> None:
    global _reader
    _reader, state.rehearsal = reader, Rehearsal.SILENT
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the scan stops its workers itself
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with started.get_lock():
        number, started.value = started.value, started.value + 1
    random.seed(number)
    np.random.seed(number)
    reader.loaders.become_worker(reader.source, number)


def _in_worker(method: str, *args: Any) -> Any:
    return getattr(_reader, method)(*args)


class Indexed(RowSource):
    """A row is a key of the dataset. `deliver` does what the loader does to a batch last, such as move it."""

    def __init__(
        self, loaders: Loaders, source: Source, batches: Iterable[Any], total: int | None, deliver: Callable[[Any], Any]
    ) -> None:
        self._reader, self._draws, self._deliver, self._form = _Reader(loaders, source), batches, deliver, draws.LIST
        self.total, self.length = total, datasets.whole_length(loaders, source.dataset)
        self._pool: ProcessPoolExecutor | None = None
        self._first_keys: list[Any] = []

    def _ask(self, method: str, *args: Any) -> Future[Any]:
        source = self._reader.source
        if not source.workers:
            done: Future[Any] = Future()
            done.set_result(getattr(self._reader, method)(self._form, *args))
            return done
        if self._pool is None:
            context = multiprocessing.get_context(source.start_method)
            self._pool = ProcessPoolExecutor(source.workers, context, _start_worker, (self._reader, context.Value("i")))
        return self._pool.submit(_in_worker, method, self._form, *args)

    def _delivered(self, answer: Future[Any]) -> Any:
        try:
            batch = answer.result()
        except BrokenExecutor:
            raise RuntimeError("A worker of the scan died. Scan with num_workers=0 to see why.") from None
        return batch if isinstance(batch, Failure) else attempted(self._deliver, batch)

    def _keys(self, drawn: Any) -> list[Any]:
        loaders, source = self._reader
        draw = draws.keep(loaders, drawn, source.batched)
        if draw is None:  # keys of the user's own type, or very many
            self._form, keys = (draws.LIST, list(drawn)) if source.batched else (draws.ONE, [drawn])
        else:
            self._form, keys = draw.form, draw.keys(loaders)
        self._first_keys = self._first_keys or keys[:1]
        return keys

    def batches(self) -> Iterator[tuple[list[Any], Any]]:
        ahead: collections.deque[tuple[list[Any], Future[Any]]] = collections.deque()
        for keys in filter(None, map(self._keys, self._draws)):
            ahead.append((keys, self._ask("load", keys)))
            if len(ahead) > 2 * self._reader.source.workers:
                keys, answer = ahead.popleft()
                yield keys, self._delivered(answer)
        for keys, answer in ahead:
            yield keys, self._delivered(answer)

    def load(self, rows: list[Any]) -> Any:
        return self._delivered(self._ask("load", rows))

    def sample(self, row: Any) -> Sample:
        found: Sample = self._ask("sample", row).result()
        return found

    def annotated(self, violation: Violation) -> list[Sample]:
        return datasets.annotated(self._reader.source.dataset, violation)

    def easily_missed(self) -> list[Any]:
        return datasets.of_rare_classes(self._reader.source.dataset)

    def far_apart(self) -> list[Any]:
        return datasets.spread(self._reader.source, self._first_keys, _SPREAD)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
