"""Each optimizer step is a sync point in `async` and `defer` and a vote in `skip`, so no bad batch moves a weight.

torch's step hooks cannot prevent a step, and torch 1.11 has none. But torch wraps the `step` of each class whose
instances run `Optimizer.__init__`, and our hook goes inside that wrapper, so the class stays as torch left it. The
proxies of Lightning and Accelerate get none: they are called on accumulation batches too, and reach a real optimizer
when they mean it.
"""

from __future__ import annotations

import functools
import inspect
import threading
from typing import Any, Callable

import torch
from torch.optim import Optimizer

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.training.skip import closures, modules, phase
from safeops._backends.torch.training.skip.closures import Closure
from safeops._backends.torch.training.steps import STEPS
from safeops._core import classes, patching
from safeops._core.identity import ByIdentity
from safeops._core.patching import Interposed
from safeops._core.runtime import nesting, workers
from safeops._core.runtime.forgiveness import forgiven
from safeops._core.runtime.state import state


class _Thread(threading.local):
    decisions = 0
    dropped = False  # the latest decision


thread = _Thread()
_stepped: ByIdentity[Optimizer, None] = ByIdentity()  # in this training step
_must_stop_steps = False
_note_user = forgiven("optimizer")(STEPS.optimizers.add)


@forgiven("optimizer")
def _count(optimizer: Optimizer) -> None:
    """A training step has gone by when the first of its optimizers has stepped."""
    if optimizer in _stepped or not _stepped:
        _stepped.clear()
        state.step += 1
    _stepped[optimizer] = None


def _admit(optimizer: Optimizer, undo: Callable[[], None] | None = None, judge: bool = True) -> bool:
    with workers.acting_for(STEPS.feeder_of(optimizer)):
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
            _note_user(optimizer)
            return step(optimizer, *args, **kwargs)
        if closure is not None:
            if STEPS.skipping:
                modules.before_closure()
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


def _guarded_step(step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    if not BACKEND.is_tracing():
        return _step(step, optimizer, args, kwargs)
    if not state.waits:
        return step(optimizer, *args, **kwargs)
    if _closure_of(args, kwargs) is not None:
        return internals.uncompiled(_step, step, optimizer, args, kwargs)
    return step(optimizer, *args, **kwargs) if internals.uncompiled(admit_and_count, optimizer) else None


def _intercept(kind: Any) -> None:
    phase.process.has_optimizer = True
    # Another library may have put a wrapper of its own around torch's.
    step = inspect.unwrap(kind.step, stop=lambda each: isinstance(each, Interposed) or bool(internals.step_cell(each)))
    if isinstance(step, Interposed):
        return
    cell = internals.step_cell(step)
    if cell is not None and not isinstance(cell.cell_contents, Interposed):
        step.__wrapped__ = cell.cell_contents = Interposed(cell.cell_contents, _guarded_step)
    elif cell is None and _must_stop_steps and inspect.isfunction(kind.step):
        kind.step = Interposed(kind.step, _guarded_step)


def _intercept_all() -> None:
    for kind in classes.family(Optimizer):
        if hasattr(vars(kind).get("step"), "hooked"):
            _intercept(kind)


def prepare_to_wait() -> None:
    """A class may lack torch's wrapper, as after torch.compile in some releases. Only now is it worth changing."""
    global _must_stop_steps
    _must_stop_steps = True
    _intercept_all()


def _steps_taken(optimizer: Optimizer) -> int:
    """torch also announces an optimizer whose state it has just loaded. That of Adam and its kin counts the steps."""
    states = object.__getattribute__(optimizer, "__dict__").get("state")  # this runs none of the user's code
    first = next(iter(dict.values(states)), None) if issubclass(type(states), dict) else None
    count: Any = first.get("step") if type(first) is dict else None
    is_number = type(count) is torch.Tensor and BACKEND.has_values(count) and count.numel() == 1
    return int(count) if is_number or type(count) in (int, float) else 0


@forgiven("optimizer")
def _note_new(optimizer: Optimizer) -> None:
    _intercept(type(optimizer))
    state.step = max(state.step, _steps_taken(optimizer))
    _stepped.clear()  # it may replace one that will never step again
    STEPS.optimizers.add(optimizer)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        state.rank = torch.distributed.get_rank()  # `multiprocessing.spawn` sets no variable for it


def _on_new_optimizer(original: Callable[..., Any], optimizer: Optimizer) -> Any:
    result = original(optimizer)
    _note_new(optimizer)
    return result


def install() -> None:
    patching.wrap(Optimizer, internals.ON_NEW_OPTIMIZER, _on_new_optimizer)
    _intercept_all()
    for running in STEPS.note_unwrapped_step():
        _count(running)
