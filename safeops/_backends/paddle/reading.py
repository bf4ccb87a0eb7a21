"""The portable checks of tensors on a device, in as few launches and host syncs as can be."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
from paddle import Tensor

from safeops._backends.paddle import tensors
from safeops._core.checks import rules, violations
from safeops._core.checks.rules import Bound, Number, Rule
from safeops._core.runtime.records import SMALL, DeviceOps, Tally
from safeops._core.runtime.sites import Facts

if TYPE_CHECKING:
    from numpy.typing import NDArray

_COMPARABLE = (*tensors.INDEX_TYPES, paddle.float32, paddle.float64)


def _comparable(values: Tensor) -> Tensor:
    """The values, outside autograd, in a type that can hold a rule's limits."""
    if values.dtype in _COMPARABLE:
        return values.detach()
    return values.detach().astype("float32" if values.dtype in tensors.HALVES else "int64")


def are_broken(bounds: Sequence[Bound]) -> list[bool]:
    values = [bound.values for bound in bounds]
    with tensors.without_autocast():
        if all(each.dtype == values[0].dtype and math.prod(each.shape) <= SMALL for each in values):
            arrays = _on_host([_comparable(each).reshape([-1]) for each in values])
            return [violations.examine(bound.rule, array) is not None for bound, array in zip(bounds, arrays)]
        flags = [bound.rule.offenders(_comparable(bound.values)).any().reshape([1]) for bound in bounds]
        return [bool(flag) for flag in _on_host(flags)]


def _on_host(flat: Sequence[Tensor]) -> list[NDArray[Any]]:
    return np.split(paddle.concat(flat).numpy(), np.cumsum([each.shape[0] for each in flat[:-1]], dtype=int))


def harmless(bound: Bound, source: Tensor, value: Number) -> Tensor:
    rule = bound.rule
    with tensors.without_autocast():
        if bound.blames == rules.ELEMENT and source.dtype in tensors.INDEX_TYPES and rule.high < 2**24:
            kept = source.clip(rule.low, rule.high - 1)  # its limits pass through a float32
            if rule.low < 0:  # some gradients do not count from the end although their ops do
                kept = paddle.where(kept == source, source, paddle.full_like(source, value))
            for ignored in rule.ignore:
                kept = paddle.where(source == ignored, source, kept)
            return kept
        bad = bound.culprits(source, _comparable)
        bad = paddle.broadcast_to(bad, source.shape) if source.shape else bad
        if source.dtype in _COMPARABLE:
            return paddle.where(bad, paddle.full_like(source, value), source)
        wide = source.astype("float32")  # `where` lacks narrow types, all of which float32 holds exactly
        return paddle.where(bad, paddle.full_like(wide, value), wide).astype(source.dtype)


class PaddleOps(DeviceOps):
    def can_log(self, tensor: Tensor) -> bool:
        """Many devices cannot view a float's bits, so floats cannot share a read with integers."""
        return tensor.dtype in tensors.INDEX_TYPES

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        flat = [part.reshape([-1]) for part in parts]
        return paddle.concat(flat) if len(flat) > 1 else tensors.copy(flat[0])

    def tally(self, rule: Rule, values: Tensor) -> Tally:
        with tensors.without_autocast():
            values = _comparable(values).reshape([-1])
            seen = paddle.cumsum(rule.offenders(values).astype("int64"))
            # Kernels differ on which of equal maxima `argmax` gives.
            count, offset = seen[-1:], (seen == 0).astype("int64").sum().reshape([1]) % values.shape[0]
            value = paddle.gather(values, offset)
            if value.dtype in tensors.FLOATS:
                return Tally(paddle.concat([count, offset, offset]), value.astype("float32"))
            return Tally(paddle.concat([count, offset, value.astype("int64")]))

    def fold(self, earlier: Tally | None, tally: Tally, facts: Facts) -> Tally:
        known = tensors.copy(paddle.to_tensor(np.array(facts, np.int64), place=tensors.CPU), tally.numbers.place)
        numbers = paddle.concat([tally.numbers, known])
        if earlier is None:
            return Tally(numbers, tally.real)
        with tensors.without_autocast():
            stays = earlier.numbers[:1] > 0
            real = None if tally.real is None else paddle.where(stays, earlier.real, tally.real)
            return Tally(paddle.where(paddle.broadcast_to(stays, numbers.shape), earlier.numbers, numbers), real)

    def read(self, parts: Sequence[Tensor]) -> list[NDArray[Any]]:
        return _on_host([part if part.dtype == paddle.int64 else part.astype("int64") for part in parts])

    def copy(self, tensor: Tensor) -> Tensor:
        return tensors.copy(tensor)
