"""`_assert_async`, through which libraries make checks of their own on the device."""

from __future__ import annotations

import torch
from torch import Tensor

from safeops._backends.torch.adapter import BACKEND
from safeops._core.checks import rules
from safeops._core.checks.bindings import bind
from safeops._core.checks.rules import Bound


def _condition(condition: Tensor, assert_msg: str = "") -> list[Bound]:
    if not BACKEND.surely(condition.numel() == 1):  # torch refuses any other on the host
        return []
    return [rules.assertion((condition != 0).to(torch.int32), condition, "input", assert_msg)]


GUARDS = {"_assert_async": bind("_assert_async", _condition, cpu_checks=True)}
