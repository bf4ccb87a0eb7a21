"""Tell the core which indices each batch of a DataLoader came from, and how to load them again."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.utils import data

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._causes.rows import batches, loading
from safeops._causes.rows.batches import Feed
from safeops._causes.rows.draws import Draw
from safeops._causes.rows.loaders import Loaders, Source
from safeops._core import patching
from safeops._core.runtime.forgiveness import forgiven


class TorchLoaders(Loaders):
    backend = BACKEND
    tensor = torch.Tensor
    subset = data.Subset
    stacker = staticmethod(data.default_collate)

    def source(self, iterator: Any) -> Source:
        return Source(*internals.loader_parts(iterator))

    def copy(self, tensor: Any, most_bytes: int) -> Any:
        # Not through NumPy, after which the user's tensor could not be resized.
        with internals.unobserved():
            fits = tensor.device.type == "cpu" and BACKEND.has_values(tensor)
            return tensor.detach().clone() if fits and tensor.numel() * tensor.element_size() <= most_bytes else None

    def fetch(self, source: Source, drawn: Any) -> Any:
        return internals.fetch(source.dataset, source.batched, source.collate, drawn)

    def to_tensor(self, array: Any) -> Any:
        return torch.from_numpy(array)

    def prepare_worker(self, source: Source, number: int) -> None:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        seed = torch.default_generator.manual_seed((torch.initial_seed() + number) % 2**63).initial_seed()
        internals.set_worker_info(id=number, num_workers=source.workers, seed=seed, dataset=source.dataset)

    def random_state(self) -> Any:
        states = {"random": torch.get_rng_state().numpy()}
        for name in ("cuda", "xpu", internals.added_device_type()):
            module = vars(torch).get(name)
            if hasattr(module, "get_rng_state") and getattr(module, "is_initialized", bool)():
                states[name] = getattr(torch, name).get_rng_state().numpy()
        return states

    def set_random_state(self, saved: Any) -> None:
        for name, values in saved.items():
            getattr(torch, name).set_rng_state(torch.from_numpy(values))


LOADERS = TorchLoaders()


@forgiven(loading.HOOK)
def _feed_of(iterator: Any, is_new_pass: bool = False) -> Feed | None:
    feed: Feed | None = batches.recent().feeds.get(iterator)
    return loading.begin(iterator, LOADERS) if (feed is None or is_new_pass) and loading.is_on() else feed


@forgiven(loading.HOOK)
def _note_draw(iterator: Any, drawn: Any) -> None:
    task = internals.next_task(iterator)
    feed = _feed_of(iterator, task == 0)  # workers that persist count from 0 in each epoch
    if feed is not None:
        loading.note_draw(feed, task or 0, drawn)


def _draw(original: Callable[[Any], Any], iterator: Any) -> Any:
    drawn = original(iterator)
    if not internals.is_compiling():
        _note_draw(iterator, drawn)
    return drawn


@forgiven(loading.HOOK)
def _answered(feed: Feed, iterator: Any) -> Draw | None:
    """Workers may answer out of order, so the batch is that of the one task which is open no longer."""
    still_open = internals.open_tasks(iterator)
    done = [feed.drawn.pop(task) for task in list(feed.drawn) if task not in still_open]
    return done[0] if len(done) == 1 else None


def _deliver(original: Callable[[Any], Any], iterator: Any) -> Any:
    feed = _feed_of(iterator)
    if feed is None:
        return original(iterator)
    with feed.turn:
        return loading.deliver(feed, original, iterator, _answered)


def _next(original: Callable[[Any], Any], iterator: Any) -> Any:
    if internals.is_compiling():
        return internals.uncompiled(_deliver, original, iterator)
    return _deliver(original, iterator)


def install() -> None:
    patching.wrap(internals.loader_iterator(), internals.DRAW_INDICES, _draw)
    patching.wrap(internals.loader_iterator(), "__next__", _next)
