"""Pooling, sampling an image, regions of interest and NMS."""

from __future__ import annotations

import functools
import math
from typing import Any

from safeops._core.catalog import describe
from safeops._core.checks import rules
from safeops._core.checks.declarations import Check, along, number
from safeops._core.checks.descriptions import Results
from safeops._core.checks.rules import Bound, Rule
from safeops._core.checks.tensors import Tensors
from safeops._ops.samples import IOU, Array, Bad, OpSample, SampleDraw, np


def _windows(tensors: Tensors, argument: str, kernel_size: Any, images: Any) -> list[Bound]:
    """The sizes are plain numbers. Only a bad call makes a tensor of them, so a valid graph gains no check."""
    sizes = [kernel_size] if isinstance(kernel_size, int) else list(kernel_size)
    if not any(tensors.surely(size < 1) for size in sizes):
        return []
    values = tensors.from_numpy(np.array(sizes), images)
    return [Bound(Rule("window", argument, 1, math.inf, at_once=True), values, images, rules.WHOLE)]


def _box_counts(tensors: Tensors, argument: str, counts: Any, boxes: Any) -> list[Bound]:
    """How many boxes each image has. No other counts could take their place, so the host reads them at once."""
    if not boxes.shape[0] or not tensors.holds_integers(counts):
        return []
    found = rules.counts(tensors.to_numpy(counts).reshape(-1), argument, boxes.shape[0])
    return rules.at_once(bound._replace(values=np.asarray(bound.values)) for bound in found)


def _stacked_rois(tensors: Tensors, argument: str, stacked_rois: Any, images: Any) -> list[Bound]:
    """These have the shape (batch, 5, boxes)."""
    rule = Rule("batch_index", argument, 0, images.shape[0], at_once=True)
    return [Bound(rule, tensors.operand(stacked_rois)[:, :1], stacked_rois, rules.ROW)]


def _unpooling(draw: SampleDraw) -> OpSample:
    """Planes of 2 by 2, each value of which goes to its own place in a plane of 4 by 4."""
    count = 2 * draw.copies
    places = np.stack([draw.random.permutation(16)[:4] for _ in range(count)]).astype(np.int64)

    def answer(pooled: Array, _: Array) -> Array:
        planes = np.zeros((count, 16))
        planes[np.arange(count)[:, None], places] = pooled.reshape(count, 4)
        return planes.reshape(1, count, 4, 4)

    return OpSample((draw.values(1, count, 2, 2, odd=True), places.reshape(1, count, 2, 2)), answer, Bad(1, 16))


def _quarters(draw: SampleDraw) -> OpSample:
    """The kernel's size and the result's. Two windows of 2 fit a side of 4 in one way, so chance plays no part."""
    images = draw.values(1, 2 * draw.copies, 4, 4)
    return OpSample((images,), lambda x: x.reshape(1, -1, 2, 2, 2, 2).max((3, 5)), Bad(1, -1), constants=(2, 2))


def _pixels(draw: SampleDraw) -> OpSample:
    """A grid of the centres of pixels, in an image of 5 by 5 whose corners are at -1 and 1."""
    x, y = draw.random.randint(5, size=(2, 2 * draw.copies, 3))
    inputs = (draw.values(1, 2, 5, 5), np.stack([x, y], -1)[None] / 2 - 1)
    return OpSample(inputs, lambda image, _: image[:, :, y, x], Bad(1, math.nan, in_gradient=True), values=(0, 1))


def _regions(reduce: str, by_position: bool, counted: bool, draw: SampleDraw) -> OpSample:
    """Boxes that cut an image's corner into four bins of 2 by 2 whole pixels.

    Each starts with the number of its image, or they are `counted`: in the order of the images, with a count for each.
    """
    images, end = draw.picks(2)[: draw.regions], 3 if reduce == "max" else 4
    images = np.sort(images) if counted else images
    corners = np.tile([0.0, 0.0, end, end], (len(images), 1))

    def answer(features: Array, *_: Array) -> Array:
        bins = getattr(features[images, :, :4, :4].reshape(-1, 4, 2, 2, 2, 2), reduce)(axis=(3, 5))
        return bins.reshape(-1, 16)[:, ::5].reshape(-1, 1, 2, 2) if by_position else bins  # a channel per bin

    features = draw.values(2, 4, 5, 5)
    if counted:
        counts = np.bincount(images, minlength=2).astype(np.int64)
        return OpSample((features, corners, counts), answer, Bad(2, len(images) + 1), values=(0, 1))
    return OpSample((features, np.column_stack([images, corners])), answer, Bad(1, 2.0, at=-5), values=(0, 1))


def _detections(form: str, draw: SampleDraw) -> OpSample:
    """Boxes in clusters, within which they overlap by far more than `IOU`."""
    count = draw.boxes
    clusters = draw.random.randint(max(count // 3, 1), size=count)
    corners = 16.0 * np.stack(np.divmod(clusters, 4), -1)
    if draw.shape != "duplicates":
        corners[:, 0] += draw.random.randint(2, size=count)
    scores = 1 - (1 + draw.random.permutation(count)) / (64 if count < 32 else 4096)
    boxes, order = np.concatenate([corners, corners + 12], 1), np.argsort(-scores)
    classes = draw.random.randint(2, size=count, dtype=np.int64)
    groups = 2 * clusters + classes if form == "classes" else clusters
    kept = order[np.sort(np.unique(groups[order], return_index=True)[1])]
    inputs, answer = {
        "boxes": ((boxes, scores), kept),
        "classes": ((boxes, scores, classes), kept),
        "rows": ((np.column_stack([boxes, scores])[order],), np.isin(order, kept)),  # best first, and whether kept
    }[form]
    floats = (0,) if form == "rows" else (0, 1)
    return OpSample(inputs, lambda *_: answer, Bad(0, math.nan, at=0), floats, (), constants=(IOU,))


def _describe_regions(name: str, reduce: str, by_position: bool = False) -> None:
    describe(
        name,
        Check("batch_index", "rois", along("images"), column=0),
        Check("batch_index", "rois", number("batch_size"), column=0),  # a gradient is given only that
        _box_counts,
        _stacked_rois,
        hint="boxes_num has one count for each image, and the counts add up to the number of boxes.",
        results=Results.PIXELS,
        samples={
            "numbered": functools.partial(_regions, reduce, by_position, False),
            "counted": functools.partial(_regions, reduce, by_position, True),
        },
    )


def _describe_nms(name: str, forms: str, results: Results, family: str | None = "nms") -> None:
    samples = {form: functools.partial(_detections, form) for form in forms.split()}
    describe(name, Check("box", "boxes"), Check("box", "scores"), results=results, family=family, samples=samples)


describe(
    "max_unpool",
    Check("index", "indices", number("plane")),
    hint="Each index is a place in one plane of the output. Pass the pool's input size as output_size.",
    results=Results.OVERWRITES,
    samples={"planes": _unpooling},
)
describe(
    "fractional_max_pool",
    _windows,
    hint="Each window needs at least one element. This op does not take -1 to mean the whole side.",
    samples={"quarters": _quarters},
)
describe("grid_sample", samples={"pixels": _pixels})  # only one gradient of torch's fails, so its binding has the rule
_describe_regions("roi_align", "mean")
_describe_regions("roi_pool", "max")
_describe_regions("ps_roi_align", "mean", by_position=True)
_describe_regions("ps_roi_pool", "mean", by_position=True)
_describe_nms("nms", "boxes rows", Results.KEPT_BOXES, family=None)
_describe_nms("batched_nms", "classes", Results.KEPT_BOXES)
_describe_nms("multiclass_nms", "boxes", Results.OPEN)
_describe_nms("matrix_nms", "boxes", Results.OPEN)
