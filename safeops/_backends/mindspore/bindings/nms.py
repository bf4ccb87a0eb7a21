"""`NMSWithMask`, whose rows are four corners and a score."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from safeops._backends.mindspore.intercept import eager
from safeops._core.checks.bindings import bind
from safeops._core.checks.guards import Adaptation, Adapted, Launch, Sign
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


PRIMITIVES = {"NMSWithMask": bind("nms", "self bboxes:boxes", adapt=Adaptation(Sign.HALF_PRECISION, _in_float32))}


def install() -> None:
    """Call it once `PRIMITIVES` are guarded, since it wraps that guard."""
    with attempt("mindspore", ["nms"]):
        eager.patch(ops.NMSWithMask, "__call__", _keeping_dtype)
