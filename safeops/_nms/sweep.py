"""NMS in NumPy alone: each kept box is compared with the boxes that share its stretch of the x axis."""

from __future__ import annotations

import numpy as np


def keep(boxes: np.ndarray, scores: np.ndarray, threshold: float, classes: np.ndarray | None) -> np.ndarray:
    """`safeops._nms.keep`, for float32 or float64 boxes and float64 scores."""
    # NaN ranks first, and the sort is stable, so the first of equal scores wins.
    order = np.lexsort((-scores, ~np.isnan(scores))).astype(np.int64, copy=False)
    kept = np.empty(len(order), bool)
    with np.errstate(all="ignore"):
        limit = _round_down(threshold, boxes.dtype)
        for group in [order] if classes is None else _split(order, classes):
            kept[group] = _survivors(boxes[group], limit)
    return order[kept[order]]


def _round_down(threshold: float, dtype: np.dtype) -> np.floating:
    """torchvision compares a float32 IoU with a float64 threshold; this value compares the same way."""
    nearest = dtype.type(threshold)
    return np.nextafter(nearest, dtype.type(-np.inf)) if float(nearest) > threshold else nearest


def _split(order: np.ndarray, classes: np.ndarray) -> list[np.ndarray]:
    grouped = order[np.argsort(classes[order], kind="stable")]
    ids = classes[grouped]
    return np.split(grouped, np.flatnonzero(ids[1:] != ids[:-1]) + 1)


def _survivors(boxes: np.ndarray, limit: np.floating) -> np.ndarray:
    """Which of `boxes`, given best first, are kept."""
    count = len(boxes)
    if count < 2:
        return np.ones(count, bool)
    by_left = np.argsort(boxes[:, 0])
    columns = np.ascontiguousarray(boxes[by_left].T)
    low, high = columns[:2], columns[2:]
    areas = (high[0] - low[0]) * (high[1] - low[1])
    starts, stops = _windows(low[0], high[0], areas, float(limit))

    kept, suppressed = np.zeros(count, bool), np.zeros(count, bool)
    for rank, box in enumerate(np.argsort(by_left).tolist()):
        if suppressed[box]:
            continue
        kept[rank] = True
        near = slice(starts[box], stops[box])
        sides = np.minimum(high[:, near], high[:, box, None]) - np.maximum(low[:, near], low[:, box, None])
        np.maximum(sides, 0, out=sides)
        overlap = sides[0] * sides[1]
        suppressed[near] |= overlap / (areas[box] + areas[near] - overlap) > limit
    return kept


def _windows(lefts: np.ndarray, rights: np.ndarray, areas: np.ndarray, limit: float) -> tuple[np.ndarray, np.ndarray]:
    """For each box, in order of left edge, where the boxes that it could suppress start and stop."""
    if limit < 0:  # Even boxes that do not touch suppress each other.
        return np.zeros(len(lefts), int), np.full(len(lefts), len(lefts))
    rightmost = np.maximum.accumulate(np.where(np.isfinite(areas), rights, -np.inf))
    starts = np.searchsorted(rightmost, lefts, "right")
    # One huge box touches all the others. But a box suppresses none over 1/limit times as wide, give or take
    # the rounding of their IoU, which is slight unless the area is subnormal.
    if limit > 1e-5:
        widest = np.where(areas >= np.finfo(areas.dtype).tiny, (rights - lefts) / (limit - 1e-6), np.inf)
        starts = np.maximum(starts, np.searchsorted(lefts, lefts - widest))
    return starts, np.searchsorted(lefts, rights)
