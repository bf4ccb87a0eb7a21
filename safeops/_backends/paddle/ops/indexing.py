"""Guards for gather, scatter and their kin, and for the ops that produce indices."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable

import paddle
from paddle import Tensor

from safeops._backends.paddle.ops import negatives, subscripts
from safeops._backends.paddle.tensors import INDEX_TYPES
from safeops._core.checks import ranges, rules
from safeops._core.checks.declarations import Check, Checks, along
from safeops._core.checks.guards import Guard
from safeops._core.checks.ranges import DeviceRange
from safeops._core.checks.rules import Bound


def _along(kernel: str, parameters: str, dim: int | str = "axis", /, **defaults: int) -> Checks:
    """The first two parameters are the tensor and its index."""
    tensor, index, *_ = parameters.split()
    wraps = functools.partial(negatives.wraps, kernel)
    return Checks(parameters, Check("index", index, along(tensor, dim), negative=wraps), **defaults)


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


def _on_ascend(kernel: str) -> tuple[DeviceRange, ...]:
    """These kernels hand the index as it is to one of Ascend's that does not count from the end."""
    source = f"backends/npu/kernels/{kernel}_kernel.cc in github.com/PaddlePaddle/PaddleCustomDevice"
    return (DeviceRange("npu", ranges.from_start, source),)


GUARDS = {
    "gather": Guard("gather", _along("gather", "x index axis", axis=0), _on_ascend("gather")),
    "take_along_axis": Guard("gather", _along("take_along_axis", "x indices axis")),
    "index_sample": Guard("gather", _along("index_sample", "x index", 1)),
    "gather_nd": Guard("gather_nd", _coordinates("gather_nd"), _on_ascend("gather_nd"), cpu_checks=True),
    "index_select": Guard(
        "index_select", _along("index_select", "x index dim", "dim", dim=0), _on_ascend("index_select")
    ),
    **_both_forms("scatter", Guard("scatter", _along("scatter", "x index", 0))),
    **_both_forms("put_along_axis", Guard("scatter", _along("put_along_axis", "x indices values axis"))),
    "scatter_nd_add": Guard("scatter_add", _coordinates("scatter_nd_add")),
    # No input of these can be out of range; they are here for the remedy.
    "nonzero where_index": subscripts.NONZERO,
    "masked_select": subscripts.MASKED_SELECT,
}
if hasattr(paddle, "index_add"):  # since 2.4
    GUARDS.update(_both_forms("index_add", Guard("index_add", _along("index_add", "x index value axis", axis=0))))
if hasattr(paddle, "index_put"):  # since 2.5
    GUARDS.update(_both_forms("index_put", Guard("index_put", _index_put)))
