"""Put checks into a copy of a program. The bounds come from the same bindings as in eager mode."""

from __future__ import annotations

import bisect
import functools
import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle

from safeops._backends.paddle import bindings, tensors
from safeops._backends.paddle.adapter import BACKEND
from safeops._backends.paddle.bindings import subscripts
from safeops._backends.paddle.static import ir, notes
from safeops._backends.paddle.static.intervals import Intervals
from safeops._backends.paddle.static.lowering import ProgramLowering
from safeops._backends.paddle.static.operands import TENSORS, Operand, VaryingSize
from safeops._core import catalog, containers
from safeops._core.checks import rules
from safeops._core.checks.declarations import Signature
from safeops._core.checks.guards import Guard
from safeops._core.checks.messages import Layer
from safeops._core.checks.points import Point
from safeops._core.checks.rules import Bound
from safeops._core.evidence import console
from safeops._core.policy.policy import Policy
from safeops._core.runtime import location, programs, scopes
from safeops._core.runtime.state import state

_SLICES = {"slice": subscripts.PROGRAM_INDEX}
_SLICES.update(dict.fromkeys(["set_value", "set_value_with_tensor"], subscripts.PROGRAM_INDEX_PUT))
_KERNEL_PREFIXES = tuple(f"{name}_" for name in bindings.BY_KERNEL)
_WRITES = {guard.op for guard in bindings.BY_KERNEL.values() if guard.writes} | {"index_fill", "scatter_add"}


class ProgramVariant(NamedTuple):
    """All that decides which checks a program gets. A guarded copy is kept for each of these that it has met."""

    policies: tuple[str, ...]
    device: str
    in_loss: bool
    has_gradient: bool

    @staticmethod
    def now(program: ir.Program, place: Any, has_gradient: bool) -> ProgramVariant | None:
        """None if safeops is off for all of the program."""
        scope, decorators = state.current(), notes.of(program).decorators
        policies = [programs.policy_in_force(), *(_policy_under([span]) for span in decorators)]
        if not any(policies):
            return None
        in_loss = scope is not None and scope.in_loss
        return ProgramVariant(
            tuple(map(programs.cache_key, policies)), tensors.place_name(place), in_loss, has_gradient
        )


def _options(spans: Sequence[notes.OpSpan]) -> dict[str, Any] | None:
    """Those of nested decorators, merged. None if they add nothing to what is in force."""
    given = [span.options for span in spans if span.options is not None]
    merged = {name: value for options in given for name, value in options.items()}
    return merged if merged or (given and programs.policy_in_force() is None) else None


def _policy_under(spans: Sequence[notes.OpSpan]) -> Policy | None:
    options = _options(spans)
    if options is None:
        return programs.policy_in_force()
    policy = scopes.policy_for(options)
    return None if policy.disables([catalog.COMPILED]) else policy


def may_need_checks(program: ir.Program) -> bool:
    """A quick look, so that most programs need no copy."""

    def is_fragile(op: ir.Op) -> bool:
        name = ir.kernel(op).rstrip("_")
        if name in _SLICES:
            return any(ir.kernel(value.get_defining_op()) == "stack" for value in op.operands_source()[1:])
        return name in bindings.BY_KERNEL and bindings.BY_KERNEL[name].checks is not None

    return any(span.call for span in notes.of(program).spans) or any(map(is_fragile, ir.walk(program.global_block())))


class _Replacement(NamedTuple):
    value: ir.Value
    until: int  # the position at which its block ends
    ranges: frozenset[Any]  # those that it is known to keep


class Rewriter:
    """It edits the program that it is given. Positions count ops in the order of `ir.walk`."""

    def __init__(self, program: ir.Program, variant: ProgramVariant, place: Any) -> None:
        self.program, self._has_ended = program, False
        self._variant, self.place = variant, tensors.general_place(place)
        self._device = catalog.device_type(variant.device)
        self.lowering = ProgramLowering(self._device)
        self.checks_writes = False
        """A replaced index may steer a write to an element that it was not aimed at."""
        self.can_undo = True
        """If the caller cannot take such a write back, the program ends before it."""
        self.last_checked = -1
        """The position of the last op that has a check."""

        self._notes = notes.of(self.program)
        self._ops = list(ir.walk(self.program.global_block()))
        self._by_id = {self._notes.id_of(op): op for op in self._ops}
        self._positions = {op.id(): position for position, op in enumerate(self._ops)}
        self._written = {value.hash() for op in self._ops for value in ir.writes(op)}
        self._intervals = Intervals(self._written, self._device == "cpu")
        self._replacements: dict[int, list[_Replacement]] = {}
        self._covered: list[notes.OpSpan] = []
        self._calls = self._calls_by_first_op()
        self._position, self._ends = -1, [len(self._ops)]
        self._models = [model for model in location.selves() if BACKEND.named_layers(model) is not None]

    def _calls_by_first_op(self) -> dict[int | None, list[notes.OpSpan]]:
        """By the op's id in the copy. None is for those that no op follows."""
        ids = sorted(traced for traced, op in self._by_id.items() if ir.kernel(op) != "parameter")
        calls: dict[int | None, list[notes.OpSpan]] = {}
        for span in (span for span in self._notes.spans if span.call is not None):
            at = bisect.bisect(ids, span.start)
            if at < len(ids) and ids[at] < span.stop:
                calls.setdefault(self._by_id[ids[at]].id(), []).append(span)
            elif span.stop == math.inf:
                calls.setdefault(None, []).append(span)
        return calls

    def run(self, backward: ir.Op | None = None) -> None:
        """`backward` is the op at which the program will be cut in two. The record is made before it."""
        block, self._backward = self.program.global_block(), backward
        if any(op.dist_attr is not None for op in self._ops):
            raise NotImplementedError("its tensors are distributed")
        with ir.editing(self.program), paddle.set_grad_enabled(self._variant.has_gradient):
            self._visit(block)
            ir.native.set_insertion_point_to_block_end(block)
            if backward is None:
                self._end_checks()

    def _end_checks(self) -> None:
        for span in self._calls.get(None, ()):
            self._check_call(span)
        self.after_checks()
        self.lowering.finish()
        self._has_ended = True

    def after_checks(self) -> None:
        """For subclasses. It is called before the record is made."""

    def ops_after_checks(self) -> list[ir.Op]:
        """Those of the outermost block, with any of ours that stand among them."""
        ops = self.program.global_block().ops
        early = [at for at, op in enumerate(ops) if self._positions.get(op.id(), math.inf) <= self.last_checked]
        return list(ops[early[-1] + 1 if early else 0 :])

    def before_op(self, op: ir.Op) -> None:
        """For subclasses. It is called for each op of the outermost block, at the insertion point."""

    def _visit(self, block: ir.Block) -> None:
        for op in [op for op in block.ops if op.id() in self._positions]:
            self._position = self._positions[op.id()]
            ir.native.set_insertion_point(op)
            if self._backward is not None and op == self._backward:
                self._end_checks()
            for span in self._calls.get(op.id(), ()):
                self._check_call(span)
            self._check_op(op)
            if len(self._ends) == 1:
                self.before_op(op)
            for inner in op.blocks() if op.num_regions() else ():
                if not inner.empty():
                    self._ends.append(self._positions[inner.front().id()] + sum(1 for _ in ir.walk(inner)))
                    self.lowering.enter(op)
                    self._visit(inner)
                    ir.native.set_insertion_point(inner.back())  # the op that yields its results
                    self.lowering.leave()
                    self._ends.pop()

    # Which calls there are.

    def _check_call(self, span: notes.OpSpan) -> None:
        """A subscript, a function that Paddle builds from several ops, or a check of `safe_loss`."""
        assert span.call is not None
        guard, args, kwargs = span.call
        if self._is_covered(span.start):
            return
        try:
            args, kwargs = containers.mapped(self._resolved, (args, kwargs))
            replaced = self._check(guard, args, kwargs, [*self._notes.around(span.start), span], None)
        except Exception as error:
            if span.stop == math.inf:
                self._say_unchecked(guard, error)
            return  # its kernels are still checked
        if span.stop != math.inf:
            self._covered.append(span)
        for source, safe in replaced:
            if span.stop != math.inf or ir.storage(source).hash() not in self._written:
                self._redirect(source, safe, span)

    def _is_covered(self, op_id: int) -> bool:
        return bool(self._covered) and self._covered[-1].start < op_id < self._covered[-1].stop

    def _resolved(self, given: Any) -> Any:
        if not isinstance(given, notes.Reference):
            return given
        op = self._by_id[given.op]
        return Operand(op.result(given.position) if given.is_result else op.operand_source(given.position), self.place)

    def _redirect(self, source: ir.Value, safe: ir.Value, span: notes.OpSpan) -> None:
        for op in source.all_used_ops():
            is_after = self._position <= self._positions.get(op.id(), -1) < self._ends[-1]
            if (
                is_after
                and ir.kernel(op) not in ("shadow_output", "fetch")
                and span.start < self._notes.id_of(op) < span.stop
            ):
                targets = ir.written_operands(op)
                for position, operand in enumerate(op.operands()):
                    if operand.source().is_same(source) and position not in targets:
                        operand.set_source(safe)

    def _check_op(self, op: ir.Op) -> None:
        name = ir.kernel(op).rstrip("_")
        if name.endswith("_grad") or self._has_ended:
            return self._protect_gradient(op, name)
        guard = bindings.BY_KERNEL.get(name) or _SLICES.get(name)
        if guard is None or self._is_covered(self._notes.id_of(op)):
            return None
        try:
            return self._check_slice(guard, op) if name in _SLICES else self._check_kernel(guard, op)
        except Exception as error:
            return self._say_unchecked(guard, error)

    def _check_kernel(self, guard: Guard, op: ir.Op) -> None:
        attributes = op.attrs()
        given = {name: self._argument(value) for name, value in zip(op.get_input_names(), op.operands_source())}
        given.update((name, attributes[name]) for name in op.get_attr_names())
        # A size that may be a tensor comes before the attributes here, so a binding may need to find it by its name.
        named = given if isinstance(guard.checks, Signature) else {}
        for source, safe in self._check(guard, tuple(given.values()), named, self._spans_of(op), op):
            _substitute(op, source, safe)

    def _spans_of(self, op: ir.Op) -> list[notes.OpSpan]:
        return self._notes.around(self._notes.id_of(op))

    def _argument(self, value: ir.Value) -> Any:
        if not value.initialized():
            return None
        if value.is_combine():
            return [Operand(each, self.place) for each in ir.unpacked(value)]
        return Operand(value, self.place)

    def _check_slice(self, guard: Guard, op: ir.Op) -> None:
        """In a saved program, this is all that is left of `x[i]` with a scalar `i`."""
        operands = dict(zip(op.get_input_names(), op.operands()))
        stacks = [operands[name].source().get_defining_op() for name in ("starts", "ends")]
        if any(ir.kernel(stack) != "stack" for stack in stacks):
            return
        attributes, x = op.attrs(), Operand(op.operand_source(0), self.place)
        dropped = attributes.get("decrease_axis") or attributes.get("decrease_axes") or ()
        starts, ends = (ir.members(stack.operand_source(0)) for stack in stacks)
        for axis, start, end in zip(attributes["axes"], starts, ends):
            if axis in dropped and ir.constant(start.source()) is None:
                key = (*[slice(None)] * axis, Operand(start.source(), self.place))
                with ir.before(start.owner()):
                    for _, safe in self._check(guard, (x, key), {}, self._spans_of(op), op):
                        start.set_source(safe)
                        end.set_source((safe + 1).astype(end.source().dtype))

    def _protect_gradient(self, op: ir.Op, name: str) -> None:
        """A program that has its backward pass already. The forward op has reported whatever is wrong."""
        if not f"{name}_".startswith(_KERNEL_PREFIXES):
            return
        given = [value for role, value in zip(op.get_input_names(), op.operands_source()) if role != "axis"]
        for index in [each for value in given if value.initialized() for each in ir.unpacked(value)]:
            if not index.is_dense_tensor_type() or index.dtype not in tensors.INDEX_TYPES:
                continue
            if len(self._ends) == 1:
                _substitute(op, index, self._latest(index).value)
            elif self.lowering.has_checks() and ir.constant(index) is None:  # that op's replacement is out of reach
                passed = paddle.logical_not(self.lowering.has_failed()).reshape([]).astype(index.dtype)
                _substitute(op, index, index * passed)

    # How one is checked.

    def _check(
        self, guard: Guard, args: tuple[Any, ...], kwargs: dict[str, Any], spans: list[notes.OpSpan], op: ir.Op | None
    ) -> list[tuple[ir.Value, ir.Value]]:
        """Add a call's checks. Returns each argument that must be replaced, with its replacement."""
        policy = _policy_under(spans)
        plan = policy and programs.plan(policy, BACKEND, guard, self._device)
        if not plan:
            return []
        if plan.remedy is not None and self._device != "cpu":
            text = f"safeops: {guard.op} stays on {self._device} in a static program, in spite of {plan.remedy.cause}."
            console.notice(("paddle", "remedy", guard.op), text)
        if guard.only_in_loss and not (self._variant.in_loss or any(span.in_loss for span in spans)):
            return []
        by_source: dict[int, list[Bound]] = {}
        for bound in (plan.guard if not plan.remedy else guard).bounds(TENSORS, args, kwargs):
            if 0 not in bound.source.value.shape:
                by_source.setdefault(id(bound.source), []).append(bound)
        point = self.point(guard.op, spans, op) if by_source else None
        replaced = {}
        for bounds in by_source.values():
            source = bounds[0].source.value
            replaced[source.hash()] = (source, self._checked(point, bounds, source))
        return [(source, safe) for source, safe in replaced.values() if not safe.is_same(source)]

    def _checked(self, point: Any, bounds: list[Bound], source: ir.Value) -> ir.Value:
        """An index that several ops share goes through each of their checks in turn, so that it suits them all."""
        is_index = source.dtype in tensors.INTEGERS
        is_fixed = ir.storage(source).hash() not in self._written
        latest = self._latest(source) if is_index and is_fixed else _Replacement(source, 0, frozenset())
        is_plain = all(isinstance(bound.values, Operand) and bound.values.value.is_same(source) for bound in bounds)
        ranges = {(rule.low, rule.high, rule.ignore, rule.column) for rule, *_ in bounds} if is_plain else set()
        if is_index and is_plain and (ranges <= latest.ranges or self._holds(bounds, latest.value)):
            return latest.value
        if point.op in _WRITES and self._written and not self.can_undo:
            bounds = rules.at_once(bounds)
        safe = self.lowering.check(point, bounds, latest.value)
        self.checks_writes |= point.op in _WRITES and not bounds[0].rule.at_once
        self.last_checked = self._position
        if is_index:
            kept = _Replacement(safe, self._ends[-1], latest.ranges | ranges)
            self._replacements.setdefault(source.hash(), []).append(kept)
        return safe

    def _latest(self, value: ir.Value) -> _Replacement:
        made = self._replacements.get(value.hash(), ())
        in_reach = (each for each in reversed(made) if self._position < each.until)
        return next(in_reach, _Replacement(value, 0, frozenset()))

    def _holds(self, bounds: list[Bound], value: ir.Value) -> bool:
        """Whether the value is in range by construction."""
        interval = self._intervals.of(value)
        is_known = not any(isinstance(end, VaryingSize) for rule, *_ in bounds for end in (rule.low, rule.high))
        return interval is not None and is_known and all(bound.rule.admits(*interval) for bound in bounds)

    def point(self, name: str, spans: list[notes.OpSpan], op: ir.Op | None) -> Point:
        """The rule is filled in later."""
        lines = [*(ir.lines(op) if op else ()), *(line for span in reversed(spans) for line in span.lines)]
        user, library = location.chosen(lines)
        options = _options(spans)
        text = None if options is None else json.dumps(options, default=sorted)
        return Point(name, None, options=text, user=user, library=library, layer=self._layer(spans, op))  # type: ignore[arg-type]

    def _layer(self, spans: list[notes.OpSpan], op: ir.Op | None) -> Layer | None:
        saved = ir.layer_type(op) if op and not self._notes.spans else None
        if saved:
            return Layer(None, saved)
        running = [(id(model), type(model).__name__) for model in self._models[:1]]
        known = [*(span.layer for span in reversed(spans) if span.layer), *running]
        return Layer(self._paths.get(known[0][0]) or None, known[0][1]) if known else None

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        """The outermost model that is running may hold the compiled one."""
        named = (pair for model in self._models for pair in BACKEND.named_layers(model) or ())
        return {**self._notes.paths, **{id(layer): path for path, layer in named}}

    def _say_unchecked(self, guard: Guard, error: Exception) -> None:
        programs.say_unchecked("paddle", f"{guard.op} in a static program", reason(error))


def _substitute(op: ir.Op, source: ir.Value, safe: ir.Value) -> None:
    """Only for this op. Others may share a list of tensors with it, so it gets a new one."""
    targets = ir.written_operands(op)
    for position, operand in enumerate(op.operands()):
        given = operand.source()
        if given.is_same(source) and position not in targets:
            operand.set_source(safe)
        elif given.initialized() and any(member.source().is_same(source) for member in ir.members(given)):
            members = [safe if each.is_same(source) else each for each in ir.unpacked(given)]
            operand.set_source(paddle._C_ops.builtin_combine(members))


def reason(error: Exception) -> str:
    if isinstance(error, NotImplementedError):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    said = next((line for line in reversed(lines) if re.match(r"\w+Error: ", line)), lines[0])  # after Paddle's stack
    return f"they failed with {type(error).__name__}: {said[:200].rstrip('.')}"
