"""Test bounds on a device's tensors with as few host syncs as can be: one for a call, or none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from safeops._backends.paddle import tensors
from safeops._core.flags import DeviceRows
from safeops._core.rules import Bound, Number

_COMPARABLE = (*tensors.INDEX_TYPES, paddle.float32, paddle.float64)


def _flat(bound: Bound) -> Tensor:
    """The values, outside autograd, in a type that can hold the rule's limits."""
    values = bound.values.detach().reshape([-1])
    if values.dtype in _COMPARABLE:
        return values
    return values.astype("float32" if values.dtype in tensors.HALVES else "int64")


def are_broken(bounds: Sequence[Bound]) -> list[bool]:
    with tensors.without_autocast():
        flags = [bound.rule.offenders(_flat(bound)).any().reshape([1]) for bound in bounds]
        answers: list[bool] = paddle.concat(flags).numpy().tolist()
    return answers


def _first(flags: Tensor) -> Tensor:
    """The offset of the first true flag, or 0. Kernels differ on which of equal maxima `argmax` gives."""
    count = flags.shape[0]
    return (paddle.cumsum(flags.astype("int64")) == 0).astype("int64").sum().reshape([1]) % count


class _Row(NamedTuple):
    numbers: Tensor
    value: Tensor | None  # a float offender, kept apart because many devices cannot view a float's bits


class Rows(DeviceRows):
    def summarize(self, bound: Bound) -> _Row:
        with tensors.without_autocast():
            values = _flat(bound)
            bad = bound.rule.offenders(values)
            count, offset = bad.astype("int64").sum().reshape([1]), _first(bad)
            value = paddle.gather(values, offset)
            if value.dtype in tensors.FLOATS:
                return _Row(paddle.concat([count, offset, offset]), value.astype("float32"))
            return _Row(paddle.concat([count, offset, value.astype("int64")]), None)

    def harmless(self, source: Tensor, row: _Row, value: Number) -> Tensor:
        with tensors.without_autocast():
            bad = row.numbers[0] > 0
            bad = paddle.broadcast_to(bad, source.shape) if source.shape else bad
            if source.dtype in _COMPARABLE:
                return paddle.where(bad, paddle.full_like(source, value), source)
            wide = source.astype("float32")  # `where` lacks narrow types, all of which float32 holds exactly
            return paddle.where(bad, paddle.full_like(wide, value), wide).astype(source.dtype)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensors.copy(tensor)

    def fold(self, earlier: _Row | None, rows: Sequence[_Row], facts: Sequence[Sequence[int]]) -> _Row:
        known = tensors.copy(paddle.to_tensor(np.array(facts, np.int64), place=tensors.CPU), rows[0].numbers.place)
        table = paddle.concat([paddle.stack([row.numbers for row in rows]), known], 1)
        if earlier is not None:
            table, rows = paddle.concat([earlier.numbers.unsqueeze(0), table]), [earlier, *rows]
        first = _first(table[:, 0] > 0)
        with tensors.without_autocast():
            value = None if rows[0].value is None else paddle.gather(paddle.concat([row.value for row in rows]), first)
        return _Row(paddle.gather(table, first).reshape([-1]), value)

    def read(self, rows: Sequence[_Row]) -> list[int]:
        numbers: list[int] = paddle.concat([row.numbers for row in rows]).numpy().tolist()
        start = 0
        for row in rows:
            if row.value is not None and numbers[start]:  # only a fault costs this second copy
                numbers[start + 2] = row.value.numpy().view(np.int32).item()
            start += row.numbers.shape[0]
        return numbers
