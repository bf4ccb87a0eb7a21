"""The checks that a program makes of itself, and its learning-rate schedule."""

from __future__ import annotations

from safeops._core.catalog import describe
from safeops._ops.samples import ANY_DTYPE, Bad, OpSample, SampleDraw, np


def _truth(draw: SampleDraw) -> OpSample:
    return OpSample((np.ones(1),), lambda condition: condition, Bad(0, 0), differentiable=(), dtypes=ANY_DTYPE)


describe("_assert_async", samples={"true": _truth})
describe("schedule")  # no kernel: each backend's `training` checks it, and settings name it like an op
