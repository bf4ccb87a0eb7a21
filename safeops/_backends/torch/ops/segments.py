"""Guards for the ops that cut a dimension into parts, by their lengths or by their offsets."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from safeops._backends.torch.adapter import BACKEND
from safeops._core.checks import rules
from safeops._core.checks.guards import Guard
from safeops._core.checks.ranges import DeviceRange
from safeops._core.checks.rules import Bound, Rule

_ALIGNMENT = 16  # bytes


def holds_integers(tensor: Tensor | None) -> bool:
    return tensor is not None and BACKEND.is_integer(tensor) and not BACKEND.is_empty(tensor)


def steps(offsets: Tensor) -> Tensor:
    return offsets.diff(prepend=offsets[..., :1])


def _repeats(repeats: Tensor, *, output_size: int | None = None, **_: Any) -> list[Bound]:
    return rules.counts(repeats, "repeats", output_size) if holds_integers(repeats) else []


def _repeats_of(
    tensor: Tensor, repeats: Tensor, dim: int | None = None, *, output_size: int | None = None
) -> list[Bound]:
    parts = tensor.numel() if dim is None else (tensor.shape or (1,))[dim]
    if BACKEND.surely(parts == 0):
        return []
    if output_size is None or not BACKEND.surely(repeats.numel() == 1) or not holds_integers(repeats):
        return _repeats(repeats, output_size=output_size)
    # One count stands for all, and there may be none that fills the size.
    return rules.at_once([rules.total(repeats.sum() * parts, repeats, "repeats", output_size)])


def _segments(
    data: Tensor, *_: Any, lengths: Any = None, offsets: Any = None, axis: int = 0, unsafe: bool = False, **__: Any
) -> list[Bound]:
    if holds_integers(offsets):
        return rules.boundaries(offsets, steps(offsets), "offsets", data.shape[axis])
    if offsets is None and holds_integers(lengths):
        return rules.counts(lengths, "lengths", data.shape[axis], kind="part", exact=not unsafe)
    return []


def _segments_backward(grad: Tensor, output: Tensor, data: Tensor, *_: Any, **named: Any) -> list[Bound]:
    return _segments(data, unsafe=True, **named)


def _sequences(padded: Tensor, lengths: Tensor, batch_first: bool, **_: Any) -> list[Bound]:
    if BACKEND.is_empty(padded) or not holds_integers(lengths):
        return []
    return [Bound(Rule("length", "lengths", 1, padded.shape[1 if batch_first else 0] + 1), lengths, lengths)]


def _groups(position: int, left: Tensor, right: Tensor, *rest: Any, aligned: bool = False, **_: Any) -> list[Bound]:
    """`position` is that of `offs` among the rest."""
    ends = rest[position] if position < len(rest) else None
    if ends is None or not holds_integers(ends) or ends.dim() != 1 or 2 not in (left.dim(), right.dim()):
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
    found = rules.boundaries(ends, steps(ends), "offs", size)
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

GUARDS = {
    "repeat_interleave.Tensor repeat_interleave.Tensor_out": Guard("repeat_interleave", _repeats),
    "repeat_interleave.self_Tensor": Guard("repeat_interleave", _repeats_of),
    "segment_reduce": Guard("segment_reduce", _segments),
    "_segment_reduce_backward": Guard("segment_reduce", _segments_backward, backward=True),
    "_pack_padded_sequence": Guard("pack_padded_sequence", _sequences),
    **{
        name: Guard("_grouped_mm", functools.partial(_groups, position), ranges=(_ALIGNED,))
        for name, position in _OFFS.items()
        if hasattr(torch, name)  # only recent releases have them
    },
}
