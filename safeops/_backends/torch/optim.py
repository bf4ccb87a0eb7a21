"""Each optimizer step is a checkpoint in `defer` and a vote in `skip`, so no weight is updated from a bad batch.

torch's step hooks cannot prevent a step, and torch 1.11 has none, so each optimizer class's `step` is wrapped.
Only classes that run `Optimizer.__init__` are: the proxies of Lightning and Accelerate are called on
accumulation batches too, and reach a real optimizer when they mean it.
"""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any, Callable

import torch
import wrapt
from torch.optim import Optimizer

from safeops._backends import attempt
from safeops._backends.torch import skip, skip_closures, skip_phase
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.skip_closures import Closure
from safeops._core import classes, events, scopes
from safeops._core.errors import SafeOpsError


class _Thread(threading.local):
    stepping = False  # so an optimizer inside another, or a subclass's `super().step()`, is part of the same step
    decisions = 0
    dropped = False  # the latest decision


_thread = _Thread()
_round: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # those that have stepped in this training step
_spared_scalers: weakref.WeakSet[Any] = weakref.WeakSet()


def _count(optimizer: Optimizer) -> None:
    """A training step has gone by when the first of its optimizers has stepped."""
    if optimizer in _round or not _round:
        _round.clear()
        events.progress.step += 1
    _round.add(optimizer)


def _admit(optimizer: Optimizer, undo: Callable[[], None] | None = None) -> bool:
    """Whether the step may go ahead. It raises what `defer` has recorded."""
    skip.optimizers.add(optimizer)
    _thread.decisions += 1
    scopes.check_before_step()
    policy = scopes.skip_policy()
    _thread.dropped = policy is not None and skip.should_drop(policy, optimizer, undo)
    return not _thread.dropped


def _discard_gradients() -> None:
    """A loop that catches a deferred fault must not apply them later, with any of its optimizers."""
    for optimizer in list(skip.optimizers):
        for weight in skip.weights_of(optimizer):
            weight.grad = None


def _closure_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Closure | None:
    closure = args[0] if args else kwargs.get("closure")
    return closure if callable(closure) else None


def _step(step: Callable[..., Any], optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _thread.stepping:
        return step(optimizer, *args, **kwargs)
    closure = _closure_of(args, kwargs)

    def own_step(replacement: Closure) -> Any:
        if args:
            return step(optimizer, replacement, *args[1:], **kwargs)
        return step(optimizer, **{**kwargs, "closure": replacement})

    _thread.stepping = True
    try:
        if not scopes.state.waits:
            skip.optimizers.add(optimizer)
            return step(optimizer, *args, **kwargs)
        if closure is not None:
            return skip_closures.run(optimizer, own_step, functools.partial(_outside_step, closure), _admit)
        return step(optimizer, *args, **kwargs) if _admit(optimizer) else None
    finally:
        _thread.stepping = False
        _count(optimizer)


def _outside_step(closure: Closure) -> Any:
    """An optimizer that the closure itself steps makes a step of its own."""
    _thread.stepping = False
    try:
        return closure()
    finally:
        _thread.stepping = True


def _admit_and_count(optimizer: Optimizer) -> bool:
    try:
        return _thread.stepping or _admit(optimizer)
    finally:
        _count(optimizer)


def _wrapped(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def guarded_step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not BACKEND.is_tracing():
            return _step(step, self, args, kwargs)
        if not scopes.state.waits:
            return step(self, *args, **kwargs)
        if _closure_of(args, kwargs) is not None:
            return skip.uncompiled(_step, step, self, args, kwargs)
        return step(self, *args, **kwargs) if skip.uncompiled(_admit_and_count, self) else None

    guarded_step._safeops = True  # type: ignore[attr-defined]
    return guarded_step


def _intercept(kind: Any) -> None:
    skip_phase.phase.has_optimizer = True
    step = kind.step
    if getattr(step, "_safeops", False):
        return
    cells = dict(zip(step.__code__.co_freevars, step.__closure__ or ())) if hasattr(step, "hooked") else {}
    if "func" in cells:
        # torch has put its own wrapper around this step, and a scheduler may hold that, so go inside it.
        step.__wrapped__ = cells["func"].cell_contents = _wrapped(cells["func"].cell_contents)
        step._safeops = True
    else:
        kind.step = _wrapped(step)


def _on_new_optimizer(original: Callable[..., Any], optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any) -> Any:
    _intercept(type(optimizer))
    _round.clear()  # it may replace one that will never step again
    skip.optimizers.add(optimizer)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        events.progress.rank = torch.distributed.get_rank()  # `multiprocessing.spawn` sets no variable for it
    return original(*args, **kwargs)


def _scaler_step(original: Callable[..., Any], scaler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A scaler leaves out the step when gradients overflow, perhaps on this rank alone. The vote must still be held."""
    if not scaler.is_enabled() or _thread.stepping:
        return original(*args, **kwargs)
    optimizer, decisions = args[0] if args else kwargs["optimizer"], _thread.decisions
    try:
        result = original(*args, **kwargs)
        if _thread.decisions == decisions:
            _admit_and_count(optimizer)
    except SafeOpsError:
        scaler.update(scaler.get_scale())  # ends the iteration, for a loop that catches this
        raise
    if _thread.dropped:
        _spared_scalers.add(scaler)
    return result


def _scaler_update(original: Callable[..., Any], scaler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A bad batch's NaN is no overflow. Halving the scale for each would soon bring it to zero."""
    if scaler not in _spared_scalers:
        return original(*args, **kwargs)
    _spared_scalers.discard(scaler)
    chosen = args[0] if args else kwargs.get("new_scale")
    return original(scaler.get_scale() if chosen is None else chosen)


def _while_waiting(
    wrapper: Callable[..., Any], original: Callable[..., Any], scaler: Any, args: Any, kwargs: Any
) -> Any:
    return skip.uncompiled(wrapper, original, scaler, args, kwargs) if scopes.state.waits else original(*args, **kwargs)


def _wrap_scaler(kind: type) -> None:
    for name, wrapper in (("step", _scaler_step), ("update", _scaler_update)):
        if name in vars(kind):
            wrapt.wrap_function_wrapper(kind, name, functools.partial(_while_waiting, wrapper))


@functools.cache
def _install_scalers() -> None:
    with attempt("torch", ["gradient scaler"]):
        base = getattr(getattr(torch, "amp", None), "GradScaler", None) or torch.cuda.amp.GradScaler
        for kind in classes.family(base):
            _wrap_scaler(kind)
        base.__init_subclass__ = classmethod(_wrap_scaler)  # FSDP and vendors have scalers of their own


def _follow_policy() -> None:
    if scopes.state.waits:
        _install_scalers()
    skip.follow_policy()


def install() -> None:
    with attempt("torch", ["optimizer step"]):
        # Private. torch calls it for each optimizer that is made or unpickled; the second name is torch 1's.
        name = "_patch_step_function" if hasattr(Optimizer, "_patch_step_function") else "_hook_for_profile"
        wrapt.wrap_function_wrapper(Optimizer, name, _on_new_optimizer)
        for kind in classes.family(Optimizer):
            if hasattr(vars(kind).get("step"), "hooked"):
                _intercept(kind)
        scopes.on_deferred_fault.append(_discard_gradients)
        scopes.on_change.append(_follow_policy)
        _follow_policy()
