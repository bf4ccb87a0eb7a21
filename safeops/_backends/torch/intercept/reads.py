"""For `async`: each way in which the host reads a device, or waits for it, is a sync point."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from safeops._backends.torch import internals
from safeops._backends.torch.bindings.indexing import ON_DEMAND
from safeops._backends.torch.intercept import dispatcher, mechanism
from safeops._core import catalog, patching
from safeops._core.checks.guards import Guard
from safeops._core.identity import ByIdentity
from safeops._core.runtime import sync_points
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.ledger import Ledger
from safeops._core.runtime.state import state

_DEVICES = ("accelerator", "cuda", "mps", "xpu")


_events: ByIdentity[Any, list[Ledger]] = ByIdentity()
"""For an event that follows a copy to the host: the ledgers that answer for what was copied."""


def _synchronize(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if internals.is_compiling():
        return original(*args, **kwargs)
    sync_points.before_read()
    result = original(*args, **kwargs)
    sync_points.after_read()
    return result


def _synchronize_event(original: Callable[..., Any], event: Any, /) -> Any:
    """An event answers only for the copies that it follows, so the caller reads nobody else's result here."""
    if not internals.is_compiling() and not state.adopt_launches and state.owner() not in state.callers:
        return original(event)
    return _synchronize(original, event)


def _note_recorded(event: Any) -> None:
    ledgers = [] if internals.is_compiling() else sync_points.on_their_way()
    if ledgers and type(event).__weakrefoffset__:
        _events[event] = ledgers
    elif ledgers:  # this event cannot be remembered
        sync_points.before_read()
    elif _events:
        _events.pop(event, None)


def _record(original: Callable[..., Any], event: Any, /, *args: Any, **kwargs: Any) -> Any:
    _note_recorded(event)
    return original(event, *args, **kwargs)


def _record_on_stream(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    event = original(*args, **kwargs)
    _note_recorded(event)
    return event


def _poll_stream(original: Callable[..., Any], stream: Any, /) -> Any:
    finished = original(stream)
    if finished and not internals.is_compiling():
        sync_points.after_read()
    return finished


def _await_event(original: Callable[..., Any], event: Any, /) -> Any:
    """For `synchronize` and `query`, which another thread than the copy's may call."""
    result = original(event)
    if result is not False and not internals.is_compiling() and _events and event in _events:
        sync_points.after_arrival(_events[event])
    return result


def _print(original: Callable[..., Any], tensor: Any, /, **kwargs: Any) -> Any:
    """An error must not pass through here: a guard in its frame would reset autograd whenever that is freed."""
    if (state.busy or state.adopt_launches) and tensor.device.type != "cpu":
        sync_points.before_read()
    return original(tensor, **kwargs)


def _watch_device(module: Any) -> None:
    event, stream = getattr(module, "Event", None), getattr(module, "Stream", None)
    wrappers = [(event, "record", _record), (event, "query", _await_event), (event, "synchronize", _await_event)]
    wrappers += [(owner, "synchronize", _synchronize) for owner in (module, stream)]
    wrappers += [(stream, "record_event", _record_on_stream), (stream, "query", _poll_stream)]
    wrappers += [(event, "synchronize", _synchronize_event)]
    for owner, name, wrapper in wrappers:
        if hasattr(owner, name):
            patching.wrap(owner, name, wrapper)


def _new_device(register: Callable[..., Any], name: str, module: Any) -> None:
    register(name, module)
    _watch_device(module)


@functools.cache
def install() -> None:
    kernels = mechanism.chosen()
    if type(kernels) is not dispatcher.Kernels:
        state.status["torch", catalog.READS] = "they cannot be seen in this torch, so `async` checks at once"
        return
    with attempt("torch", [catalog.READS]):
        for name in dispatcher.READS:
            if name.startswith("aten::"):  # those that have a guard already keep it
                kernels.guard(name, ON_DEMAND.get(name.removeprefix("aten::")) or Guard(name), composites=False)
        _watch_device(torch)
        for name in (*_DEVICES, internals.added_device_type()):
            _watch_device(vars(torch).get(name))
        patching.wrap(*internals.PRINTING, _print)
        patching.wrap(torch, internals.ON_NEW_DEVICE, _new_device)
