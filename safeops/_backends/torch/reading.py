"""The portable checks of torch's tensors, in as few launches and host syncs as can be.

Ascend runs some kernels on its fragile AI CPU: `argmax` of anything but floats, and on the 910A the extremes and the
sum of int64. None of those is used here. Source: the `op_api` folders of github.com/hicann/ops-math.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from safeops._core.checks import violations
from safeops._core.checks.rules import KINDS, Bound, Rule
from safeops._core.runtime import replacing
from safeops._core.runtime.records import SMALL, DeviceOps, Tally
from safeops._core.runtime.sites import Facts

if TYPE_CHECKING:
    from numpy.typing import NDArray

_COMPARABLE = {torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32, torch.float64: np.float64}
_NUMPY_TYPES = {**_COMPARABLE, torch.float16: np.float16, torch.uint8: np.uint8, torch.bool: np.bool_}
_HALVES = frozenset({torch.float16, torch.bfloat16})
_FEW = 96  # Python finds the extremes of this many host integers faster than a kernel starts
_OFFSET_KINDS = frozenset({"offset", "first_offset", "offset_step"})


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_TYPES:
        tensor = tensor.float()
    array: NDArray[Any] = tensor.resolve_neg().numpy()
    return array


def stored(values: Tensor) -> Tensor:
    if values.is_contiguous() or 0 not in values.stride():
        return values
    return values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]


def _detached(values: Tensor) -> Tensor:
    return values.detach() if values.requires_grad else values


def comparable(rule: Rule, values: Tensor) -> Tensor:
    """The values, outside autograd, in a type that can hold the rule's limits."""
    values = _detached(values)
    if values.dtype in _COMPARABLE:
        return values
    # Old CPU kernels, such as `aminmax` in torch 1.11, know no half precision.
    if values.dtype in _HALVES and not KINDS[rule.kind].is_index and values.device.type != "cpu":
        return values
    return values.float() if values.is_floating_point() else values.long()


def suspects(bounds: Sequence[Bound]) -> list[Bound]:
    cleared: dict[int, bool] = {}
    remote: dict[torch.device, list[Bound]] = {}
    arrays: dict[int, NDArray[Any]] = {}
    for bound in bounds:
        rule, values = bound.rule, bound.values
        if not values.numel():
            continue
        if values.get_device() >= 0:  # the host is -1, and asking for that is several times cheaper than for `device`
            remote.setdefault(values.device, []).append(bound)
        elif rule.kind in _OFFSET_KINDS:
            if id(values) not in arrays:
                arrays[id(values)] = values.clone().numpy()  # NumPy would forbid resizing the user's own tensor
            cleared[id(bound)] = violations.clearly_holds(rule, rule.tested(arrays[id(values)]))
        else:
            cleared[id(bound)] = _holds_on_host(rule, values)
    for group in remote.values():
        cleared.update(zip(map(id, group), _hold_on_device(group)))
    return [] if all(cleared.values()) else [bound for bound in bounds if not cleared.get(id(bound), True)]


def _holds_on_host(rule: Rule, values: Tensor) -> bool:
    if values.dtype is torch.int64 and values.numel() <= _FEW:
        numbers = (values if values.dim() == 1 else values.reshape(-1)).tolist()
        if rule.admits(min(numbers), max(numbers)):
            return True
    values = comparable(rule, stored(values))
    if rule.ignore or KINDS[rule.kind].whole:
        return not rule.offenders(values).any()
    least, most = torch.aminmax(values)
    return rule.admits(least.item(), most.item())


def _hold_on_device(bounds: Sequence[Bound]) -> list[bool]:
    """The host tests a copy of small values, and what the device makes of large ones."""
    copies, witnesses = {}, {}
    for bound in bounds:
        rule, values = bound.rule, stored(bound.values)
        if values.numel() <= SMALL and _OPS.can_log(values):
            copies[id(bound.values)] = values
        else:
            witnesses[id(bound)] = _witnesses(rule, comparable(rule, rule.tested(values)))
    arrays = dict(zip([*copies, *witnesses], _OPS.read([*copies.values(), *witnesses.values()])))

    def holds(bound: Bound) -> bool:
        if id(bound) not in witnesses:
            return violations.examine(bound.rule, arrays[id(bound.values)]) is None
        found = arrays[id(bound)]
        return not found.any() if found.dtype == bool else bound.rule.admits(*found.tolist())

    return list(map(holds, bounds))


def _witnesses(rule: Rule, values: Tensor) -> Tensor:
    """The extremes, where they settle the rule. Otherwise a flag that is set if it is broken."""
    if values.is_floating_point() and not rule.ignore and not KINDS[rule.kind].whole:
        return torch.stack(torch.aminmax(values))
    return _offenders(rule, values).any()


def _offenders(rule: Rule, values: Tensor) -> Tensor:
    if rule.ignore or not replacing.takes_nearest(rule, values.is_floating_point()):
        return rule.offenders(values)
    return clamped(rule, values) != values


def clamped(rule: Rule, values: Tensor) -> Tensor:
    """For integers, or for floats in a closed range. NaN stays."""
    if not values.is_floating_point():
        kind = torch.iinfo(values.dtype)
        return values.clamp(*replacing.whole_limits(rule, kind.min, kind.max))
    if values.dtype is torch.bfloat16:
        return values.clamp(*replacing.bfloat16_limits(rule))
    with np.errstate(over="ignore"):  # torch refuses a limit that the type cannot hold
        return values.clamp(*np.array([rule.low, rule.high], _NUMPY_TYPES.get(values.dtype, np.float32)).tolist())


class TorchOps(DeviceOps):
    def can_log(self, tensor: Tensor) -> bool:
        return tensor.dtype in _NUMPY_TYPES or tensor.dtype is torch.bfloat16

    def joined(self, tensors: Sequence[Tensor]) -> Tensor:
        tensors = [_detached(tensor) for tensor in tensors]
        if len(tensors) == 1:
            return tensors[0].clone(memory_format=torch.contiguous_format).view(-1)
        if all(tensor.shape == tensors[0].shape for tensor in tensors):  # this takes any layout, with no copy first
            return torch.stack(tensors).reshape(-1)
        return torch.cat([tensor.reshape(-1) for tensor in tensors])

    def tally(self, rule: Rule, values: Tensor) -> Tally:
        values = comparable(rule, values).reshape(-1)
        bad = _offenders(rule, values)
        count = bad.sum(0, keepdim=True, dtype=torch.int32 if len(bad) < 2**31 else torch.int64).long()
        offset = bad.float().argmax(0, keepdim=True)  # the first of equal maxima
        value = values.index_select(0, offset)
        if value.is_floating_point():
            return Tally(torch.cat([count, offset, offset]), value)
        return Tally(torch.cat([count, offset, value.long()]))

    def fold(self, earlier: Tally | None, tally: Tally, facts: Facts) -> Tally:
        known = torch.tensor(facts, device="cpu").to(tally.numbers.device, non_blocking=True)
        numbers = torch.cat([tally.numbers, known])
        if earlier is None:
            return Tally(numbers, tally.real)
        stays = earlier.numbers[:1] > 0
        real = None if tally.real is None else torch.where(stays, earlier.real, tally.real)
        return Tally(torch.where(stays, earlier.numbers, numbers), real)

    def read(self, tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
        if len(tensors) == 1:
            return [to_numpy(tensors[0]).reshape(-1)]
        if all(tensor.dtype is tensors[0].dtype for tensor in tensors):
            flat, ends = to_numpy(self.joined(tensors)), list(itertools.accumulate(map(Tensor.numel, tensors)))
            return [flat[start:end] for start, end in zip([0, *ends], ends)]
        raw = self.read([_as_bytes(tensor) for tensor in tensors])
        return [_typed(data, tensor.dtype) for data, tensor in zip(raw, tensors)]


def _as_bytes(tensor: Tensor) -> Tensor:
    dense = _detached(tensor).contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _typed(data: NDArray[Any], dtype: torch.dtype) -> NDArray[Any]:
    if dtype is torch.bfloat16:  # the upper half of a float32
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(_NUMPY_TYPES[dtype])


_OPS = TorchOps()
