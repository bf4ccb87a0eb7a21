"""Note each batch that a loader delivers. A backend's hooks call this on every clean step, so it does little."""

from __future__ import annotations

import dataclasses
import dis
import inspect
import math
import numbers
import sys
import threading
import weakref
from collections.abc import Mapping
from types import FrameType
from typing import Any, Callable

import numpy as np

from safeops._core.evidence import console
from safeops._core.runtime.state import state
from safeops._core.samples import collation
from safeops._core.samples.batches import MOST_LENT, Batch, Collation, Feed, Field, Loaders, Path, Watched

_LARGEST_COPY = 256 * 2**10
_COPIED_PER_BATCH = 2**20
_MOST_PARTS = 512
_LONGEST_LIST = 4096
_CHARGE = 512  # bytes, for a field's own objects
_FOR = dis.opmap["FOR_ITER"]


def is_on() -> bool:
    """A scope that has yet to begin counts too: its first batch is loaded before it."""
    scope = state.current()
    return (scope is not None and scope.policy.mode.guards) or any(p.mode.guards for p in state.scope_policies())


def begin(iterator: Any, loaders: Loaders, dataset: Any, collate: Any, batched: bool) -> Feed:
    """A new pass. The iterator may have made others, if its workers persist."""
    try:
        collated = collation.of(collate, loaders.stackers)
    except Exception:  # the user's objects may refuse to be looked at
        collated = Collation(custom=True, reorders=True)
    if iterator in state.recent.feeds:
        _end(state.recent.feeds[iterator])
    feed = state.recent.feeds[iterator] = Feed(loaders, dataset, collated, batched)
    weakref.finalize(iterator, _abandon, weakref.ref(feed)).atexit = False
    return feed


def _end(feed: Feed) -> None:
    if feed.ended is None:
        feed.ended = next(state.clock)


def _abandon(reference: weakref.ref[Feed]) -> None:
    if (feed := reference()) is not None:
        _end(feed)


def indices(feed: Feed, drawn: Any) -> tuple[Any, ...] | None:
    """What a sampler gave, as plain numbers or strings. None if it is anything else. It never reads a device."""
    if type(drawn) is list and drawn and type(drawn[0]) is int:
        return tuple(drawn)
    drawn = _plain(feed, drawn)
    items = [_plain(feed, item) for item in drawn] if isinstance(drawn, (list, tuple, range)) else [drawn]
    if not feed.batched and isinstance(drawn, tuple):  # one key of several parts
        return None
    return tuple(items) if items and all(type(item) in (int, str) for item in items) else None


def _plain(feed: Feed, value: Any) -> Any:
    backend = feed.loaders.backend
    on_host = isinstance(value, feed.loaders.tensor) and backend.device(value) == "cpu"
    return value.tolist() if on_host or isinstance(value, (np.ndarray, np.generic)) else value


def deliver(feed: Feed, fetch: Callable[[Any], Any], iterator: Any, answered: Callable[[Feed, Any], Any]) -> Any:
    """Run the iterator's `__next__`. `answered` then takes from `feed.drawn` the indices that it has used up."""
    feed.fetching = threading.get_ident()
    try:
        data = fetch(iterator)
    except StopIteration:
        _end(feed)
        raise
    finally:
        feed.fetching = None
        used = answered(feed, iterator)
    if not feed.delivered:
        feed.direct, feed.first_step = _is_plain_loop(), state.step
    feed.lead += state.step == feed.first_step
    keeping = _Keeping(Batch(feed, used, next(state.clock), state.step))
    feed.delivered += 1
    try:
        keeping.walk(data, ())
    except Exception as error:  # a container of the user's own may fail, and their step must not
        keeping.batch.whole = False
        console.notice("batches", f"safeops cannot look into a batch ({error!r}), so its errors may name no sample.")
    state.recent.add(keeping.batch, keeping.loans, keeping.lent)
    return data


def _is_plain_loop() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("safeops._", "tqdm.")):
        frame = frame.f_back
    if frame is None or frame.f_code.co_flags & inspect.CO_GENERATOR:
        return False
    return frame.f_code.co_code[frame.f_lasti] == _FOR


class _Keeping:
    __slots__ = ("batch", "lent", "loaders", "loans", "parts")

    def __init__(self, batch: Batch) -> None:
        self.batch, self.loaders = batch, batch.feed.loaders
        self.loans: list[Any] = []
        self.lent = self.parts = 0

    def walk(self, value: Any, path: Path) -> None:
        self.parts += 1
        if isinstance(value, self.loaders.tensor):
            return self._tensor(value, path)
        if isinstance(value, (list, tuple)):
            if not value or isinstance(value[0], str):
                return None
            if type(value[0]) in (int, float) and len(value) <= _LONGEST_LIST and len(set(map(type, value))) == 1:
                return self._array(np.array(value), path)
            # A tuple at the top holds fields, however many the samples are. Its keys say so by being negative.
            if not path and isinstance(value, tuple):
                self.batch.width = len(value)
            items: Any = enumerate(value, 0 if path else -self.batch.width)
        elif isinstance(value, Mapping):
            items = (
                (key if type(key) is str else f"<{place}>", item) for place, (key, item) in enumerate(value.items())
            )
        elif isinstance(value, (np.ndarray, numbers.Real)):
            return self._array(np.asarray(value), path)
        elif dataclasses.is_dataclass(value):
            items = getattr(value, "__dict__", {}).items()
        else:
            self.batch.whole &= value is None or isinstance(value, (str, bytes))
            return None
        for key, item in items:
            if self.parts >= _MOST_PARTS or len(path) > 8:
                self.batch.whole = False
                break
            self.walk(item, (*path, key))
        return None

    def _fits(self, size: int) -> bool:
        return size <= _LARGEST_COPY and self.batch.size + size <= _COPIED_PER_BATCH

    def _add(self, path: Path, value: Any, kept: Any, size: int) -> None:
        self.batch.fields.append(Field(path, tuple(value.shape), value.dtype, kept))
        self.batch.size += size + _CHARGE

    def _array(self, array: Any, path: Path) -> None:
        if array.dtype.kind in "biuf":
            fits = self._fits(array.nbytes)
            self._add(path, array, np.array(array) if fits else None, array.nbytes * fits)

    def _tensor(self, tensor: Any, path: Path) -> None:
        loaders = self.loaders
        if not loaders.backend.has_values(tensor):
            self.batch.whole = False
            return
        size = math.prod(tensor.shape) * tensor.element_size()
        copy = loaders.copy(tensor) if self._fits(size) else None
        if copy is not None:
            self._add(path, tensor, copy, size)
            return
        loan = loaders.loan(tensor) if self.lent + size <= MOST_LENT else None
        if loan is not None:
            self.loans.append(loan)
            self.lent, tensor = self.lent + size, loan
        self._add(path, tensor, Watched(weakref.ref(tensor), loaders.writes(tensor)), 0)
