"""Take the measure of tensors without waiting for their device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safeops._backends.torch import internals, reading
from safeops._backends.torch.adapter import BACKEND
from safeops._causes.nan.lineage import Memory, Reading, Span

_TYPES = {getattr(torch, name): name for name in ("float16", "bfloat16", "float32", "float64")}
_MEMORY = "safeops_memory"  # an attribute of a storage, whose Python object lasts as long as it does


def is_readable(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dtype in _TYPES
        and BACKEND.has_values(value)
        and not internals.is_lazy_zero(value)
        and value.numel() > 0
    )


def is_surely_finite(tensor: Tensor) -> bool:
    """The quickest test, for the host alone."""
    return tensor.is_cpu and math.isfinite(tensor.sum().item())


def may_be_stained(tensor: Tensor) -> bool:
    memory = vars(tensor.untyped_storage()).get(_MEMORY)
    return memory is not None and memory.was_logged


def is_view_of(tensor: Tensor, base: Tensor) -> bool:
    return is_readable(tensor) and is_readable(base) and tensor.untyped_storage() is base.untyped_storage()


def _extremes(tensor: Tensor) -> list[Any]:
    low, high = torch.aminmax(reading.stored(tensor))
    return [low.item(), high.item()] if low.is_cpu else [low, high]


def read(tensor: Tensor, values: Tensor | None = None) -> Reading:
    """`values` are those of the tensor's that count, if not all do."""
    notes, width, stored = vars(tensor.untyped_storage()), tensor.element_size(), reading.stored(tensor)
    memory = notes.get(_MEMORY) or notes.setdefault(_MEMORY, Memory())
    start, size = stored.storage_offset() * width, stored.numel() * width
    extent = size
    if not stored.is_contiguous():
        extent = (1 + sum((length - 1) * step for length, step in zip(stored.shape, stored.stride()))) * width
    span = Span(start, start + extent, size)
    return Reading(memory, span, _TYPES[tensor.dtype], _extremes(stored if values is None else values))


def example(result: Tensor, operands: Sequence[Any]) -> list[Any]:
    """For `Operation.example`, of an op that works element by element. A NaN is preferred to an infinity."""
    score = (result * 0).isnan().float() + result.isnan()
    for operand in filter(is_readable, operands):
        score = score * (operand * 0 == 0)
    position = score.reshape(-1).argmax(0, keepdim=True)

    def pick(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.dim():
            value = value.expand(result.shape).reshape(-1).index_select(0, position).view(())
        return value.item() if value.is_cpu else value if value.is_floating_point() else value.float()

    return [pick(value) for value in (score, result, *operands)]


def fetch(lists: list[list[Any]]) -> None:
    """Replace the scalars in these lists by their values, with one copy from each device."""
    places: dict[torch.device, dict[torch.dtype, list[tuple[list[Any], int]]]] = {}
    for numbers in lists:
        for index, value in enumerate(numbers):
            if isinstance(value, Tensor):
                places.setdefault(value.device, {}).setdefault(value.dtype, []).append((numbers, index))
    for device, groups in places.items():
        if device.type in ("cuda", "npu", "xpu"):  # they may have been computed on several streams
            getattr(torch, device.type).synchronize(device)
        stacks = [torch.stack([numbers[index] for numbers, index in group]) for group in groups.values()]
        for group, values in zip(groups.values(), BACKEND.device_ops.read(stacks)):
            for (numbers, index), value in zip(group, values.tolist()):
                numbers[index] = value
