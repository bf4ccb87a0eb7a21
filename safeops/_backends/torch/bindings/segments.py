"""The ops that cut a dimension into parts, by their lengths or by their offsets."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from safeops._backends.torch.adapter import BACKEND
from safeops._core.checks import rules
from safeops._core.checks.bindings import bind
from safeops._core.checks.ranges import DeviceRange
from safeops._core.checks.rules import Bound, Rule

_ALIGNMENT = 16  # bytes


def _groups(position: int, left: Tensor, right: Tensor, *rest: Any, aligned: bool = False, **_: Any) -> list[Bound]:
    """`position` is that of `offs` among the rest."""
    ends = rest[position] if position < len(rest) else None
    if ends is None or not BACKEND.holds_integers(ends) or ends.dim() != 1 or 2 not in (left.dim(), right.dim()):
        return []
    left_by_rows, right_by_rows = (BACKEND.surely(matrix.stride(-1) == 1) for matrix in (left, right))
    if right.dim() == 3:  # the groups are rows of the left matrix
        size, packed = left.shape[0], not left_by_rows
    elif left.dim() == 3:  # columns of the right one, and of the result
        size, packed = right.shape[1], True
    else:  # parts of the dimension that is summed over
        size, packed = left.shape[1], left_by_rows or not right_by_rows
        if "x2" in str(left.dtype):  # each element holds two numbers
            size = 2 * size
    found = rules.boundaries(ends, BACKEND.steps(ends), "offs", size)
    if aligned and packed:
        narrow = left.dim() == 3 and not right_by_rows  # only the result is, which holds bfloat16
        multiple = _ALIGNMENT // (2 if narrow else left.element_size())
        sizes = ends.diff(prepend=ends.new_zeros(1))[:-1]
        odd = sizes.masked_fill(sizes % multiple == 0, 0)
        found.append(Bound(Rule("group_size", "offs", 0, 1, text=str(multiple)), odd, ends, rules.WHOLE))
    return found


def _in_one_kernel(usual: Any) -> Any:
    """Other types are multiplied group by group, which needs no alignment."""

    def bounds(left: Tensor, *rest: Any, **named: Any) -> Any:
        return usual(left, *rest, aligned=str(left.dtype) in ("torch.bfloat16", "torch.float8_e4m3fn"), **named)

    return bounds


_ALIGNED = DeviceRange(
    "cuda",
    _in_one_kernel,
    "aten/src/ATen/native/cuda/GroupMMCommon.cuh in github.com/pytorch/pytorch",
    chips=("*H100*", "*H200*", "*H800*", "*H20", "*B200*"),
)
_OFFS = {"_grouped_mm": 0, "_scaled_grouped_mm": 2, "_scaled_grouped_mm_v2": 6}
_SEGMENTS = "data reduce lengths=None offsets=None axis:dim=0"

GUARDS = {
    "repeat_interleave.Tensor repeat_interleave.Tensor_out": bind("repeat_interleave", "repeats output_size:size=None"),
    "repeat_interleave.self_Tensor": bind("repeat_interleave", "self:source repeats dim=None output_size:size=None"),
    "segment_reduce": bind("segment_reduce", f"{_SEGMENTS} unsafe=False"),
    "_segment_reduce_backward": bind(
        "segment_reduce", f"grad output {_SEGMENTS}", supply={"unsafe": True}, backward=True
    ),
    "_pack_padded_sequence": bind("pack_padded_sequence", "input:padded lengths batch_first"),
    **{
        name: bind("_grouped_mm", functools.partial(_groups, position), ranges=(_ALIGNED,))
        for name, position in _OFFS.items()
        if hasattr(torch, name)  # only recent releases have them
    },
}
