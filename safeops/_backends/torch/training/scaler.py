"""`GradScaler`, which stands between a training loop and its optimizer."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from safeops._backends.torch import internals
from safeops._backends.torch.training.optimizer import admit_and_count, thread
from safeops._backends.torch.training.steps import STEPS
from safeops._core import classes, patching
from safeops._core.errors import SafeOpsError
from safeops._core.identity import ByIdentity
from safeops._core.runtime import nesting, workers
from safeops._core.runtime.state import state

_spared_scalers: ByIdentity[Any, None] = ByIdentity()


def _scaler_step(original: Callable[..., Any], scaler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A scaler leaves out the step when gradients overflow, perhaps on this rank alone. The vote must still be held."""
    if not scaler.is_enabled() or nesting.thread.stepping:
        return original(*args, **kwargs)
    optimizer, decisions = args[0] if args else kwargs["optimizer"], thread.decisions
    nesting.thread.scaling = True
    try:
        with workers.acting_for(STEPS.feeder_of(optimizer)):  # its look for an overflow is a read
            result = original(*args, **kwargs)
            if thread.decisions == decisions:
                admit_and_count(optimizer)
    except SafeOpsError:
        scaler.update(scaler.get_scale())  # ends the iteration, for a loop that catches this
        raise
    finally:
        nesting.thread.scaling = False
    if thread.dropped:
        _spared_scalers[scaler] = None
    return result


def _scaler_update(original: Callable[..., Any], scaler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A bad batch's NaN is no overflow. Halving the scale for each would soon bring it to zero."""
    if scaler not in _spared_scalers:
        return original(*args, **kwargs)
    del _spared_scalers[scaler]
    chosen = args[0] if args else kwargs.get("new_scale")
    return original(scaler.get_scale() if chosen is None else chosen)


def _while_waiting(
    wrapper: Callable[..., Any], original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not state.waits:
        return original(scaler, *args, **kwargs)
    return internals.uncompiled(wrapper, functools.partial(original, scaler), scaler, args, kwargs)


def _wrap_scaler(kind: type) -> None:
    for name, wrapper in (("step", _scaler_step), ("update", _scaler_update)):
        if name in vars(kind):
            setattr(kind, name, patching.Interposed(vars(kind)[name], functools.partial(_while_waiting, wrapper)))


def install() -> None:
    base = getattr(getattr(torch, "amp", None), "GradScaler", None) or torch.cuda.amp.GradScaler
    for kind in classes.family(base):
        _wrap_scaler(kind)
    base.__init_subclass__ = classmethod(_wrap_scaler)  # FSDP and vendors have scalers of their own
