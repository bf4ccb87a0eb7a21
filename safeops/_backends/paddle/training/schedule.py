"""`OneCycleLR` past its last step."""

from __future__ import annotations

from typing import Any, Callable

import paddle

from safeops._core import catalog, patching
from safeops._core.runtime.installation import attempt
from safeops._training import schedule


def _get_lr(original: Callable[..., Any], scheduler: Any) -> Any:
    step = scheduler.last_epoch
    if step < scheduler.total_steps:
        return original(scheduler)
    device = catalog.device_type(paddle.get_device())
    scheduler.last_epoch = schedule.one_cycle_step("paddle", device, step, scheduler.total_steps)
    try:
        return original(scheduler)
    finally:
        scheduler.last_epoch = step


def install() -> None:
    if hasattr(paddle.optimizer.lr, "OneCycleLR"):  # since 2.4
        with attempt("paddle", [schedule.OP]):
            patching.wrap(paddle.optimizer.lr.OneCycleLR, "get_lr", _get_lr)
