"""What is kept of the latest batches. It is bounded, and holds neither device memory nor a worker's shared memory."""

from __future__ import annotations

import abc
import collections
import contextlib
import threading
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from safeops._core.backend import Backend

if TYPE_CHECKING:
    from numpy.typing import NDArray

MOST_BATCHES = 128
MOST_COPIED = 32 * 2**20
MOST_LOANS = 4  # batches whose large tensors are kept alive
MOST_LENT = 128 * 2**20

Path = tuple[Any, ...]
"""The keys and positions that lead to a tensor in a batch."""


class Loaders(abc.ABC):
    """How the batches of one framework are kept."""

    backend: Backend
    tensor: type
    subset: type
    stackers: tuple[Any, ...]
    """The framework's own collate functions, which put the samples along the first dimension, in order."""

    @abc.abstractmethod
    def copy(self, tensor: Any) -> Any:
        """A private array or tensor with its values. None unless it is on the host."""

    @abc.abstractmethod
    def writes(self, tensor: Any) -> int | None:
        """A count of the changes made to it in place, if it has one."""

    def loan(self, tensor: Any) -> Any:
        """An alias that is harmless to keep alive for a few batches, or None."""
        return None


class Watched(NamedTuple):
    """A tensor that was not copied. It can be read for as long as it lives unchanged."""

    reference: weakref.ref[Any]
    writes: int | None


class Field(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: Any
    kept: Any  # a copy, a `Watched`, or None


class Collation(NamedTuple):
    """What a collate function may do to the samples, besides stacking them in order."""

    custom: bool = False
    reorders: bool = False
    joins: bool = False  # end to end, so that a sample may take any number of rows
    transposes: bool = False


class Feed:
    """One pass over one loader."""

    def __init__(self, loaders: Loaders, dataset: Any, collation: Collation, batched: bool) -> None:
        self.loaders, self.collation, self.batched = loaders, collation, batched
        self.name, self.is_subset = type(dataset).__name__, isinstance(dataset, loaders.subset)
        self.dataset = _weakly(dataset)  # it may own device memory
        self.drawn: dict[int, Any] = {}
        """The sampler's indices that await their batch, by the number of the draw."""
        self.delivered = 0
        self.direct = False  # a plain `for` takes its batches, so nothing runs ahead
        self.first_step = 0
        self.lead = 0
        """How many batches it gave before the first optimizer step: those of one step, and those fetched ahead."""
        self.fetching: int | None = None  # the thread that is waiting for a batch
        self.ended: int | None = None  # by `state.clock`


def _weakly(value: Any) -> weakref.ref[Any] | None:
    with contextlib.suppress(TypeError):  # a plain list
        return weakref.ref(value)
    return None


class Batch:
    __slots__ = (
        "blamed",
        "excused",
        "feed",
        "fields",
        "indices",
        "number",
        "order",
        "size",
        "step",
        "thread",
        "whole",
        "width",
    )

    def __init__(self, feed: Feed, indices: tuple[Any, ...] | None, order: int, step: int) -> None:
        self.feed, self.indices, self.order, self.step = feed, indices, order, step
        self.number, self.thread = feed.delivered, threading.get_ident()
        self.fields: list[Field] = []
        self.size = 0
        self.whole = True  # `fields` has all the numbers in it
        self.width = 0  # its length, if it is a tuple
        self.blamed = False  # a refusal has named a sample of it
        self.excused = False  # it was in use at some refusal

    def read(self, field: Field) -> NDArray[Any] | None:
        """The values as they were delivered, or None if those are gone."""
        kept, loaders = field.kept, self.feed.loaders
        if isinstance(kept, Watched):
            tensor = kept.reference()
            unchanged = tensor is not None and kept.writes is not None and loaders.writes(tensor) == kept.writes
            kept = tensor if unchanged else None
        return loaders.backend.to_numpy(kept) if isinstance(kept, loaders.tensor) else kept


class Recent:
    def __init__(self) -> None:
        self.feeds: weakref.WeakKeyDictionary[Any, Feed] = weakref.WeakKeyDictionary()
        """By the loader's iterator."""
        self._batches: collections.deque[Batch] = collections.deque()
        self._loans: collections.deque[tuple[list[Any], int]] = collections.deque()
        self._copied = self._lent = 0
        self._lock = threading.Lock()

    def add(self, batch: Batch, loans: list[Any], lent: int) -> None:
        with self._lock:
            self._batches.append(batch)
            self._copied += batch.size
            while len(self._batches) > MOST_BATCHES or self._copied > MOST_COPIED:
                self._copied -= self._batches.popleft().size
            if loans or self._loans:
                self._loans.append((loans, lent))
                self._lent += lent
                while len(self._loans) > MOST_LOANS or self._lent > MOST_LENT:
                    self._lent -= self._loans.popleft()[1]

    def batches(self) -> list[Batch]:
        """Oldest first."""
        with self._lock:
            return list(self._batches)
