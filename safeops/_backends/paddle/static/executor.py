"""`Executor.run` runs a guarded copy of its program.

A training program holds its backward pass and its optimizer too. So its updates move into a branch that is taken only
if no check has failed, and whatever else it changes is saved before each run.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import paddle

from safeops._backends.paddle import tensors
from safeops._backends.paddle.static import calls, ir, lowering, records, rewriting
from safeops._backends.paddle.static.operands import Operand
from safeops._backends.paddle.static.rewriting import ProgramVariant, Rewriter
from safeops._backends.paddle.training.steps import STEPS
from safeops._core import patching
from safeops._core.checks import rules
from safeops._core.identity import ByIdentity
from safeops._core.runtime import programs
from safeops._core.runtime.state import state
from safeops._training import gradients

_WHAT = "a static program"
_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "c_allreduce", "c_concat", "mp_allreduce", "reduce_scatter")
_numbers = itertools.count()


class _TrainingRewriter(Rewriter):
    def __init__(self, step: _Step, fetched: Container[int], *args: Any) -> None:
        super().__init__(*args)
        self.step, self.fetched = step, fetched
        self.has_stopped_for = self.last_checked
        self.gated: set[int] = set()  # the ids of the updates

    def before_op(self, op: ir.Op) -> None:
        """Unless they vote, a rank with a fault ends its run here, or the others would apply its made-up gradients."""
        if not self.step.votes and ir.kernel(op).startswith(_COLLECTIVES) and self.last_checked != self.has_stopped_for:
            self.has_stopped_for, sent = self.last_checked, op.operand_source(0)
            if ir.written_operands(op):
                ir.store(self.lowering.stopped(sent), sent)
            else:
                op.operand(0).set_source(self.lowering.stopped(sent))

    def after_checks(self) -> None:
        """Move the updates as late as they can go, so that few branches hold them all."""
        block, late = self.program.global_block(), self.ops_after_checks()
        waiting: list[ir.Op] = []
        read, written = set[int](), set[int]()
        # A loss scaler deals with gradients that are not finite.
        checks_gradients = self.step.checks_gradients and not any(
            ir.kernel(op).startswith("check_finite_and_unscale") for op in late
        )
        for op in late:
            reads = {ir.storage(value).hash() for value in _used_by(op)}
            writes = {value.hash() for inner in _within(op) for value in ir.writes(inner)}
            if _is_update(op, self.fetched):
                waiting.append(op)
                read |= reads
                written |= writes
            elif waiting and (reads & written or writes & read):
                ir.native.set_insertion_point(op)
                self._gate(waiting, checks_gradients)
                waiting, read, written = [], set(), set()
        ir.native.set_insertion_point_to_block_end(block)
        self._gate(waiting, checks_gradients)

    def _gate(self, updates: list[ir.Op], checks_gradients: bool) -> None:
        for op in updates if checks_gradients else ():
            given = dict(zip(op.get_input_names(), op.operands_source()))
            for weight, gradient in zip(*(ir.unpacked(given[role]) for role in ("param", "grad") if "grad" in given)):
                if gradient.is_dense_tensor_type():
                    self._check_gradient(ir.storage(weight).name, gradient, op)
        if updates and self.lowering.has_checks():
            failures = self.lowering.has_failed().astype("int32")
            if self.step.votes:
                failures = paddle._C_ops.all_reduce(failures, 0, int(paddle.distributed.ReduceOp.SUM))
            ir.only_if(
                paddle.logical_not(failures.astype("bool")),
                lambda branch: list(map(branch.move_op_to_block_end, updates)),
            )
            self.gated.update(op.id() for op in updates)

    def _check_gradient(self, name: str, gradient: ir.Value, op: ir.Op) -> None:
        """By its mean, which is small, and overflows far less readily than a sum."""
        wide = gradient.astype("float32") if gradient.dtype in tensors.HALVES else gradient
        mean = Operand(paddle._C_ops.mean(wide, [], False), self.place)
        bound = rules.gradient(mean, f"{name}.grad.mean()")
        self.lowering.check(self.point(gradients.OP, [], op), [bound], mean.value)


def _within(op: ir.Op) -> list[ir.Op]:
    return [op, *(inner for block in (op.blocks() if op.num_regions() else ()) for inner in ir.walk(block))]


def _used_by(op: ir.Op) -> list[ir.Value]:
    given = (value for inner in _within(op) for value in inner.operands_source() if value.initialized())
    return [each for value in given for each in ir.unpacked(value)]


def _is_update(op: ir.Op, fetched: Container[int]) -> bool:
    """It changes something that outlasts the run, and nothing in the run uses its results."""
    if op.num_regions() or ir.kernel(op).startswith(_COLLECTIVES) or not any(map(_is_lasting, ir.writes(op))):
        return False
    return all(result.use_empty() and result.hash() not in fetched for result in op.results())


def _is_optimizers(op: ir.Op) -> bool:
    return "param" in op.get_input_names()


def _is_lasting(value: ir.Value) -> bool:
    return ir.kernel(value.get_defining_op()) in ("parameter", "data") and bool(value.persistable)


class _Step(NamedTuple):
    """What the policy asks of a program's optimizer."""

    checks_gradients: bool
    votes: bool


class _Copy:
    """In `skip` it also stands for the program's optimizer."""

    def __init__(self, program: Any, variant: ProgramVariant, place: Any, fetched: list[Any], step: _Step) -> None:
        self.mapping, self.has_run = paddle.pir.IrMapping(), False
        self.program = program.clone(self.mapping)
        results = {self.mapping.look_up(value).hash() for value in fetched}
        rewriter = _TrainingRewriter(step, results, self.program, variant, place)
        number, checks = next(_numbers), rewriter.lowering
        rewriter.run()
        with ir.editing(self.program):
            # They stay in the scope, since a fetch would copy them all to the host and change the user's results.
            self.names = [f"safeops_{number}_{position}" for position in range(len(checks.outputs))]
            for name, value in zip(self.names, checks.outputs):
                own = paddle.concat([value]) if ir.written_operands(value.get_defining_op()) else value
                own.persistable = True
                paddle._pir_ops.set_persistable_value(own, name)
        ops = list(ir.walk(self.program.global_block()))
        self.groups, self.trains = checks.groups, any(ir.written_operands(op) and _is_optimizers(op) for op in ops)
        # Outside training, what a program writes is most likely a cache, which is too large to copy at each run.
        saves_all = self.trains or variant.has_gradient or rewriter.checks_writes
        ops = [op for op in ops if op.id() not in rewriter.gated and (saves_all or ir.is_norm(op))]
        self.changed = sorted({value.name for op in ops for value in ir.writes(op) if _is_lasting(value)})
        _keys[self.program] = f"safeops {number} "

    def clear_grad(self) -> None:
        """A program keeps no gradients from one run to the next."""


_copies: ByIdentity[Any, tuple[str, dict[Any, _Copy | None]]] = ByIdentity()
_keys: ByIdentity[Any, str] = ByIdentity()
"""What stands for a program in the key of Paddle's cache."""


def _copy_for(executor: Any, program: Any, fetched: list[Any]) -> tuple[Any, _Copy | None, str]:
    """The key of the guarded copy, that copy if there is one, and the device."""
    if ProgramVariant.now(program, executor.place, False) is None:
        return None, None, ""
    if executor.plan is not None:
        programs.say_unchecked("paddle", _WHAT, "it runs as a plan of several jobs")
        return None, None, ""
    text = str(program)  # Paddle tells by this whether a program has been edited
    if _copies.get(program, ("",))[0] != text:
        _copies[program] = (text, {})
    variant, policy = ProgramVariant.now(program, executor.place, '_grad"' in text), programs.policy_in_force()
    assert variant is not None
    skips = policy is not None and policy.mode.votes
    is_strict = policy is not None and policy.settings.gradients == "finite"
    step = _Step(skips or is_strict, skips and STEPS.ranks_vote())
    key, copies = (variant, step, *(value.hash() for value in fetched)), _copies[program][1]
    if key not in copies:
        copies[key] = None
        try:
            made = _Copy(program, variant, executor.place, fetched, step) if _may_need(text) else None
            copies[key] = made if made and made.groups else None
        except Exception as error:
            programs.say_unchecked("paddle", _WHAT, rewriting.reason(error))
    return key, copies[key], variant.device


def _may_need(text: str) -> bool:
    return '"builtin.set_parameter"' not in text  # which marks a startup program


def _run(original: Callable[..., Any], executor: Any, /, **given: Any) -> Any:
    program = paddle.static.default_main_program() if given["program"] is None else given["program"]
    if not isinstance(program, ir.native.Program) or executor._closed:
        return original(executor, **given)
    wanted = executor._check_fetch_list(given["fetch_list"])
    key, copy, device = _copy_for(executor, program, list(filter(ir.is_value, wanted)))
    if copy is None:
        if key is not None:
            _keys[program] = _copies[program][0]
        try:
            return original(executor, **given)
        finally:
            _keys.pop(program, None)
    vars(copy.program).update(vars(program))  # such as the learning rate's schedule
    scope = paddle.static.global_scope() if given["scope"] is None else given["scope"]
    wanted = [copy.mapping.look_up(each) if ir.is_value(each) else each for each in wanted]
    snapshot = _saved(scope, copy.changed)

    def fetch(position: int) -> Any:
        return records.in_scope(scope, copy.names[position])

    try:
        results = original(executor, **{**given, "program": copy.program, "fetch_list": wanted})
    except Exception as error:
        is_ours = not copy.has_run and lowering.is_to_blame(error)
        if is_ours or records.has_stopped(error):
            snapshot.restore()
        if records.has_stopped(error):
            records.raise_after_stop(copy.groups, fetch, device)
        if not is_ours:
            raise
        results = original(executor, **given)
        _copies[program][1][key] = None
        programs.say_unchecked("paddle", _WHAT, rewriting.reason(error))
        return results
    copy.has_run = True
    record = fetch(-1)
    if records.has_fault(copy.groups, record):
        snapshot.restore()
    _conclude(copy, snapshot, record, fetch, device)
    return results


def _saved(scope: Any, names: list[str]) -> calls.SavedTensors:
    held = (variable.get_tensor() for variable in map(scope.find_var, names) if variable is not None)
    with tensors.eagerly():
        return calls.SavedTensors([tensors.sharing(each) for each in held if each._is_initialized()])


def _conclude(copy: _Copy, snapshot: calls.SavedTensors, record: Any, fetch: records.Fetch, device: str) -> None:
    """The results are on the host by now, so a fault waits for nothing but `skip`'s verdict on this very step."""
    policy, reason = state.skip_policy(), ""
    if policy is not None and not copy.trains:
        reason = "this program has no optimizer, so there is no step to drop"
    elif policy is not None:
        STEPS.undos[id(copy)] = snapshot.restore  # the fault may be another rank's
        with paddle.enable_grad():
            records.hand_over(copy.groups, record, fetch, device)
        try:
            STEPS.admit(copy, judge=False)
        finally:
            state.step += 1
        return
    records.hand_over(copy.groups, record, fetch, device, reason)
    state.step += copy.trains


def _cache_key(original: Callable[..., str], program: Any, scope: Any, feed: Any, fetch_list: Any) -> str:
    """Paddle prints the whole program at each run. We have just done that, and our copy never changes."""
    text = _keys.get(program)
    if text is None:
        return original(program, scope, feed, fetch_list)
    return f"{text}{scope.raw_address()}{paddle.base.executor._get_program_cache_key(feed, fetch_list)}"


def install() -> None:
    patching.wrap(paddle.static.Executor, "_run_pir_impl", _run)
    patching.wrap(paddle.base.executor, "_get_strong_program_cache_key_for_new_exe", _cache_key)
