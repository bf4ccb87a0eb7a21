"""Test bounds on a device's tensors with as few host syncs as can be: one for a call, or none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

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


def _bits(value: Tensor) -> Tensor:
    try:
        return value.view("int32")
    except (AttributeError, RuntimeError):  # no `view` before 2.6, nor on its custom devices: this one read syncs
        return paddle.to_tensor(value.numpy().view(np.int32), place=value.place)


class Rows(DeviceRows):
    def summarize(self, bound: Bound) -> Tensor:
        with tensors.without_autocast():
            values = _flat(bound)
            bad = bound.rule.offenders(values)
            offset = _first(bad)
            value = paddle.gather(values, offset)
            if value.dtype in tensors.FLOATS:
                value = _bits(value.astype("float32"))
            return paddle.concat([bad.astype("int64").sum().reshape([1]), offset, value.astype("int64")])

    def harmless(self, source: Tensor, row: Tensor, value: Number) -> Tensor:
        with tensors.without_autocast():
            bad = paddle.broadcast_to(row[0] > 0, source.shape) if source.shape else row[0] > 0
            if source.dtype in _COMPARABLE:
                return paddle.where(bad, paddle.full_like(source, value), source)
            wide = source.astype("float32")  # `where` lacks narrow types, all of which float32 holds exactly
            return paddle.where(bad, paddle.full_like(wide, value), wide).astype(source.dtype)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensors.snapshot(tensor)

    def fold(self, earlier: Tensor | None, rows: Sequence[Tensor], facts: Sequence[Sequence[int]]) -> Tensor:
        known = paddle.to_tensor(np.array(facts, np.int64), place=tensors.CPU)._copy_to(rows[0].place, False)
        table = paddle.concat([paddle.stack(list(rows)), known], 1)
        if earlier is not None:
            table = paddle.concat([earlier.unsqueeze(0), table])
        return paddle.gather(table, _first(table[:, 0] > 0)).reshape([-1])

    def read(self, rows: Sequence[Any]) -> list[int]:
        numbers: list[int] = paddle.concat(list(rows)).numpy().tolist()
        return numbers
