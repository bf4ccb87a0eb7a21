"""`to_static`, in both its modes, and `jit.load` all run a `PartialProgramLayer`. We run a guarded twin of it.

The twin has a program, caches and scopes of its own. Paddle compiles a layer only when it runs, so nothing is compiled
twice, and the original is what `jit.save` and a call with safeops off both get.
"""

from __future__ import annotations

import copy
import functools
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import paddle
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer, RunnableProgram
from paddle.jit.dy2static.utils import backend_guard

from safeops._backends.paddle import tensors
from safeops._backends.paddle.adapter import BACKEND
from safeops._backends.paddle.static import calls, ir, lowering, notes, records, rewriting
from safeops._backends.paddle.static.rewriting import ProgramVariant, Rewriter
from safeops._core import patching
from safeops._core.identity import ByIdentity
from safeops._core.runtime import nesting, programs
from safeops._core.runtime.state import state

_WHAT = "a static program"


class _Changes:
    """Which of a layer's tensors its program changes in place."""

    def __init__(self, layer: Any) -> None:
        ops = list(ir.walk(layer._origin_main_program.global_block()))
        written = {value.hash() for op in ops for value in ir.writes(op)}
        statistics = {value.hash() for op in ops if ir.is_norm(op) for value in ir.writes(op)}
        held = [(tensor, value.hash()) for tensor, value in zip(layer._params, layer._param_values)]
        self.parameters = [tensor for tensor, key in held if key in written]
        self.statistics = [tensor for tensor, key in held if key in statistics]
        self.inputs = [position for position, value in enumerate(layer._inputs.var_list) if value.hash() in written]
        self.given_statistics = [at for at, value in enumerate(layer._inputs.var_list) if value.hash() in statistics]
        given = (*layer._param_values, *layer._inputs.var_list)
        self.has_others = any(value.hash() in written and value.hash() not in statistics for value in given)


class _Twin:
    def __init__(self, layer: Any, variant: ProgramVariant) -> None:
        self.groups: list[records.Group] = []
        self.checks_writes = self.has_run = False
        self._place = tensors.current_place()
        self._home = BACKEND.current_layer()
        self._renamed: ByIdentity[Any, list[records.Group]] = ByIdentity()
        self.count = len(layer._outputs.var_list)
        self._variant, self._original = variant, layer.origin_runnable_program
        self.layer = copy.copy(layer)
        for name in ("train_program", "infer_program", "_train_program_id", "_infer_program_id"):
            vars(self.layer).pop(name, None)
        self.layer._scope_cache, self.layer._prog_attrs_map_cache = {}, {}
        self._latest, self.layer._create_scope_vec = threading.local(), self._noting_scope
        # Any op of ours can change the order in which Paddle adds gradients up, so the checks go in after that is
        # settled. But a compiler such as CINN first breaks the ops down, and then the fragile ones cannot be told.
        with backend_guard(layer._backend):
            is_broken_down = layer._hookers or tensors.core._is_bwd_prim_enabled()
        if layer.training and not is_broken_down:
            self.layer._append_backward = self._with_backward
        else:
            forward = self._original.clone()
            notes.pass_on(self._original.program, forward.program)
            self.layer.origin_runnable_program = self._guarded(forward)

    def _with_backward(self, forward: Any) -> Any:
        notes.pass_on(self._original.program, forward.program)
        return self._guarded(PartialProgramLayer._append_backward(self.layer, forward))

    def _guarded(self, stock: Any) -> Any:
        """Both are `RunnableProgram`s: a program, the names of its inputs and outputs, and where its two passes lie."""
        program, block = stock.program, stock.program.global_block()
        before, (_, end), (start, stop) = block.ops, stock.forward_range, stock.backward_range
        rewriter = Rewriter(program, self._variant, self._place)
        rewriter.run(before[end] if end < len(before) else None)
        extras = rewriter.lowering.outputs
        self.groups, self.checks_writes = rewriter.lowering.groups, rewriter.checks_writes
        own_end = block.ops.index(before[end]) if end < len(before) else len(block.ops)
        ir.native.append_shadow_outputs(program, extras, own_end, "safeops_")
        own_end += len(extras)
        unused = [ir.native.get_fake_value_name()] * len(extras) if stock.o_grad_names else []
        return RunnableProgram(
            program,
            (stock.x_names, stock.param_names, [*stock.out_names, *stock.convert_name(extras)]),
            [*stock.out_stop_gradients, *[True] * len(extras)],
            (stock.x_grad_names, stock.p_grad_names, [*stock.o_grad_names, *unused]),
            (0, own_end),
            (start + own_end - end, stop + len(block.ops) - len(before)),
        )

    def groups_of_running_layer(self) -> list[records.Group]:
        """The bytecode compiler shares a program among the layers of one class, and each must be named as itself."""
        running = _running_layer()
        if running is None or self._home is None:
            return self.groups
        if running not in self._renamed:
            own = BACKEND.current_layer()
            self._renamed[running] = [group.moved(self._home.path, own and own.path) for group in self.groups]
        return self._renamed[running]

    def _noting_scope(self, **options: Any) -> Any:
        """A run that stops leaves nothing but its scope."""
        self._latest.scopes = PartialProgramLayer._create_scope_vec(self.layer, **options)
        return self._latest.scopes

    def run(self, inputs: Any, parameters: Any, attributes: Any, groups: list[records.Group]) -> Any:
        try:
            return self.layer.call_run_impl_with_hook(inputs, parameters, attributes)
        except Exception as error:
            if records.has_stopped(error):
                names, (scope,) = self.layer.program.program_attr["fo_names"][self.count :], self._latest.scopes
                device = self._variant.device
                records.raise_after_stop(groups, lambda at: records.in_scope(scope, names[at]), device)
            raise


def _running_layer() -> Any:
    """Unlike `location.selves`, this stops at the first, which is a few frames up."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), paddle.nn.Layer):
            return frame.f_locals["self"]
    return None


_changes: ByIdentity[Any, _Changes] = ByIdentity()
_twins: ByIdentity[Any, dict[tuple[ProgramVariant, bool], _Twin | None]] = ByIdentity()


def _compiled(layer: Any, variant: ProgramVariant, in_sot_mode: bool) -> tuple[_Twin | None, Any]:
    """The twin and the attributes to run it with, or no twin if the original is to run."""
    twins, key = _twins.setdefault(layer, {}), (variant, layer.training)
    try:
        if key not in twins:
            twins[key] = _Twin(layer, variant) if rewriting.may_need_checks(layer._origin_main_program) else None
        twin = twins[key]
        return twin, twin and twin.layer._prepare_attributes(in_sot_mode=in_sot_mode)
    except Exception as error:
        layer._prepare_attributes(in_sot_mode=in_sot_mode)  # if this fails too, the fault is not ours
        twins[key] = None
        programs.say_unchecked("paddle", _WHAT, rewriting.reason(error))
        return None, None


def _run(in_sot_mode: bool, original: Callable[..., Any], layer: Any, given: Any) -> Any:
    has_gradient = layer.training and paddle.is_grad_enabled()
    variant = ProgramVariant.now(layer._origin_main_program, tensors.current_place(), has_gradient)
    if (variant is None and state.skip_policy() is None) or nesting.thread.level == nesting.UNGUARDED:
        return original(layer, given)
    changes = _changes.get(layer) or _changes.setdefault(layer, _Changes(layer))
    twin, attributes = _compiled(layer, variant, in_sot_mode) if variant else (None, None)
    may_misfire = twin is not None and twin.checks_writes and changes.has_others
    # Outside training, what a program writes is most likely a cache, which is too large to copy at each run.
    at_risk = changes.parameters if has_gradient or may_misfire else changes.statistics
    if in_sot_mode:  # that compiler may pass a layer's statistics as inputs
        at_risk = [*at_risk, *(given[position] for position in changes.given_statistics)]
    with calls.undone_if_bad():
        saved = [calls.save(at_risk)] if at_risk else []
        if twin is None or variant is None:
            return original(layer, given)
        inputs = given if in_sot_mode else layer._prepare_inputs(given)
        groups = twin.groups_of_running_layer() if in_sot_mode else twin.groups
        if may_misfire:
            saved.append(calls.SavedTensors([inputs[position] for position in changes.inputs]))
        try:
            outputs = twin.run(inputs, layer._params, attributes, groups)
        except Exception as error:
            is_ours = not twin.has_run and lowering.is_to_blame(error)
            for snapshot in saved if is_ours or may_misfire else ():
                snapshot.restore()
            if not is_ours:
                raise
            result = original(layer, given)
            _twins[layer][variant, layer.training] = None
            programs.say_unchecked("paddle", _WHAT, rewriting.reason(error))
            return result
        twin.has_run = True
        outputs, extras = outputs[: twin.count], outputs[twin.count :]
        if extras:
            _hand_over(groups, extras, variant.device, saved if may_misfire else [])
    if in_sot_mode:
        return layer._outputs.quick_restore(outputs)
    return layer._remove_no_value(layer._restore_out(outputs))


def _hand_over(groups: list[records.Group], extras: list[Any], device: str, saved: list[calls.SavedTensors]) -> None:
    """A write that went astray is taken back before anything can read it, so that takes a wait in every mode."""
    record = extras[-1]
    if saved:
        with nesting.unguarded():
            record = tensors.to_numpy(record)
        for snapshot in saved if records.has_fault(groups, record) else ():
            snapshot.restore()
    kept = sum(extras[group.values].shape[0] for group in groups)
    records.hand_over(groups, record, lambda position: tensors.to_numpy(extras[position]), device, kept=kept)


def install() -> None:
    patching.wrap(PartialProgramLayer, "__call__", functools.partial(_run, False))
    patching.wrap(PartialProgramLayer, "sot_call", functools.partial(_run, True))
