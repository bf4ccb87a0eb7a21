"""Each optimizer step is a checkpoint in `async` and `defer` and a vote in `skip`, so no bad batch moves a weight.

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
from torch.optim import Optimizer

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.training.skip import closures, phase
from safeops._backends.torch.training.skip.closures import Closure
from safeops._backends.torch.training.steps import STEPS
from safeops._core import classes, patching
from safeops._core.runtime import nesting
from safeops._core.runtime.state import state


class _Thread(threading.local):
    decisions = 0
    dropped = False  # the latest decision


thread = _Thread()
_stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # in this training step


def _count(optimizer: Optimizer) -> None:
    """A training step has gone by when the first of its optimizers has stepped."""
    if optimizer in _stepped or not _stepped:
        _stepped.clear()
        state.step += 1
    _stepped.add(optimizer)


def _admit(optimizer: Optimizer, undo: Callable[[], None] | None = None, judge: bool = True) -> bool:
    STEPS.optimizers.add(optimizer)
    thread.decisions += 1
    thread.dropped = not STEPS.admit(optimizer, undo, judge=judge and not nesting.thread.scaling)
    return not thread.dropped


def _closure_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Closure | None:
    closure = args[0] if args else kwargs.get("closure")
    return closure if callable(closure) else None


def _step(step: Callable[..., Any], optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if nesting.thread.stepping:
        return step(optimizer, *args, **kwargs)
    closure, STEPS.in_unwrapped_step = _closure_of(args, kwargs), False

    def own_step(replacement: Closure) -> Any:
        if args:
            return step(optimizer, replacement, *args[1:], **kwargs)
        return step(optimizer, **{**kwargs, "closure": replacement})

    nesting.thread.stepping = True
    try:
        if not state.waits:
            STEPS.optimizers.add(optimizer)
            return step(optimizer, *args, **kwargs)
        if closure is not None:
            return closures.run(optimizer, own_step, functools.partial(_outside_step, closure), _admit)
        return step(optimizer, *args, **kwargs) if _admit(optimizer) else None
    finally:
        nesting.thread.stepping = False
        _count(optimizer)


def _outside_step(closure: Closure) -> Any:
    """An optimizer that the closure itself steps makes a step of its own."""
    nesting.thread.stepping = False
    try:
        return closure()
    finally:
        nesting.thread.stepping = True


def admit_and_count(optimizer: Optimizer) -> bool:
    try:
        return nesting.thread.stepping or _admit(optimizer)
    finally:
        _count(optimizer)


def _wrapped(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def guarded_step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not BACKEND.is_tracing():
            return _step(step, self, args, kwargs)
        if not state.waits:
            return step(self, *args, **kwargs)
        if _closure_of(args, kwargs) is not None:
            return internals.uncompiled(_step, step, self, args, kwargs)
        return step(self, *args, **kwargs) if internals.uncompiled(admit_and_count, self) else None

    guarded_step._safeops = True  # type: ignore[attr-defined]
    return guarded_step


def _intercept(kind: Any) -> None:
    phase.process.has_optimizer = True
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


def _on_new_optimizer(original: Callable[..., Any], optimizer: Optimizer) -> Any:
    _intercept(type(optimizer))
    _stepped.clear()  # it may replace one that will never step again
    STEPS.optimizers.add(optimizer)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        state.rank = torch.distributed.get_rank()  # `multiprocessing.spawn` sets no variable for it
    return original(optimizer)


def install() -> None:
    patching.wrap(Optimizer, internals.ON_NEW_OPTIMIZER, _on_new_optimizer)
    for kind in classes.family(Optimizer):
        if hasattr(vars(kind).get("step"), "hooked"):
            _intercept(kind)
    for running in STEPS.note_unwrapped_step():
        _count(running)
