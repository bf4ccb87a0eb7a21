"""Tell the core which indices each batch of a DataLoader came from, and how to load them again.

The private names that are used here date from Paddle 2.0.
"""

from __future__ import annotations

import math
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Callable

import paddle
from paddle.io.dataloader import collate, fetcher, worker

from safeops._backends.paddle import tensors
from safeops._backends.paddle.adapter import BACKEND
from safeops._causes.rows import batches, loading
from safeops._causes.rows.batches import Feed
from safeops._causes.rows.draws import Draw
from safeops._causes.rows.loaders import Loaders, Source
from safeops._core import patching
from safeops._core.runtime.forgiveness import forgiven
from safeops._core.runtime.installation import attempt

# Persistent workers that were cut short may still deliver the last epoch's batches, which no draw accounts for.
_out_of_step: weakref.WeakSet[Any] = weakref.WeakSet()
_thread = threading.local()  # with no workers, a thread of the loader's draws the indices and then reads the dataset
_note_draw = forgiven(loading.HOOK)(loading.note_draw)


class PaddleLoaders(Loaders):
    backend = BACKEND
    tensor = paddle.Tensor
    subset = paddle.io.Subset
    stacker = staticmethod(collate.default_collate_fn)

    def source(self, iterator: Any) -> Source:
        parts = (iterator._dataset, iterator._collate_fn, iterator._auto_collate_batch)
        return Source(*parts, iterator._num_workers, iterator._worker_init_fn)

    def copy(self, tensor: Any, most_bytes: int) -> Any:
        fits = tensors.device(tensor) == "cpu" and BACKEND.has_values(tensor)
        is_small = fits and math.prod(tensor.shape) * tensor.element_size() <= most_bytes
        return tensors.to_numpy(tensor) if is_small else None

    def fetch(self, source: Source, drawn: Any) -> Any:
        return fetcher._MapDatasetFetcher(source.dataset, source.batched, source.collate, False).fetch(drawn)

    def to_tensor(self, array: Any) -> Any:
        return paddle.to_tensor(array, place=paddle.CPUPlace())

    def prepare_worker(self, source: Source, number: int) -> None:
        worker._worker_info = worker.WorkerInfo(id=number, num_workers=source.workers, dataset=source.dataset, seed=0)

    def random_state(self) -> Any:
        return paddle.framework.core.default_cpu_generator().get_state()

    def set_random_state(self, saved: Any) -> None:
        paddle.framework.core.default_cpu_generator().set_state(saved)


LOADERS = PaddleLoaders()


class _Draws:
    """The sampler's iterator. The batches come in the order of its draws."""

    def __init__(self, sampler: Iterator[Any], feed: Feed, reads_here: bool) -> None:
        self._sampler, self._feed, self._count, self._reads_here = sampler, weakref.ref(feed), 0, reads_here

    def __iter__(self) -> _Draws:
        return self

    def __next__(self) -> Any:
        drawn, feed = next(self._sampler), self._feed()
        if feed is not None:
            _note_draw(feed, self._count, drawn)
            _thread.turn = feed.turn if self._reads_here else None
        self._count += 1
        return drawn


def _fetch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with getattr(_thread, "turn", None) or threading.Lock():
        return original(*args, **kwargs)


@forgiven(loading.HOOK)
def _begin(iterator: Any) -> None:
    # With several places, one step takes several batches.
    if loading.is_on() and paddle.in_dynamic_mode() and len(iterator._places) == 1:
        feed = loading.begin(iterator, LOADERS)
        if iterator not in _out_of_step and not issubclass(type(iterator._dataset), paddle.io.IterableDataset):
            iterator._sampler_iter = _Draws(iterator._sampler_iter, feed, not iterator._num_workers)


def _init(original: Callable[..., None], iterator: Any, /, *args: Any, **kwargs: Any) -> None:
    original(iterator, *args, **kwargs)
    _begin(iterator)  # the subclass has yet to start its threads


def _put_indices(original: Callable[[Any], None], iterator: Any) -> None:
    """Persistent workers begin each further epoch with a new sampler, and count from 0 again."""
    last = batches.recent().feeds.get(iterator)
    if last is not None and iterator._send_idx == 0 and (last.delivered or last.drawn):
        if last.drawn:
            _out_of_step.add(iterator)
        _begin(iterator)
    original(iterator)


def _answered(feed: Feed, iterator: Any) -> Draw | None:
    return feed.drawn.pop(feed.delivered, None)


def _next(original: Callable[[Any], Any], iterator: Any) -> Any:
    feed = batches.recent().feeds.get(iterator)
    return original(iterator) if feed is None else loading.deliver(feed, original, iterator, _answered)


def install() -> None:
    with attempt("paddle", ["DataLoader"]):
        reader = sys.modules[paddle.io.DataLoader.__module__]
        single, multiple = reader._DataLoaderIterSingleProcess, reader._DataLoaderIterMultiProcess
        patching.wrap(multiple, "_try_put_indices", _put_indices)
        patching.wrap(sys.modules[single.__module__]._DataLoaderIterBase, "__init__", _init)
        patching.wrap(fetcher._MapDatasetFetcher, "fetch", _fetch)
        for kind in (single, multiple):
            patching.wrap(kind, "__next__", _next)
