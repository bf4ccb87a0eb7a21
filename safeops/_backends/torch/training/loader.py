"""Tell the core which samples each batch of a DataLoader holds."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.utils import data

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._core import patching
from safeops._core.runtime.state import state
from safeops._core.samples import loading
from safeops._core.samples.batches import Feed, Loaders


class TorchLoaders(Loaders):
    backend = BACKEND
    tensor = torch.Tensor
    subset = data.Subset
    stackers = (data.default_collate,)

    def copy(self, tensor: Any) -> Any:
        # Not through NumPy, after which the user's tensor could not be resized.
        return (tensor.detach() if tensor.requires_grad else tensor).clone() if tensor.device.type == "cpu" else None

    def writes(self, tensor: Any) -> int | None:
        return None if tensor.is_inference() else internals.version_of(tensor)

    def loan(self, tensor: Any) -> Any:
        # A view keeps all of its base alive. A worker's tensor holds shared memory, and a file descriptor.
        is_private = tensor.device.type == "cpu" and internals.base_of(tensor) is None and not tensor.is_shared()
        return tensor.detach() if is_private else None


_LOADERS = TorchLoaders()


def _begin(iterator: Any) -> Feed:
    return loading.begin(iterator, _LOADERS, *internals.loader_parts(iterator))


def _draw(original: Callable[[Any], Any], iterator: Any) -> Any:
    drawn = original(iterator)
    if not internals.is_compiling():
        feed, task = state.recent.feeds.get(iterator), internals.next_task(iterator)
        if (feed is None or task == 0) and loading.is_on():  # workers that persist count from 0 in each epoch
            feed = _begin(iterator)
        if feed is not None:
            feed.drawn[task or 0] = loading.indices(feed, drawn)
    return drawn


def _answered(feed: Feed, iterator: Any) -> Any:
    """Workers may answer out of order, so the batch is that of the one task which is open no longer."""
    still_open = internals.open_tasks(iterator)
    done = [feed.drawn.pop(task) for task in list(feed.drawn) if task not in still_open]
    return done[0] if len(done) == 1 else None


def _deliver(original: Callable[[Any], Any], iterator: Any) -> Any:
    feed = state.recent.feeds.get(iterator)
    if feed is None and loading.is_on():
        feed = _begin(iterator)
    return original(iterator) if feed is None else loading.deliver(feed, original, iterator, _answered)


def _next(original: Callable[[Any], Any], iterator: Any) -> Any:
    if internals.is_compiling():
        return internals.uncompiled(_deliver, original, iterator)
    return _deliver(original, iterator)


def install() -> None:
    patching.wrap(internals.loader_iterator(), internals.DRAW_INDICES, _draw)
    patching.wrap(internals.loader_iterator(), "__next__", _next)
