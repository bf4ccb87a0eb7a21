"""Guards for gather, scatter and their kin, and for the ops that produce indices."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

import paddle
from paddle import Tensor

from safeops._backends.paddle import negatives, subscripts
from safeops._backends.paddle.tensors import INDEX_TYPES
from safeops._core import rules
from safeops._core.guards import Guard
from safeops._core.rules import Bound


def _along(kernel: str, x: Tensor, index: Tensor, axis: Any, argument: str = "index") -> list[Bound]:
    shape = x.shape or [1]
    dim = range(len(shape))[int(axis)]
    if index.dtype not in INDEX_TYPES or (shape[dim] and 0 in shape):  # nothing is read from an empty slice
        return []
    return [rules.index(index, argument, shape[dim], negative=negatives.wraps(kernel, x), dim=dim)]


def _gather(x: Tensor, index: Tensor, axis: Any = 0, **_: Any) -> list[Bound]:
    return _along("gather", x, index, axis)


def _take_along_axis(x: Tensor, indices: Tensor, axis: int, **_: Any) -> list[Bound]:
    return _along("take_along_axis", x, indices, axis, "indices")


def _index_sample(x: Tensor, index: Tensor, **_: Any) -> list[Bound]:
    return _along("index_sample", x, index, 1)


def _index_select(x: Tensor, index: Tensor, dim: int = 0, **_: Any) -> list[Bound]:
    return _along("index_select", x, index, dim)


def _scatter(x: Tensor, index: Tensor, *_: Any, **__: Any) -> list[Bound]:
    return _along("scatter", x, index, 0)


def _put_along_axis(x: Tensor, indices: Tensor, values: Tensor, axis: int, *_: Any, **__: Any) -> list[Bound]:
    return _along("put_along_axis", x, indices, axis, "indices")


def _index_add(x: Tensor, index: Tensor, value: Tensor, axis: int = 0, **_: Any) -> list[Bound]:
    return _along("index_add", x, index, axis)


def _coordinates(kernel: str) -> Callable[..., list[Bound]]:
    def bounds(x: Tensor, index: Tensor, *_: Any, **__: Any) -> list[Bound]:
        if index.dtype not in INDEX_TYPES or 0 in index.shape or 0 in x.shape[index.shape[-1] :]:
            return []
        return rules.coordinates(index, "index", tuple(x.shape), negative=negatives.wraps(kernel, x))

    return bounds


def _index_put(x: Any = None, indices: Any = (), *_: Any, **named: Any) -> list[Bound]:
    return subscripts.bounds(named.get("input", x), indices, negative=True, scalars=True)


def _both_forms(name: str, guard: Guard) -> dict[str, Guard]:
    return {name: guard, f"{name}_": dataclasses.replace(guard, writes=True)}


GUARDS = {
    "gather": Guard("gather", _gather),
    "take_along_axis": Guard("gather", _take_along_axis),
    "index_sample": Guard("gather", _index_sample),
    "gather_nd": Guard("gather_nd", _coordinates("gather_nd"), cpu_checks=True),
    "index_select": Guard("index_select", _index_select),
    **_both_forms("scatter", Guard("scatter", _scatter)),
    **_both_forms("put_along_axis", Guard("scatter", _put_along_axis)),
    "scatter_nd_add": Guard("scatter_add", _coordinates("scatter_nd_add")),
    # No input of these can be out of range; they are here for the remedy.
    "nonzero where_index": subscripts.NONZERO,
    "masked_select": subscripts.MASKED_SELECT,
}
if hasattr(paddle, "index_add"):  # since 2.4
    GUARDS.update(_both_forms("index_add", Guard("index_add", _index_add)))
if hasattr(paddle, "index_put"):  # since 2.5
    GUARDS.update(_both_forms("index_put", Guard("index_put", _index_put)))
