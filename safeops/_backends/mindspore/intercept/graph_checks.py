"""The checks of `safe_loss` as graph ops. MindSpore compiles the functions in the second half of this file.

A graph cannot raise on every release and device, so it notes its first fault in two parameters that no Cell owns,
and the host reads them when the run is over.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from safeops._backends.mindspore.adapter import BACKEND, FLOATS, IN_COMPILED_STEP, INTEGERS, device_types
from safeops._core import errors
from safeops._core.checks import rules, violations
from safeops._core.checks.messages import Layer, Site
from safeops._core.checks.rules import Rule
from safeops._core.evidence import refusals
from safeops._core.policy.policy import Policy
from safeops._core.runtime import location, loss
from safeops._core.runtime.screening import say_why_at_once


class Loss(NamedTuple):
    """One decorated function inside one graph."""

    name: str
    layer: Layer | None
    policy: Policy
    ignore: tuple[float, ...]


class _Check(NamedTuple):
    loss: Loss
    rule: Rule
    shape: tuple[int, ...] | None  # None if it is dynamic


losses: list[Loss] = []
_checks: list[_Check] = []


@functools.cache
def record() -> tuple[Any, Any]:
    """[check's number or 0, offenders, first one's offset, its value, size], and the value if it is a float."""
    return (
        ms.Parameter(Tensor(np.zeros(5, np.int64)), name="safeops_fault", requires_grad=False),
        ms.Parameter(Tensor(np.zeros(1, np.float32)), name="safeops_fault_value", requires_grad=False),
    )


def raise_recorded() -> None:
    row, real = record()
    number, count, offset, whole, size = row.asnumpy().tolist()
    if not number:
        return
    check = _checks[number - 1]
    value = whole if check.rule.kind == "label" else real.asnumpy().item()
    ops.assign(row, Tensor(np.zeros(5, np.int64)))  # `set_data` would part it from the graphs that hold it
    BACKEND.synchronize(*device_types())  # MindSpore discards its queue when an error passes through it
    rule = check.rule if check.shape is not None else check.rule._replace(argument=f"{check.rule.argument}.flat")
    violation = violations.Violation(rule, (size,) if check.shape is None else check.shape, offset, value, count)
    site = Site(loss.OP, BACKEND.device(row), location.locate(), check.loss.layer)
    error = refusals.record(site, violation, check.loss.policy.settings)
    assert error is not None
    effect = "with this result" if rule.kind == "loss" else "with no gradient from this loss"
    errors.add_line(error, f"{check.loss.name} is inside compiled code, which ran to its end {effect}.")
    if check.loss.policy.mode.votes:
        say_why_at_once(error, check.loss.policy.mode, IN_COMPILED_STEP)
    raise error from None


def _register(number: int, rule: Rule, shape: Any) -> int:
    known = shape is not None and all(isinstance(size, int) and size >= 0 for size in shape)
    if known and 0 in shape:
        return 0
    _checks.append(_Check(losses[number], rule, tuple(shape) if known else None))
    return len(_checks)


_while_compiling = functools.partial(ops.constexpr, reuse_result=False, check=False)


@_while_compiling()
def _value_check(number: int, is_result: bool, name: str, shape: Any, dtype: Any) -> int:
    rule = (rules.loss if is_result else rules.loss_input)(None, name).rule
    return _register(number, rule, shape) if dtype in FLOATS else 0


@_while_compiling()
def _label_check(number: int, classes: Any, name: str, shape: Any, dtype: Any) -> tuple[Any, ...]:
    count = math.inf if classes == "any" else loss.class_count("not a constant" if classes is None else classes)
    ignore, floating = losses[number].ignore, dtype in FLOATS
    rule = rules.label(None, name, count, ignore, floating=floating).rule
    if not floating:
        ignore = tuple(value for value in ignore if isinstance(value, int))
    return _register(number, rule, shape), floating, 0 if count == math.inf else count, ignore


@_while_compiling()
def _item(name: str, key: Any) -> str:
    return f"{name}[{key!r}]"


@_while_compiling()
def _is_number(dtype: Any) -> bool:
    return dtype in FLOATS or dtype in INTEGERS


# Everything below is compiled, so it keeps to the Python that MindSpore 2.0 understands.


def _number(row: Any) -> Any:
    # Not `row[0]`: the compiler takes that for a view, and reuses its value across assignments.
    return ops.gather(row, ops.zeros((), ms.int32), 0)


def _note(row: Any, real: Any, check: int, values: Any, bad: Any) -> Any:
    flags = ops.cast(bad, ms.float32)
    count = flags.sum()
    offset = ops.Argmax(0, ms.int32)(flags)
    value = ops.gather(values, offset.reshape((1,)), 0)
    fresh = ops.logical_and(_number(row) == 0, count.reshape((1,)) > 0)
    one = ops.ones((1,), ms.int64)
    found = ops.concat(
        (
            one * check,
            ops.cast(count, ms.int64).reshape((1,)),
            ops.cast(offset, ms.int64).reshape((1,)),
            ops.cast(value, ms.int64),
            ops.cast(ops.ones_like(flags).sum(), ms.int64).reshape((1,)),
        )
    )
    ops.assign(real, ops.select(fresh, ops.cast(value, ms.float32), real))
    ops.assign(row, ops.select(ops.broadcast_to(fresh, (5,)), found, row))
    return True


def _check_values(row: Any, real: Any, number: int, is_result: Any, name: str, tensor: Any) -> Any:
    check = _value_check(number, is_result, name, tensor.shape, tensor.dtype)
    if check:
        values = ops.stop_gradient(tensor).reshape((-1,))
        bad = ops.logical_not(ops.isfinite(values)) if is_result else ops.isnan(values)
        _note(row, real, check, values, bad)
    return True


def _check_labels(row: Any, real: Any, number: int, classes: Any, name: str, tensor: Any) -> Any:
    check, floating, count, ignore = _label_check(number, classes, name, tensor.shape, tensor.dtype)
    if check:
        values = ops.cast(ops.stop_gradient(tensor), ms.float32 if floating else ms.int64).reshape((-1,))
        good = values >= 0
        if count:
            good = ops.logical_and(good, values < count)
        if floating:
            good = ops.logical_and(good, values - ops.floor(values) == 0)
        for ignored in ignore:
            good = ops.logical_or(good, values == ignored)
        _note(row, real, check, values, ops.logical_not(good))
    return True


def _clean(row: Any, like: Any) -> Any:
    """True throughout unless a fault has been noted. This form takes scalars and dynamic shapes alike."""
    return ops.equal(ops.zeros_like(ops.stop_gradient(like)), ops.cast(_number(row) != 0, like.dtype))


def _zeroed_if_bad(row: Any, tensor: Any) -> Any:
    if not _is_number(tensor.dtype):
        return tensor
    return ops.select(_clean(row, tensor), tensor, ops.zeros_like(tensor))


def _detached_if_bad(row: Any, tensor: Any) -> Any:
    if not _is_number(tensor.dtype):
        return tensor
    return ops.select(_clean(row, tensor), tensor, ops.stop_gradient(tensor))


def _visiting(leaf: Any, depth: int) -> Any:
    """`leaf` for each tensor in nested containers. One function per depth, since recursion loses constants."""
    inner: Any = _visiting(leaf, depth - 1) if depth else None

    def visit(row: Any, real: Any, number: int, detail: Any, name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            leaf(row, real, number, detail, name, value)
        elif depth and isinstance(value, (tuple, list)):
            for position in range(len(value)):
                inner(row, real, number, detail, _item(name, position), value[position])
        elif depth and isinstance(value, dict):
            for key in value.keys():  # noqa: SIM118
                inner(row, real, number, detail, _item(name, key), value[key])
        return True

    return visit


def _mapping(leaf: Any, depth: int) -> Any:
    inner: Any = _mapping(leaf, depth - 1) if depth else None

    def mapped(row: Any, value: Any) -> Any:
        if isinstance(value, Tensor):
            return leaf(row, value)
        if depth and isinstance(value, tuple):
            return tuple([inner(row, item) for item in value])
        if depth and isinstance(value, list):
            return [inner(row, item) for item in value]
        if depth and isinstance(value, dict):
            entries = {}
            for key in value.keys():  # noqa: SIM118
                entries[key] = inner(row, value[key])
            return entries
        return value

    return mapped


_DEPTH = 4
STEPS = {
    "check_values": _visiting(_check_values, _DEPTH),
    "check_labels": _visiting(_check_labels, _DEPTH),
    "zeroed_if_bad": _mapping(_zeroed_if_bad, _DEPTH),
    "detached_if_bad": _mapping(_detached_if_bad, _DEPTH),
}
