"""Each optimizer step is a checkpoint, so no weight is updated from a batch with a deferred fault."""

from __future__ import annotations

import functools
from typing import Any, Callable

import paddle
import wrapt

from safeops._backends import attempt
from safeops._backends.paddle import step
from safeops._core import classes, pending, scopes, skipping
from safeops._core.errors import SafeOpsError
from safeops._core.policy import Policy
from safeops._core.progress import progress

# What each way to take a step returns when the step is dropped.
_STEPS = {"step": None, "minimize": (None, None)}


def _checkpoint(optimizer: Any) -> None:
    try:
        scopes.check()
    except SafeOpsError:
        optimizer.clear_grad()  # a loop that catches this must not apply them later
        raise


def _should_drop(optimizer: Any, policy: Policy) -> bool:
    dropped = True
    try:
        reason = step.why_not_wait("skip") if pending.votes else None
        fault = pending.votes.take() if reason else None
        if reason and fault is not None:  # the reason arose after the fault
            raise skipping.undroppable(fault, reason)
        dropped = step.verdict.drops(optimizer, policy)
        return dropped
    finally:
        step.finish(dropped=dropped)
        if dropped:
            optimizer.clear_grad()


def _step(if_dropped: Any, original: Callable[..., Any], optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # One optimizer may step through another, or through its base class.
    if step.thread.in_optimizer or not paddle.in_dynamic_mode():
        return original(*args, **kwargs)
    _checkpoint(optimizer)
    policy = scopes.skip_policy()
    try:
        if policy is not None and _should_drop(optimizer, policy):
            return if_dropped
        step.thread.in_optimizer = True
        return original(*args, **kwargs)
    finally:
        progress.step += 1
        step.thread.in_optimizer = False


def _scaler(original: Callable[..., Any], scaler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Raise before the scaler notes the gradients as unscaled, or it would apply the next ones still scaled."""
    if paddle.in_dynamic_mode():
        _checkpoint(args[0] if args else kwargs.get("optimizer"))
    return original(*args, **kwargs)


def _watch(optimizer: Any) -> None:
    for name, if_dropped in _STEPS.items():
        if name in vars(optimizer):
            wrapt.wrap_function_wrapper(optimizer, name, functools.partial(_step, if_dropped))


def install() -> None:
    with attempt("paddle", ["optimizer step"]):
        base = paddle.optimizer.Optimizer
        inherited = vars(base).get("__init_subclass__")

        def watch_subclass(subclass: Any, **options: Any) -> None:
            (inherited.__get__(None, subclass) if inherited else super(base, subclass).__init_subclass__)(**options)
            _watch(subclass)

        for optimizer in classes.family(base):
            _watch(optimizer)
        base.__init_subclass__ = classmethod(watch_subclass)
        for name in ("unscale_", "step", "minimize"):
            wrapt.wrap_function_wrapper(paddle.amp.GradScaler, name, _scaler)
