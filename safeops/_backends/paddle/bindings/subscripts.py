"""`x[i]` and `x[i] = v`, which launch their kernels from C++, out of reach of `intercept`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
import paddle
from paddle import Tensor

from safeops._backends.paddle import tensors
from safeops._backends.paddle.adapter import BACKEND
from safeops._backends.paddle.bindings import negatives
from safeops._backends.paddle.remedies import new_axes
from safeops._backends.paddle.static.operands import Operand
from safeops._core.checks import rules, subscripts
from safeops._core.checks.bindings import bind
from safeops._core.checks.guards import Guard, Launch
from safeops._core.checks.ranges import DeviceRange
from safeops._core.checks.rules import Bound
from safeops._core.runtime import pipeline
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state

# These select by strides, and Paddle checks them on the host.
_BASIC = frozenset({int, slice, bool, type(None), type(...)})


def _is_mask(item: Any) -> bool:
    return isinstance(item, (Tensor, np.ndarray, Operand)) and BACKEND.is_mask(item)


def _is_index(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return item.dtype.kind in "iu"
    return isinstance(item, (Tensor, Operand)) and item.dtype in tensors.INDEX_TYPES


def _width(item: Any) -> int:
    """How many dimensions an item of a subscript selects along."""
    return len(item.shape) if _is_mask(item) else 1


def bounds(x: Tensor, items: Sequence[Any], *, negative: bool, scalars: bool = False) -> list[Bound]:
    """`scalars` if an index of no dimensions reaches the kernel, instead of being read as a number."""
    shape = x.shape
    placed = list(subscripts.placed(items, len(shape), _width))
    integers = [entry for entry in placed if _is_index(entry[2]) and (scalars or entry[2].shape)]
    found = subscripts.bounds(shape, integers, negative=negative)
    for position, dim, item in placed if scalars and (found or not integers) else ():
        if _is_mask(item):
            found += _overhang(item, f"indices[{position}]", shape[dim:])
    return found


def _overhang(mask: Tensor, argument: str, sizes: Sequence[int]) -> list[Bound]:
    """`index_put` takes a mask that is larger than the tensor, and writes wherever it is true."""
    if all(length <= size for length, size in zip(mask.shape, sizes)):
        return []
    selected = rules.coordinates(paddle.nonzero(mask), f"{argument}.nonzero()", tuple(sizes), negative=False)
    return [bound._replace(source=mask, blames=rules.WHOLE) for bound in selected]


def _subscript(op: str) -> Callable[..., list[Bound]]:
    def of_call(x: Tensor, key: Any, *_: Any) -> list[Bound]:
        return bounds(x, key if type(key) is tuple else (key,), negative=negatives.wraps(op, x))

    return of_call


INDEX = bind("index", _subscript("index"))
INDEX_PUT = bind("index_put", _subscript("index_put"), writes=True)
NONZERO = bind("nonzero")
MASKED_SELECT = bind("masked_select")
# Paddle applies a mask with one of those two kernels, so their remedies cover it.
_BY_MASK = {INDEX: (NONZERO, MASKED_SELECT), INDEX_PUT: (bind("nonzero", writes=True),)}


def _in_program(wraps: Callable[[Any], bool], writes: bool = False) -> Callable[..., list[Bound]]:
    """A program reads `x[i]` with `gather_nd`. A scalar `i` becomes a slice, whose bounds count from the end.

    The host waits for such bounds anyway, so a write to a bad scalar index is refused at once, as in eager mode.
    """

    def of_call(x: Any, key: Any, *_: Any) -> list[Bound]:
        items = key if type(key) is tuple else (key,)
        as_scalars, as_tensors = (bounds(x, items, negative=negative, scalars=True) for negative in (True, wraps(x)))
        both = zip(rules.at_once(as_scalars) if writes else as_scalars, as_tensors)
        return [own if own.source.shape else wrapping for wrapping, own in both]

    return of_call


_ON_ASCEND = DeviceRange("npu", lambda _: _in_program(lambda _: False), negatives.ASCEND_SOURCE.format("gather_nd"))
PROGRAM_INDEX = bind("index", _in_program(functools.partial(negatives.wraps, "gather_nd")), ranges=(_ON_ASCEND,))
PROGRAM_INDEX_PUT = bind("index_put", _in_program(lambda _: True, writes=True), writes=True)


def _as_array(item: Any) -> Any:
    """A list of indices as the array that Paddle would make of it, so that it can be checked and replaced."""
    if not isinstance(item, (list, tuple, range)):
        return item
    try:
        array = np.array(item)
    except (TypeError, ValueError):  # Paddle will say what is wrong with it
        return item
    return array if array.dtype.kind in "bi" else item


def _run(guard: Guard, launch: Launch, x: Tensor, key: Any, *value: Any) -> Any:
    items = tuple(map(_as_array, key)) if isinstance(key, tuple) else (_as_array(key),)
    args = (x, items if isinstance(key, tuple) else items[0], *value)
    advanced = any(isinstance(item, (Tensor, np.ndarray)) and item.shape for item in items)
    devices = tensors.device_types((x, *items, *value)) if advanced and paddle.in_dynamic_mode() else ()
    if not devices:
        return launch(x, key, *value)
    if len(items) > 1 and new_axes.needs_repair(guard, devices, items):
        launch = new_axes.repaired(guard.op, launch, _width)
    if devices[0] != "cpu" and any(map(_is_mask, items)):
        for inner in _BY_MASK[guard]:
            launch = _through(inner, devices, launch)
    return pipeline.run(BACKEND, guard, devices, launch, args, {})


def _through(guard: Guard, devices: pipeline.Devices, launch: Launch) -> Launch:
    return lambda *args: pipeline.run(BACKEND, guard, devices, launch, args, {})


def install() -> None:
    # Plain functions, because slicing is frequent and a proxy would double what we add to it.
    is_basic, current = _BASIC.issuperset, state.current

    with attempt("paddle", [INDEX.op]):
        get = Tensor.__getitem__

        @functools.wraps(get)
        def getitem(x: Tensor, key: Any) -> Any:
            if type(key) in _BASIC or (type(key) is tuple and is_basic(map(type, key))) or current() is None:
                return get(x, key)
            return _run(INDEX, get, x, key)

        Tensor.__getitem__ = getitem

    with attempt("paddle", [INDEX_PUT.op]):
        put = Tensor.__setitem__

        @functools.wraps(put)
        def setitem(x: Tensor, key: Any, value: Any) -> Any:
            if type(key) in _BASIC or (type(key) is tuple and is_basic(map(type, key))) or current() is None:
                return put(x, key, value)
            return _run(INDEX_PUT, put, x, key, value)

        Tensor.__setitem__ = setitem
