"""Non-maximum suppression on the host, with the results of torchvision's CPU kernel."""

from __future__ import annotations

import numpy as np

from safeops._nms import sweep


def keep(
    boxes: np.ndarray, scores: np.ndarray, iou_threshold: float, classes: np.ndarray | None = None
) -> np.ndarray:
    """The int64 indices of the boxes that survive, by descending score.

    Takes boxes of shape (N, 4), and scores and integer classes of shape (N,); the caller checks that.
    """
    if boxes.dtype != np.float32:
        is_narrow = boxes.dtype.kind == "f" and boxes.dtype.itemsize <= 4
        boxes = boxes.astype(np.float32 if is_narrow else np.float64, copy=False)
    return sweep.keep(boxes, scores.astype(np.float64, copy=False), float(iou_threshold), classes)


def implementation() -> str:
    """One line that says which code runs NMS."""
    return "NumPy (the C kernel was not built)"
