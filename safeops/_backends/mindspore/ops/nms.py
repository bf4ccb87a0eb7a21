"""The guard for `NMSWithMask`, whose rows are four corners and a score."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from safeops._backends.mindspore.intercept import eager
from safeops._core.checks import rules
from safeops._core.checks.guards import Adaptation, Adapted, Guard, Launch, Sign
from safeops._core.runtime.installation import attempt


def _in_float32(primitive: Any, bboxes: Any) -> Adapted | None:
    """In half precision the sum of two areas overflows, and the duplicates are then kept."""
    if getattr(bboxes, "dtype", None) != ms.float16 or len(bboxes.shape) != 2 or bboxes.shape[1] < 4:
        return None
    corners = bboxes.asnumpy().astype(np.float32)
    with np.errstate(invalid="ignore"):
        areas = (corners[:, 2:4] - corners[:, :2]).prod(axis=1)
        if not (2 * areas > np.finfo(np.float16).max).any():
            return None
    return Adapted((primitive, bboxes.astype(ms.float32)), "rewrite", "half precision is computed in float32")


def _keeping_dtype(guarded: Launch) -> Launch:
    def call(primitive: Any, bboxes: Any) -> Any:
        result = guarded(primitive, bboxes)
        return result if result[0].dtype == bboxes.dtype else (result[0].astype(bboxes.dtype), *result[1:])

    return call


def install() -> None:
    eager.guard_primitives(
        {
            "NMSWithMask": Guard(
                "nms",
                lambda _, bboxes: [rules.box(bboxes, "bboxes")],
                adapt=Adaptation(Sign.HALF_PRECISION, _in_float32),
            )
        }
    )
    with attempt("mindspore", ["nms"]):
        eager.patch(ops.NMSWithMask, "__call__", _keeping_dtype)
