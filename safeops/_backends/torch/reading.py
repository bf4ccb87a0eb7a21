"""Test bounds on torch tensors with as few host syncs as can be: one for a call, or none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safeops._core.flags import DeviceRows
from safeops._core.rules import KINDS, Bound, Number

_COMPARABLE = frozenset({torch.int32, torch.int64, torch.float32, torch.float64})
_FEW = 96  # Python finds the extremes of this many host integers faster than a kernel starts
_HALVES = frozenset({torch.float16, torch.bfloat16})


def _comparable(bound: Bound) -> Tensor:
    """The values, outside autograd, in a type that can hold the rule's limits."""
    values = bound.values.detach() if bound.values.requires_grad else bound.values
    if values.dtype in _COMPARABLE:
        return values
    # Old CPU kernels, such as `aminmax` in torch 1.11, know no half precision.
    if values.dtype in _HALVES and not KINDS[bound.rule.kind].is_index and values.device.type != "cpu":
        return values
    return values.float() if values.is_floating_point() else values.long()


def _unexpanded(values: Tensor) -> Tensor:
    """Each stored value once. `gather` is often given an index expanded a thousandfold."""
    if values.is_contiguous() or 0 not in values.stride():
        return values
    return values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]


def suspects(bounds: Sequence[Bound]) -> list[Bound]:
    found: list[int] = []
    waiting: dict[torch.device, list[tuple[int, tuple[Tensor, ...]]]] = {}
    for position, bound in enumerate(bounds):
        rule, values = bound.rule, bound.values
        size = values.numel()
        if not size:
            continue
        if size <= _FEW and values.dtype is torch.int64 and values.get_device() < 0:
            numbers = (values if values.dim() == 1 else values.reshape(-1)).tolist()
            if rule.admits(min(numbers), max(numbers)):
                continue
        values = _unexpanded(_comparable(bound))
        device = values.device
        if rule.ignore or KINDS[rule.kind].whole:
            answer: tuple[Tensor, ...] = (rule.offenders(values).any(),)
        elif device.type == "cpu":
            least, most = torch.aminmax(values)
            if not rule.admits(least.item(), most.item()):
                found.append(position)
            continue
        elif values.is_floating_point():  # a flag joins the integers' extremes without rounding them
            answer = (rule.offenders(torch.stack(torch.aminmax(values))).any(),)
        else:
            answer = tuple(torch.aminmax(values))
        waiting.setdefault(device, []).append((position, answer))
    for answers in waiting.values():
        read = iter(torch.stack([part.long() for _, answer in answers for part in answer]).tolist())
        for position, answer in answers:
            bad = next(read) if len(answer) == 1 else not bounds[position].rule.admits(next(read), next(read))
            if bad:
                found.append(position)
    return [bounds[position] for position in sorted(found)] if found else []


class Rows(DeviceRows):
    def summarize(self, bound: Bound) -> Tensor:
        values = _comparable(bound).reshape(-1)
        bad = bound.rule.offenders(values)
        offset = bad.view(torch.uint8).argmax().reshape(1)  # the first of equal maxima
        value = values.index_select(0, offset)
        if value.is_floating_point():
            value = value.float().view(torch.int32)
        return torch.cat([bad.sum().reshape(1), offset, value.long()])

    def harmless(self, source: Tensor, row: Tensor, value: Number) -> Tensor:
        return _unexpanded(source).masked_fill(row[0] > 0, value).expand(source.shape)

    def fold(self, earlier: Tensor | None, rows: Sequence[Tensor], facts: Sequence[Sequence[int]]) -> Tensor:
        known = torch.tensor(facts, device="cpu").to(rows[0].device, non_blocking=True)
        table = torch.cat([torch.stack(rows), known], 1)
        if earlier is not None:
            table = torch.cat([earlier[None], table])
        return table.index_select(0, (table[:, 0] > 0).view(torch.uint8).argmax().reshape(1))[0]

    def read(self, rows: Sequence[Any]) -> list[int]:
        numbers: list[int] = torch.cat(rows).tolist()
        return numbers
