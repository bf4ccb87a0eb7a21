"""The ops that take counts, segments, or places in a result whose size is stated."""

from __future__ import annotations

import math

from safeops._backends.paddle.static.operands import Operand
from safeops._core.checks.bindings import Arguments, bind


def _stated_size(given: Arguments) -> int | None:
    return given["output_size"] if given["output_size"] > 0 else None


def _plane(given: Arguments) -> int:
    sizes = given["size"].sizes() if isinstance(given["size"], Operand) else given["size"]
    return math.prod(int(length) for length in list(sizes)[2 - len(given["x"].shape) :])


GUARDS = {
    "repeat_interleave_with_tensor_index": bind(
        "repeat_interleave", "x repeats axis output_size=-1", supply={"size": _stated_size}, at_once=True
    ),
    "unpool unpool3d": bind("max_unpool", "x indices kernel stride padding size|output_size", supply={"plane": _plane}),
    "segment_pool": bind("segment_reduce", "x segment_ids"),
    "roi_align": bind("roi_align", "x boxes boxes_num:counts"),
    "roi_pool": bind("roi_pool", "x boxes boxes_num:counts"),
    "psroi_pool": bind("ps_roi_pool", "x boxes boxes_num:counts"),
}
