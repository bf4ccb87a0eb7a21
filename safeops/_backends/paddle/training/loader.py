"""Tell the core which samples each batch of a DataLoader holds. The iterators' private names date from 2.0."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from typing import Any, Callable

import paddle

from safeops._backends.paddle import tensors
from safeops._backends.paddle.adapter import BACKEND
from safeops._core import patching
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state
from safeops._core.samples import loading
from safeops._core.samples.batches import Feed, Loaders

# Persistent workers that were cut short may still deliver the last epoch's batches, which no draw accounts for.
_out_of_step: weakref.WeakSet[Any] = weakref.WeakSet()


class PaddleLoaders(Loaders):
    backend = BACKEND
    tensor = paddle.Tensor
    subset = paddle.io.Subset

    def copy(self, tensor: Any) -> Any:
        return tensors.to_numpy(tensor) if tensors.device(tensor) == "cpu" else None

    def writes(self, tensor: Any) -> int | None:
        return int(tensor.inplace_version)


_LOADERS = PaddleLoaders()


class _Draws:
    """The sampler's iterator. The batches come in the order of its draws."""

    def __init__(self, sampler: Iterator[Any], feed: Feed) -> None:
        self._sampler, self._feed, self._count = sampler, weakref.ref(feed), 0

    def __iter__(self) -> _Draws:
        return self

    def __next__(self) -> Any:
        drawn, feed = next(self._sampler), self._feed()
        if feed is not None:
            feed.drawn[self._count] = loading.indices(feed, drawn)
        self._count += 1
        return drawn


def _begin(iterator: Any) -> None:
    # With several places, one step takes several batches.
    if loading.is_on() and paddle.in_dynamic_mode() and len(iterator._places) == 1:
        feed = loading.begin(iterator, _LOADERS, iterator._dataset, iterator._collate_fn, iterator._auto_collate_batch)
        if iterator not in _out_of_step and not isinstance(iterator._dataset, paddle.io.IterableDataset):
            iterator._sampler_iter = _Draws(iterator._sampler_iter, feed)


def _init(original: Callable[..., None], iterator: Any, /, *args: Any, **kwargs: Any) -> None:
    original(iterator, *args, **kwargs)
    _begin(iterator)  # the subclass has yet to start its threads


def _put_indices(original: Callable[[Any], None], iterator: Any) -> None:
    """Persistent workers begin each further epoch with a new sampler, and count from 0 again."""
    last = state.recent.feeds.get(iterator)
    if iterator._send_idx == 0 and last is not None and (last.delivered or last.drawn):
        if last.drawn:
            _out_of_step.add(iterator)
        _begin(iterator)
    original(iterator)


def _answered(feed: Feed, iterator: Any) -> Any:
    return feed.drawn.pop(feed.delivered, None)


def _next(original: Callable[[Any], Any], iterator: Any) -> Any:
    feed = state.recent.feeds.get(iterator)
    return original(iterator) if feed is None else loading.deliver(feed, original, iterator, _answered)


def install() -> None:
    with attempt("paddle", ["DataLoader"]):
        reader = sys.modules[paddle.io.DataLoader.__module__]
        single, multiple = reader._DataLoaderIterSingleProcess, reader._DataLoaderIterMultiProcess
        iterators = sys.modules[single.__module__]
        _LOADERS.stackers = (iterators.default_collate_fn,)
        patching.wrap(multiple, "_try_put_indices", _put_indices)
        patching.wrap(iterators._DataLoaderIterBase, "__init__", _init)
        for kind in (single, multiple):
            patching.wrap(kind, "__next__", _next)
