"""`OneCycleLR` past its last step."""

from __future__ import annotations

from typing import Any, Callable

import torch

from safeops._core import patching
from safeops._core.runtime.installation import attempt
from safeops._training import schedule


def _get_lr(original: Callable[..., Any], scheduler: Any) -> Any:
    step = scheduler.last_epoch
    if step < scheduler.total_steps:
        return original(scheduler)
    devices = (parameter.device.type for group in scheduler.optimizer.param_groups for parameter in group["params"])
    scheduler.last_epoch = schedule.one_cycle_step("torch", next(devices, "cpu"), step, scheduler.total_steps)
    try:
        return original(scheduler)
    finally:
        scheduler.last_epoch = step


def install() -> None:
    with attempt("torch", [schedule.OP]):
        patching.wrap(torch.optim.lr_scheduler.OneCycleLR, "get_lr", _get_lr)
