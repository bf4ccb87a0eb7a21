"""What is kept of the latest batches: a few MiB in all, and nothing that keeps an object of the user's alive."""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Iterator
from types import MethodType
from typing import TYPE_CHECKING, Any

from safeops._causes.rows.loaders import Loaders, Source
from safeops._core import heap
from safeops._core.identity import ByIdentity
from safeops._core.runtime.state import state

if TYPE_CHECKING:
    from safeops._causes.rows.draws import Draw
    from safeops._causes.rows.fields import Field

MOST_BATCHES = 128
MOST_BYTES = 4 * 2**20


class _Handle:
    """Finds an object again after a fault, if it is still alive."""

    def __init__(self, value: Any, may_refer: bool = True) -> None:
        self.address, self._form = id(value), _form(value)
        self._reference: Any = None
        with contextlib.suppress(TypeError):  # a plain list, or a class with slots
            refer = weakref.WeakMethod if type(value) is MethodType else weakref.ref
            self._reference = refer(value) if may_refer else None

    def get(self) -> Any:
        if self._reference is not None:
            return self._reference()
        found = heap.at(self.address)
        return found if _form(found) == self._form else None


def _form(value: Any) -> tuple[int, int]:
    """Tells an object from a later one at the same address."""
    return id(type(value)), len(value) if type(value) is list else 0


class Feed:
    """One pass over one loader."""

    def __init__(self, loaders: Loaders, iterator: Any, clock: Iterator[int]) -> None:
        source = loaders.source(iterator)
        kind = type(source.dataset)
        self.loaders, self.name = loaders, kind.__name__
        self.batched, self.is_stacked = source.batched, source.batched and source.collate is loaders.stacker
        self._iterator = weakref.ref(iterator, self.end)
        # With a weak reference to it, a tensor could not be swapped, nor an array resized.
        self.dataset = _Handle(source.dataset, not (issubclass(kind, loaders.tensor) or kind.__module__ == "numpy"))
        self._collate = _Handle(source.collate)
        self._start_worker = None if source.start_worker is None else _Handle(source.start_worker)
        self._rest = source._replace(dataset=None, collate=None, start_worker=None)
        self.drawn: dict[int, Draw | None] = {}
        """The sampler's draws that await their batch, by their number."""
        self.delivered = 0
        self.direct = False  # a plain `for` takes its batches, so nothing runs ahead
        self.first_step = 0
        self.lead = 0
        """How many batches it gave before the first optimizer step: those of one step, and those fetched ahead."""
        self.fetching: int | None = None  # the thread that is waiting for a batch
        self.turn = threading.RLock()
        """Held while its dataset is read in this process. A dataset need not be safe for two threads at once."""
        self.ended: int | None = None  # by `state.clock`
        self._clock = clock
        self.is_too_slow = False  # loading a batch again has overrun the deadline

    def end(self, *_: Any) -> None:
        if self.ended is None:
            self.ended = next(self._clock)

    def source(self) -> Source | None:
        """None if the loader is gone."""
        iterator = self._iterator()
        if iterator is not None:
            return self.loaders.source(iterator)
        dataset, collate = self.dataset.get(), self._collate.get()
        start_worker = self._start_worker and self._start_worker.get()
        if dataset is None or collate is None or (self._start_worker and start_worker is None):
            return None
        return self._rest._replace(dataset=dataset, collate=collate, start_worker=start_worker)


class Batch:
    __slots__ = ("blamed", "copies", "draw", "excused", "feed", "misses", "number", "order", "size", "step", "thread")

    def __init__(self, feed: Feed, draw: Draw | None, order: int, step: int) -> None:
        self.feed, self.draw, self.order, self.step = feed, draw, order, step
        self.number, self.thread = feed.delivered, threading.get_ident()
        self.copies: list[Field] = []
        """Its small tensors, if it has no indices by which to load it again."""
        self.size = draw.size if draw else 0
        self.misses = 0  # the refusals that showed nothing in its loader while it was the latest batch
        self.blamed = False  # a refusal has named a sample of it
        self.excused = False  # it was in use at some refusal, so it may be bad although it was not refused


def recent() -> Recent:
    """This process's. It starts afresh after a fork, and after `disable`."""
    found: Recent = state.notes.get(Recent) or state.notes.setdefault(Recent, Recent())
    return found


class Recent:
    def __init__(self) -> None:
        self.feeds: ByIdentity[Any, Feed] = ByIdentity()
        """By the loader's iterator."""
        self._batches: collections.deque[Batch] = collections.deque()
        self._size = 0
        self._lock = threading.Lock()

    def add(self, batch: Batch) -> None:
        with self._lock:
            self._batches.append(batch)
            self._size += batch.size
            while len(self._batches) > MOST_BATCHES or self._size > MOST_BYTES:
                self._size -= self._batches.popleft().size

    def batches(self) -> list[Batch]:
        """Oldest first."""
        with self._lock:
            return list(self._batches)
