"""Make a write with a bad index do nothing, without knowing on the host whether its index is bad.

The replaced index points at a valid place, which may be another request's. So if any index was replaced, the call
writes back the values that are there, or adds zeros.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from safeops._backends.torch.internals import schema_of
from safeops._backends.torch.remedies.host import Launcher
from safeops._core.checks.guards import Launch

_Call = tuple[Launch, tuple[Any, ...], dict[str, Any]]
_Pairs = Sequence[tuple[Tensor, Tensor]]
_NEUTRAL = {"add": 0, "sum": 0, "multiply": 1, "prod": 1}
_KEEPS_EQUALS = (None, "amax", "amin")  # writing a place's own value to it changes nothing
_ADDING = ("scatter_add", "index_add")


def canceller(op: Any) -> Callable[..., _Call] | None:
    """The `Guard.cancel` of an op that writes at indices, in place or to a copy."""
    name = op.name().removeprefix("aten::").partition(".")[0]
    family = "index_put" if "index_put" in name else name.rstrip("_")
    if family not in _READERS or any(argument.is_out for argument in schema_of(op).arguments):
        return None
    return functools.partial(_cancel, op, family, name.endswith("_"))


def _slices(target: Tensor, dim: int, index: Tensor) -> Tensor:
    return target.index_select(dim, index)


def _subscripted(target: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    found: Tensor = torch.ops.aten.index.Tensor(target, indices)
    return found


_READERS: dict[str, tuple[int, Callable[..., Tensor]]] = {
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), (3, torch.gather)),
    **dict.fromkeys(("index_add", "index_copy", "index_reduce", "index_fill"), (3, _slices)),
    "index_put": (2, _subscripted),
    "put": (2, torch.take),
}
"""For each family: the position of its values, and how the arguments before them read the places that it writes."""


def _cancel(
    op: Any, family: str, in_place: bool, pairs: _Pairs, launch: Launch, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Call:
    (position, read), target = _READERS[family], args[0]
    named = {**dict(zip((argument.name for argument in schema_of(op).arguments), args)), **kwargs}
    reduce = "sum" if family in _ADDING or named.get("accumulate") else named.get("reduce")
    same = [(given == replaced).all().to(target.device) for given, replaced in pairs]
    valid, values = functools.reduce(operator.and_, same), args[position]
    if family == "index_fill" and target.dim() and -target.dim() <= args[1] < target.dim():
        indices = [None] * (args[1] % target.dim()) + [args[2].reshape(-1)]
        values = torch.where(valid, _like(target, values), _subscripted(target, indices))
        return _launcher("index_put", in_place, "default"), (target, indices, values), {}
    if family == "scatter" and not isinstance(values, Tensor):
        values = _like(target, values).expand(args[2].shape)
        args = (*args[:position], values)
        launch = _launcher("scatter", in_place, "reduce" if reduce else "src")
    is_neutral = reduce in _NEUTRAL and named.get("include_self", True)
    on_a_copy = Launcher.of_function(functools.partial(_on_a_copy, launch, in_place), [(0, "self")] * in_place)
    if not (is_neutral or reduce in _KEEPS_EQUALS) or family == "index_fill" or values.dtype != target.dtype:
        return on_a_copy, (*args, valid), kwargs
    idle: Any = _NEUTRAL.get(reduce or "")
    if is_neutral:
        idle = bool(idle) if values.dtype is torch.bool else idle
    else:
        try:
            idle = read(*args[:position])
        except NotImplementedError:  # the device can write in this way, but not read
            return on_a_copy, (*args, valid), kwargs
        if read is torch.gather and values.dim() == idle.dim():  # `scatter` ignores what lies past its index
            values = values[tuple(map(slice, idle.shape))]
        if read is not _subscripted:  # only a subscript broadcasts its values
            if values.numel() != idle.numel():
                return launch, args, kwargs  # torch refuses it in its own words
            idle = idle.reshape(values.shape)
    return launch, (*args[:position], torch.where(valid, values, idle), *args[position + 1 :]), kwargs


def _like(target: Tensor, value: Any) -> Tensor:
    """A number as a tensor."""
    if isinstance(value, Tensor):
        return value.to(target.dtype)
    return torch.scalar_tensor(value, dtype=target.dtype, device=target.device)


def _launcher(family: str, in_place: bool, overload: str) -> Launcher:
    op = getattr(getattr(torch.ops.aten, family + "_" * in_place), overload)
    return Launcher.of(op, op)


def _on_a_copy(launch: Launch, in_place: bool, target: Tensor, *rest: Any, **kwargs: Any) -> Tensor:
    """For a reduction that no value leaves unchanged, such as a mean. The last of `rest` says whether to keep it."""
    result = torch.where(rest[-1], launch(target.clone() if in_place else target, *rest[:-1], **kwargs), target)
    return target.copy_(result) if in_place else result
