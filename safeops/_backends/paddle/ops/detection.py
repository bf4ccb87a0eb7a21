"""Guards for the NMS family. Their `cpu` remedy is Paddle's own CPU kernel, so ties and outputs stay Paddle's."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from safeops._backends.paddle.intercept import eager
from safeops._core.checks import rules
from safeops._core.checks.guards import Guard
from safeops._core.checks.rules import Bound
from safeops._core.runtime.installation import attempt


def _nms(boxes: Tensor, iou_threshold: float = 0.3, scores: Tensor | None = None, *_: Any, **__: Any) -> list[Bound]:
    return [rules.box(boxes, "boxes"), *([] if scores is None else [rules.box(scores, "scores")])]


def _detections(bboxes: Tensor, scores: Tensor, *_: Any, **__: Any) -> list[Bound]:
    return [rules.box(bboxes, "bboxes"), rules.box(scores, "scores")]


_NMS = Guard("nms", _nms)

GUARDS = {
    "nms": _NMS,
    "multiclass_nms multiclass_nms2 multiclass_nms3": Guard("multiclass_nms", _detections),
    "matrix_nms": Guard("matrix_nms", _detections),
}


def install() -> None:
    with attempt("paddle", [_NMS.op]):
        # The kernel sees only sorted boxes, one class at a time. The function around it has the scores too.
        eager.wrap(paddle.vision.ops, "nms", _NMS)
