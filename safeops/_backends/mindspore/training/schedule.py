"""Training past the end of a schedule, and a step that never advances.

Both are told from `global_step` itself, on the host, so graphs and checkpoints gain no state.
"""

from __future__ import annotations

import atexit
import inspect
from collections.abc import Iterator
from typing import Any

import mindspore as ms
from mindspore import nn

from safeops._backends.mindspore.adapter import BACKEND, device_types
from safeops._backends.mindspore.intercept.eager import patch
from safeops._backends.mindspore.training import tables
from safeops._core.checks.guards import Launch
from safeops._core.errors import ScheduleError
from safeops._core.identity import ByIdentity
from safeops._core.runtime import sync_points
from safeops._core.runtime.forgiveness import forgiven
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import Scope, state
from safeops._training import schedule

_READ_EVERY = 100  # runs of a compiled step, at most; each read is a host sync


def _tables(optimizer: Any) -> Iterator[tuple[int, str]]:
    """The length of each of the optimizer's tables, and what it is for."""
    for name in ("learning_rate", "weight_decay"):
        held = getattr(optimizer, name, None)
        for cell in held if isinstance(held, (tuple, nn.CellList)) else [held]:
            length = tables.length(cell) if isinstance(cell, nn.Cell) else None
            if length is not None:
                yield length, name


class Watch:
    """One optimizer's progress through its schedule."""

    def __init__(self, optimizer: Any) -> None:
        shortest = min(_tables(optimizer), default=None)
        self.length = shortest[0] if shortest else None
        self.name = f"{type(optimizer).__name__}.{shortest[1] if shortest else 'learning_rate'}"
        self._counter = optimizer.global_step
        scheduled = getattr(optimizer, "dynamic_lr", False) or getattr(optimizer, "dynamic_weight_decay", False)
        # MindSpore's own optimizers always count. Others may rely on `get_lr` to do it, as it once did.
        self._may_stall = scheduled and not type(optimizer).construct.__module__.startswith("mindspore.")
        self._step = -1  # at the last read
        self._runs = 0  # since the last read
        self._trusted = 0  # how many runs may pass before the next read
        self._idle = 0
        self._scope: Scope | None = None  # of the last run

    def read(self) -> int:
        step = int(self._counter.asnumpy().item())
        stride = 1
        if self._runs:
            stride = max(-((self._step - step) // self._runs), 1)  # a data sink takes many steps in one run
            self._idle += self._runs
            self._may_stall = self._may_stall and step == self._step
        ahead = _READ_EVERY if self.length is None or step > self.length else (self.length - step) // stride
        self._trusted = min(ahead, _READ_EVERY) if self._runs else 0
        self._step, self._runs = step, 0
        return step

    def before_step(self, *, from_host: bool) -> None:
        if (self.length is None and not self._may_stall) or not schedule.is_guarded():
            return
        self._scope = state.current()
        if from_host or self._runs >= self._trusted:
            step = self.read()
            # A compiled step may leave its optimizer out for a while, to accumulate gradients or after an overflow.
            self._report_stall(after=2 if from_host else _READ_EVERY)
            error = self._past_end(step) if self.length is not None and step >= self.length else None
            if error is not None:
                raise error
        self._runs += 1

    def poll(self) -> ScheduleError | None:
        """Look at the steps that have been taken since the last read."""
        if not self._runs:
            return None
        before, step = self._step, self.read()
        self._report_stall(after=2)
        overran = self.length is not None and step > self.length
        return self._past_end(max(before, self.length or 0)) if overran else None

    def _past_end(self, step: int) -> ScheduleError | None:
        assert self.length is not None
        return schedule.past_end(
            self.name, step, self.length, schedule.hold(BACKEND.name, *device_types(), self._scope)
        )

    def _report_stall(self, after: int) -> None:
        if self._may_stall and self._idle >= after:
            self._may_stall = False
            schedule.stalled(self.name, self._step, self._idle)


_watches: ByIdentity[Any, list[Watch]] = ByIdentity()
_by_optimizer: ByIdentity[Any, Watch] = ByIdentity()


def watches(cell: Any) -> list[Watch]:
    """Those of the optimizers in `cell`, which may be an optimizer itself, or one around another."""
    if cell not in _watches:
        _watches[cell] = _new_watches(cell) or []
    return _watches[cell]


@forgiven("schedule")
def _new_watches(cell: Any) -> list[Watch]:
    found = [part for _, part in cell.cells_and_names() if isinstance(part, nn.Optimizer)]
    for optimizer in found:
        if optimizer not in _by_optimizer:
            _by_optimizer[optimizer] = Watch(optimizer)
    return [_by_optimizer[optimizer] for optimizer in found]


def _poll() -> ScheduleError | None:
    errors = [watch.poll() for watch in list(_by_optimizer.values())] if _by_optimizer else ()
    return next(filter(None, errors), None)


def _poll_before_shutdown() -> None:
    """MindSpore's own exit handler frees the counters, and reading one after that crashes."""
    error = _poll()
    _by_optimizer.clear()
    state.sources.append(lambda: error)


class _Boundaries(ms.Callback):
    def on_train_begin(self, run_context: Any) -> None:
        run = run_context.original_args()
        steps = run.epoch_num * run.batch_num - (run.cur_step_num or 0) % run.batch_num
        for watch in watches(run.train_network) if schedule.is_guarded() else ():
            if watch.length is not None:
                schedule.warn_if_short(watch.name, watch.read(), steps, watch.length)

    def on_train_epoch_end(self, run_context: Any) -> None:
        sync_points.check()


def _training(original: Launch) -> Launch:
    signature = inspect.signature(original)

    def train(*args: Any, **kwargs: Any) -> Any:
        if state.current() is None or "callbacks" not in signature.parameters:
            return original(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        given = call.arguments.get("callbacks") or []
        call.arguments["callbacks"] = [*(given if isinstance(given, (list, tuple)) else [given]), _Boundaries()]
        return original(*call.args, **call.kwargs)

    return train


def install() -> None:
    with attempt("mindspore", [schedule.OP]):
        state.sources.append(_poll)
        atexit.register(_poll_before_shutdown)  # later than MindSpore's, so it runs earlier
        patch(ms.Model, "train", _training)
        patch(ms.Model, "fit", _training)
