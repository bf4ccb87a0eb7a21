"""The ops that test a program's bounds and replace its bad values.

An index costs one `clip`, and a flat view of it before and after. All the indices of one type in a block are then
compared with their clipped selves at once. Nothing here waits for the device, except in a loop, which waits anyway.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import _C_ops  # the public forms of several ops print a warning as they are added to a program

from safeops._backends.paddle import tensors
from safeops._backends.paddle.adapter import BACKEND
from safeops._backends.paddle.static import ir, records
from safeops._backends.paddle.static.operands import Operand, VaryingSize
from safeops._core.checks import rules
from safeops._core.checks.points import Point
from safeops._core.checks.rules import KINDS, Bound, Rule
from safeops._core.runtime import replacing
from safeops._core.runtime.records import SMALL

_CLIPS_EXACTLY = 2**24  # `clip` takes its limits as float32
_INT32 = 2**31 - 1


class _Entry(NamedTuple):
    """A tensor whose test is still to be added."""

    kept: records.Kept
    flat: ir.Value
    sizes: list[ir.Value]
    pairs: list[tuple[ir.Value, ir.Value]]  # for integers: flat tensors that are equal unless a check failed
    rule: Rule  # for floats


class _Block:
    def __init__(self, op: ir.Op, repeats: bool) -> None:
        self.op, self.repeats = op, repeats  # the op that holds it, and whether that is in a loop or is one
        self.one: ir.Value = None  # a value that follows the first `awaited` outputs
        self.awaited = 0
        self.flags: list[ir.Value] = []  # the variables that it, or a block in it, sets if a check fails
        self.pending: dict[Any, list[_Entry]] = {}


class ProgramLowering:
    """Its methods add ops at Paddle's insertion point."""

    def __init__(self, device: str) -> None:
        # An Ascend computes with int64 on its AI CPU, which is slow and is where its index kernels have gone wrong.
        self._wide = paddle.int32 if device == "npu" else paddle.int64
        self._blocks = [_Block(None, False)]
        self._order = itertools.count()
        self._faults: list[ir.Value] = []  # the flags of the groups that do more than warn
        self.groups: list[records.Group] = []
        self.outputs: list[ir.Value] = []

    def enter(self, op: ir.Op) -> None:
        self._blocks.append(_Block(op, self._blocks[-1].repeats or ir.kernel(op) == "while"))

    def leave(self) -> None:
        self._flush(len(self._blocks) - 1)
        block = self._blocks.pop()
        if ir.kernel(block.op) == "pylayer" and block.flags:
            # Paddle does not order any op after what a PyLayer writes, but only after its results.
            ir.native.set_insertion_point_after(block.op)
            never = _any(paddle.isnan(paddle.shape(block.op.result(0)).astype("float32")))
            for flag in block.flags:
                ir.store(paddle.logical_or(never, flag), flag)

    def finish(self) -> None:
        """The record comes last among the outputs."""
        self._flush(0)
        if self.groups:
            self._output(_joined([self.outputs[group.flag] for group in self.groups]).astype("int32"))

    def has_checks(self) -> bool:
        return bool(self._faults) or any(block.pending for block in self._blocks)

    def has_failed(self, since: int = 0) -> ir.Value:
        """Whether any check so far has failed, as a tensor of one element. `since` counts the groups to leave out."""
        self._flush_all()
        return _any(_joined(self._faults[since:])) if self._faults[since:] else paddle.zeros([1], "bool")

    def stopped(self, value: ir.Value, since: int = 0) -> ir.Value:
        """`value`, which the program gets only if no check has failed. Otherwise it ends here."""
        return self._stopped_if(value, self.has_failed(since).astype("int32"))

    def _stopped_if(self, value: ir.Value, condition: ir.Value) -> ir.Value:
        """The host reads the condition, which is 0 or 1."""
        size = paddle.scale(paddle.scale(condition, records.STOP), 1, 1)
        one = self._after_outputs().reshape(size).reshape([])
        if value.dtype == paddle.int64 and self._wide != paddle.int64:
            return _C_ops.where(paddle.expand(one.astype("bool"), paddle.shape(value)), value, value)
        return value * one.astype(value.dtype)

    def _after_outputs(self) -> ir.Value:
        """[1], made from all the outputs so far. Paddle runs ops in any order that their inputs allow."""
        self._flush_all()
        block = self._blocks[-1]
        parts = [output[:1].astype("int32") for output in self.outputs[block.awaited :]]
        parts += [paddle.ones([1], "int32") if block.one is None else block.one]
        block.one = paddle.scale(_joined(parts).sum(0, "int32", keepdim=True), 0, 1)
        block.awaited = len(self.outputs)
        return block.one

    def check(self, point: Point, bounds: Sequence[Bound], source: ir.Value) -> ir.Value:
        """Test the bounds on one argument, and return what to pass in its place. `source` holds its values."""
        is_hopeless = any(_is_hopeless(bound.rule) for bound in bounds)
        if is_hopeless:
            self._flush_all()  # an earlier fault may wait, and is no reason to stop
        earlier = len(self._faults)
        is_direct = all(_operand(bound).value.is_same(bound.source.value) for bound in bounds)
        if is_direct and source.dtype in tensors.INTEGERS and (len(bounds) == 1 or bounds[0].rule.column is not None):
            safe = self._integers(point, bounds, source)
        else:
            safe = source
            for bound in bounds:
                safe = self._derived(point, bound, safe, replaces=not is_hopeless)
        if is_hopeless:
            return self.stopped(source, earlier)
        sizes: list[Any] = [
            rule.high for rule, *_ in bounds if isinstance(rule.high, VaryingSize) and KINDS[rule.kind].is_index
        ]
        return self._stopped_if(safe, _has_no_room(source, sizes)) if sizes else safe

    def _integers(self, point: Point, bounds: Sequence[Bound], values: ir.Value) -> ir.Value:
        """There is one bound, or one for each column."""
        tested = self._comparable(values)
        most = 2**63 - 1 if tested.dtype == paddle.int64 else _INT32
        lows, highs = zip(*(_limits(bound.rule, most) for bound in bounds))
        has_room = all(type(low) is type(high) is int and low <= high for low, high in zip(lows, highs))
        if has_room and len(bounds) == 1 and max(-lows[0], highs[0]) < _CLIPS_EXACTLY:
            steps = [tested, _C_ops.clip(tested, lows[0], highs[0])]
        else:
            raised = paddle.maximum(tested, _ends(lows, tested.dtype))
            safe = paddle.minimum(raised, _ends(highs, tested.dtype))
            # No value lies in an empty range, yet one would be equal to its clipped self.
            steps = [tested, safe] if has_room else [tested, raised, safe]
        for ignored in bounds[0].rule.ignore:
            is_ignored = _C_ops.equal(tested, _like(ignored, tested))
            steps[1:] = [_C_ops.where(is_ignored, tested, step) for step in steps[1:]]
        flats = [_flat(step) for step in steps]
        self._keep(point, bounds, values, flats[0] if tested is values else _flat(values), list(zip(flats, flats[1:])))
        return steps[-1].astype(values.dtype) if tested is not values else steps[-1]

    def _comparable(self, values: ir.Value) -> ir.Value:
        if values.dtype in (paddle.int32, self._wide):
            return values
        narrow = values.astype("int32")
        if values.dtype != paddle.int64:
            return narrow
        fits = _C_ops.less_than(values.astype("float32").abs(), paddle.full([], 2**31, "float32"))
        return _C_ops.where(fits, narrow, ir.full_like(narrow, -_INT32 - 1))

    def _derived(self, point: Point, bound: Bound, source: ir.Value, *, replaces: bool) -> ir.Value:
        rule, values = bound.rule, _operand(bound).value
        harmless = KINDS[rule.kind].harmless if replaces else None
        if values.dtype in tensors.INTEGERS:
            safe = self._integers(point, [bound], values)
            bad = None if harmless is None else _C_ops.not_equal(self._comparable(safe), self._comparable(values))
        else:
            bad = None if harmless is None else _offenders(rule, values)
            self._keep(point, [bound], values, _flat(values), [], bad)
        if bad is None or harmless is None:
            return source
        if bound.blames != rules.ELEMENT:
            bad = bad.unsqueeze(-1) if bound.blames == rules.ROW else bad.any()
        if source.dtype not in (*tensors.FLOATS, *tensors.INDEX_TYPES):
            return (source.astype("int32") * paddle.logical_not(bad).astype("int32")).astype(source.dtype)
        bad = bad if bound.blames == rules.ELEMENT else paddle.expand(bad, paddle.shape(source))
        return _C_ops.where(bad, ir.full_like(source, harmless), source)

    def _keep(
        self,
        point: Point,
        bounds: Sequence[Bound],
        values: ir.Value,
        flat: ir.Value,
        pairs: list[tuple[ir.Value, ir.Value]],
        bad: ir.Value | None = None,
    ) -> None:
        sizes, checks = [paddle.shape(values).astype(self._wide)] if -1 in values.shape else [], []
        for bound in bounds:
            rule = bound.rule
            is_sized = isinstance(rule.low, VaryingSize) or isinstance(rule.high, VaryingSize)
            if is_sized:
                sizes += [_filled(end, self._wide) for end in (rule.low, rule.high)]
            own = point._replace(rule=rule._replace(low=0, high=0) if is_sized else rule, sized=is_sized)
            checks.append(records.KeptCheck(next(self._order), own, _operand(bound).view))
        entry = _Entry(records.Kept(values.shape, checks), flat, sizes, pairs, rule)
        key: Any = (point.options, KINDS[rule.kind].warns, values.dtype)
        if not pairs and (bad is not None or -1 in values.shape or math.prod(values.shape) > SMALL):
            flag = _any(_flat(_offenders(rule, flat) if bad is None else bad))
            return self._add_group(len(self._blocks) - 1, [entry], flag)  # joining floats would cost more than it saves
        if not pairs:
            key += (rule._replace(argument=""),)
        return self._blocks[-1].pending.setdefault(key, []).append(entry)

    def _flush_all(self) -> None:
        for depth, inner in enumerate(self._blocks[1:]):
            with ir.before(inner.op):
                self._flush(depth)
        self._flush(len(self._blocks) - 1)

    def _flush(self, depth: int) -> None:
        pending, self._blocks[depth].pending = self._blocks[depth].pending, {}
        for entries in pending.values():
            self._add_group(depth, entries)

    def _add_group(self, depth: int, entries: list[_Entry], flag: ir.Value | None = None) -> None:
        flats = [entry.flat for entry in entries]
        values = _joined(flats, copy=True)
        pairs = [pair for entry in entries for pair in entry.pairs]
        if pairs:
            firsts, seconds = zip(*pairs)
            is_same = len(firsts) == len(flats) and all(first is flat for first, flat in zip(firsts, flats))
            flag = _any(_C_ops.not_equal(values if is_same else _joined(firsts), _joined(seconds)))
        elif flag is None:
            flag = _any(_offenders(entries[0].rule, values))
        sizes = [size for entry in entries for size in entry.sizes]
        made = [flag, values, *([_joined(sizes)] if sizes else [])]
        positions = [self._output(value) for value in (self._carried_out(depth, made) if depth else made)]
        point = entries[0].kept.checks[0].point
        kept = [entry.kept for entry in entries]
        self.groups.append(records.Group(kept, point.options, *positions))
        if not KINDS[point.rule.kind].warns:
            self._faults.append(self.outputs[positions[0]])

    def _carried_out(self, depth: int, made: list[ir.Value]) -> list[ir.Value]:
        """What a branch or a loop makes is gone after it. In a loop, the first round that fails is the one to keep."""
        with ir.before(self._blocks[1].op):
            variables = [ir.variable(value.dtype) for value in made]

        for block in self._blocks[1 : depth + 1]:
            block.flags.append(variables[0])

        def store(_: Any = None) -> None:
            for value, variable in zip(made, variables):
                value.stop_gradient = True
                ir.store(value, variable)

        # Paddle orders an op after a branch or a loop only if that writes its input directly, not in a deeper block.
        for inner in self._blocks[2 : depth + 1]:
            with ir.before(inner.op):
                ir.store(variables[0], variables[0])
        if self._blocks[depth].repeats:
            is_first = ir.only_if(paddle.logical_and(made[0], paddle.logical_not(variables[0])), store)
            ir.store(paddle.logical_or(is_first, variables[0]), variables[0])
        else:
            store()
        return variables

    def _output(self, value: ir.Value) -> int:
        value.stop_gradient = True
        self.outputs.append(value)
        return len(self.outputs) - 1


def is_to_blame(error: Exception) -> bool:
    """Whether a run may have failed because of the ops that we added. Paddle's text has the stack that made the op."""
    return BACKEND.is_missing_kernel(error) or (__file__ in str(error) and not records.has_stopped(error))


def _operand(bound: Bound) -> Operand:
    """A check that is meant for the host may have wrapped its values in an array."""
    values: Operand = bound.values.item() if isinstance(bound.values, np.ndarray) else bound.values
    return values


def _is_hopeless(rule: Rule) -> bool:
    """No value can stand in for a bad one."""
    return rule.at_once or (KINDS[rule.kind].is_index and not isinstance(rule.high, VaryingSize) and rule.high <= 0)


def _has_no_room(index: ir.Value, sizes: Sequence[VaryingSize]) -> ir.Value:
    """1 if a dimension has turned out empty, and the index has not. Shapes are on the host, so this is no wait."""

    def has_elements(shape: ir.Value) -> ir.Value:
        return _C_ops.clip(shape.min(keepdim=True), 0, 1)

    is_empty = paddle.scale(has_elements(_joined([size.value("int32") for size in sizes])), -1, 1)
    return is_empty * has_elements(paddle.shape(index).astype("int32")) if -1 in index.shape else is_empty


def _limits(rule: Rule, most: int) -> tuple[Any, Any]:
    """The least and the greatest valid integer."""
    low: Any = rule.low
    high: Any = rule.high
    known = rule._replace(
        low=0 if isinstance(low, VaryingSize) else low, high=0 if isinstance(high, VaryingSize) else high
    )
    least, greatest = replacing.whole_limits(known, -most, most)
    return low + least if isinstance(low, VaryingSize) else least, high + greatest if isinstance(
        high, VaryingSize
    ) else greatest


def _filled(number: Any, dtype: Any) -> ir.Value:
    if isinstance(number, VaryingSize):
        return number.value(dtype)
    return paddle.full([1], min(number, 2**62), dtype)  # the number passes through a double


def _like(number: float, value: ir.Value) -> ir.Value:
    return paddle.full([], number, value.dtype)


def _ends(numbers: Sequence[Any], dtype: Any) -> ir.Value:
    """A limit for each column, or one for all."""
    joined = _joined([_filled(number, dtype) for number in numbers])
    return joined if len(numbers) > 1 else joined.reshape([])


def _offenders(rule: Rule, floats: ir.Value) -> ir.Value:
    if (rule.low, rule.high) == (-math.inf, math.inf):
        is_closed = KINDS[rule.kind].brackets == "[]"
        return paddle.isnan(floats) if is_closed else paddle.logical_not(paddle.isfinite(floats))
    wide = floats.astype("float32") if floats.dtype in tensors.HALVES else floats
    if KINDS[rule.kind].brackets != "[]" or rule.ignore:
        return rule.offenders(wide)
    below, above = _C_ops.less_than(wide, _like(rule.low, wide)), _C_ops.greater_than(wide, _like(rule.high, wide))
    return paddle.logical_or(paddle.logical_or(below, above), paddle.isnan(wide))  # twice as fast on a CPU


def _flat(value: ir.Value) -> ir.Value:
    return value if len(value.shape) == 1 else paddle.flatten(value)


def _joined(flats: Sequence[ir.Value], *, copy: bool = False) -> ir.Value:
    """With `copy`, the result is never the program's own tensor, which may be changed before the host reads it."""
    return paddle.concat(list(flats)) if copy or len(flats) > 1 else flats[0]


def _any(flat: ir.Value) -> ir.Value:
    return paddle.any(flat, 0, keepdim=True)
