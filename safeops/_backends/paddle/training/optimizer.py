"""Each optimizer step is a sync point, so no weight is updated from a batch with a deferred fault."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable

import paddle

from safeops._backends.paddle.training.steps import STEPS
from safeops._core import classes, patching
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.nesting import thread
from safeops._core.runtime.state import state

# What each way to take a step returns when the step is dropped.
_STEPS = {"step": None, "minimize": (None, None)}
_watches_users_classes = False


def _step(if_dropped: Any, original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if thread.stepping or not paddle.in_dynamic_mode():
        return original(optimizer, *args, **kwargs)
    try:
        if not STEPS.admit(optimizer, judge=not thread.scaling):
            return if_dropped
        thread.stepping = True
        return original(optimizer, *args, **kwargs)
    finally:
        state.step += 1
        thread.stepping = False


def _scaler(original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Raise before the scaler notes the gradients as unscaled, or it would apply the next ones still scaled."""
    if paddle.in_dynamic_mode():
        STEPS.wait(args[0] if args else kwargs.get("optimizer"))
    outer, thread.scaling = thread.scaling, scaler.is_enable()
    try:
        return original(scaler, *args, **kwargs)
    finally:
        thread.scaling = outer


def _is_paddles(kind: Any) -> bool:
    return bool(kind.__module__.startswith("paddle."))


def _watch(kind: Any) -> None:
    for name, if_dropped in _STEPS.items():
        if name in vars(kind) and _is_paddles(kind):
            patching.wrap(kind, name, functools.partial(_step, if_dropped))
        elif name in vars(kind) and _watches_users_classes:
            setattr(kind, name, patching.Interposed(vars(kind)[name], functools.partial(_step, if_dropped)))


@functools.cache
def watch_users_classes() -> None:
    """Only a mode that waits must stop their steps. In the others, Paddle's own classes do the counting."""
    global _watches_users_classes
    _watches_users_classes = True
    with attempt("paddle", ["optimizer step"]):
        for kind in itertools.filterfalse(_is_paddles, classes.family(paddle.optimizer.Optimizer)):
            _watch(kind)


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
            patching.wrap(paddle.amp.GradScaler, name, _scaler)
        state.training["paddle"] = STEPS
