"""For `async`: each way in which the host reads a device, or waits for it, is a checkpoint."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable

import torch

from safeops._backends.torch import internals
from safeops._backends.torch.bindings.indexing import ON_DEMAND
from safeops._backends.torch.intercept import dispatcher, mechanism
from safeops._core import catalog, patching
from safeops._core.checks.guards import Guard
from safeops._core.runtime import checkpoints
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state

_DEVICES = ("accelerator", "cuda", "mps", "xpu")


def _synchronize(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not internals.is_compiling():
        checkpoints.before_read()
    return original(*args, **kwargs)


def _print(original: Callable[..., Any], tensor: Any, /, **kwargs: Any) -> Any:
    """An error must not pass through here: a guard in its frame would reset autograd whenever that is freed."""
    if state.busy and tensor.device.type != "cpu":
        checkpoints.before_read()
    return original(tensor, **kwargs)


def _watch_device(module: Any) -> None:
    for owner in (module, getattr(module, "Stream", None), getattr(module, "Event", None)):
        if hasattr(owner, "synchronize"):
            with contextlib.suppress(TypeError):  # a built-in class
                patching.wrap(owner, "synchronize", _synchronize)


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
        for name in (*_DEVICES, internals.added_device_type()):
            _watch_device(vars(torch).get(name))
        patching.wrap(*internals.PRINTING, _print)
        patching.wrap(torch, internals.ON_NEW_DEVICE, _new_device)
