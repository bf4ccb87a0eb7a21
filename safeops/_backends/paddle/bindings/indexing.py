"""Gather, scatter and their kin, and the ops that produce indices."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import paddle

from safeops._backends.paddle.bindings import negatives, subscripts
from safeops._core.checks import ranges
from safeops._core.checks.bindings import bind
from safeops._core.checks.guards import Guard
from safeops._core.checks.ranges import Change, DeviceRange
from safeops._core.checks.rules import Bound


def _kernel(
    name: str, op: str, parameters: str, on_ascend: Change | None = None, in_place_too: bool = False, **options: Any
) -> dict[str, Guard]:
    """The table's rows for a kernel that is asked whether its index may count from the end."""
    source = negatives.ASCEND_SOURCE.format(name)
    exceptions = (DeviceRange("npu", on_ascend, source),) if on_ascend else ()
    guard = bind(op, parameters, negative=functools.partial(negatives.wraps, name), ranges=exceptions, **options)
    return _both_forms(name, guard) if in_place_too else {name: guard}


def _both_forms(name: str, guard: Guard) -> dict[str, Guard]:
    return {name: guard, f"{name}_": dataclasses.replace(guard, writes=True)}


def _index_put(x: Any = None, indices: Any = (), *_: Any, **named: Any) -> list[Bound]:
    return subscripts.bounds(named.get("input", x), indices, negative=True, scalars=True)


def _gradient_follows(*args: Any, **kwargs: Any) -> bool:
    given = (*args, *kwargs.values())
    return paddle.is_grad_enabled() and not all(getattr(value, "stop_gradient", True) for value in given)


# On Ascend, three ops and the gradient of `scatter` pass their index to a kernel that does not count from the end.
_FROM_START_IN_TRAINING = ranges.only_if(_gradient_follows, ranges.from_start)

GUARDS = {
    **_kernel("gather", "gather", "x:source index axis:dim=0", ranges.from_start),
    **_kernel("take_along_axis", "gather", "x:source indices:index axis:dim"),
    **_kernel("index_sample", "gather", "x:source index", supply={"dim": 1}),
    **_kernel("gather_nd", "gather_nd", "x:source index:coordinates", ranges.from_start, cpu_checks=True),
    **_kernel("index_select", "index_select", "x:source index dim=0", ranges.from_start),
    **_kernel("scatter", "scatter", "x:source index", _FROM_START_IN_TRAINING, in_place_too=True, supply={"dim": 0}),
    **_kernel("put_along_axis", "scatter", "x:source indices:index values axis:dim", in_place_too=True),
    **_kernel("scatter_nd_add", "scatter_add", "x:source index:coordinates"),
    # No input of these can be out of range; they are here for the remedy.
    "nonzero where_index": subscripts.NONZERO,
    "masked_select": subscripts.MASKED_SELECT,
}
if hasattr(paddle, "index_add"):  # since 2.4
    GUARDS.update(_kernel("index_add", "index_add", "x:source index value axis:dim=0", in_place_too=True))
if hasattr(paddle, "index_put"):  # since 2.5
    GUARDS.update(_both_forms("index_put", bind("index_put", _index_put)))
