"""`to_static`, in both its modes, and `jit.load` all run a `PartialProgramLayer`. We run a guarded twin of it.

The twin has a program, caches and scopes of its own. Paddle compiles a layer only when it runs, so nothing is compiled
twice, and the original is what `jit.save` and a call with safeops off both get.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer

from safeops._backends.paddle import tensors
from safeops._backends.paddle.static import calls, ir, lowering, records, rewriting
from safeops._backends.paddle.static.rewriting import Circumstances, Rewriter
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
        self.parameters = [tensor for tensor, each in zip(layer._params, layer._param_values) if each.hash() in written]
        self.inputs = [position for position, value in enumerate(layer._inputs.var_list) if value.hash() in written]
        given = (*layer._param_values, *layer._inputs.var_list)
        self.are_statistics = all(value.hash() in statistics for value in given if value.hash() in written)


class _Twin:
    def __init__(self, layer: Any, circumstances: Circumstances) -> None:
        rewriter = Rewriter(layer._origin_main_program, circumstances, tensors.current_place())
        with ir.editing(rewriter.program):
            rewriter.run()
            rewriter.lowering.finish()
        self.groups, self.checks_writes = rewriter.lowering.groups, rewriter.checks_writes
        self.stops, self.count = rewriter.lowering.stops, len(layer._outputs.var_list)
        self.has_run = False
        if not self.groups:
            return
        inputs, outputs, parameters = (
            [rewriter.mapping.look_up(value) for value in values]
            for values in (layer._inputs.var_list, layer._outputs.var_list, layer._param_values)
        )
        self.layer = PartialProgramLayer(
            rewriter.program,
            inputs,
            [*outputs, *rewriter.lowering.outputs],
            (list(layer._params), parameters),
            constraints=layer._constraints,
            build_strategy=layer._build_strategy,
            backend=layer._backend,
        )
        self.layer._hookers = layer._hookers

    def run(self, inputs: Any, parameters: Any, attributes: Any, device: str) -> Any:
        layer, scopes = self.layer, []
        if self.stops:  # note which scope it runs in, since that is all that will be left of it
            make = functools.partial(PartialProgramLayer._create_scope_vec, layer)
            layer._create_scope_vec = lambda **options: scopes.extend(make(**options)) or scopes
        try:
            return layer.call_run_impl_with_hook(inputs, parameters, attributes)
        except Exception as error:
            if self.stops and records.has_stopped(error):
                names = layer.program.program_attr["fo_names"][self.count :]
                records.raise_after_stop(self.groups, lambda at: records.in_scope(scopes[0], names[at]), device)
            raise


_changes: ByIdentity[Any, _Changes] = ByIdentity()
_twins: ByIdentity[Any, dict[Circumstances, _Twin | None]] = ByIdentity()


def _compiled(layer: Any, circumstances: Circumstances, in_sot_mode: bool) -> tuple[_Twin, Any] | None:
    """The twin and the attributes to run it with, or None if the original is to run."""
    twins = _twins.setdefault(layer, {})
    try:
        if circumstances not in twins:
            made = _Twin(layer, circumstances)
            twins[circumstances] = made if made.groups else None
        twin = twins[circumstances]
        if twin is None:
            return None
        twin.layer.training = layer.training
        return twin, twin.layer._prepare_attributes(in_sot_mode=in_sot_mode)
    except Exception as error:
        layer._prepare_attributes(in_sot_mode=in_sot_mode)  # if this fails too, the fault is not ours
        twins[circumstances] = None
        programs.say_unchecked("paddle", _WHAT, rewriting.reason(error))
        return None


def _run(in_sot_mode: bool, original: Callable[..., Any], layer: Any, given: Any) -> Any:
    has_gradient = layer.training and paddle.is_grad_enabled()
    circumstances = Circumstances.now(layer._origin_main_program, tensors.current_place(), has_gradient)
    if (circumstances is None and state.skip_policy() is None) or nesting.thread.level == nesting.UNGUARDED:
        return original(layer, given)
    changes = _changes.get(layer) or _changes.setdefault(layer, _Changes(layer))
    compiled = circumstances and _compiled(layer, circumstances, in_sot_mode)
    with calls.undone_if_bad():
        saved = [calls.save(layer, changes.parameters)] if changes.parameters else []
        if not compiled:
            return original(layer, given)
        assert circumstances is not None
        twin, attributes = compiled
        inputs = given if in_sot_mode else layer._prepare_inputs(given)
        may_misfire = twin.checks_writes and not changes.are_statistics
        if may_misfire and changes.inputs:
            saved.append(calls.Snapshot([inputs[position] for position in changes.inputs]))
        try:
            outputs = twin.run(inputs, layer._params, attributes, circumstances.device)
        except Exception as error:
            is_ours = not twin.has_run and lowering.is_to_blame(error)
            for snapshot in saved if is_ours or may_misfire else ():
                snapshot.restore()
            if not is_ours:
                raise
            result = original(layer, given)
            _twins[layer][circumstances] = None
            programs.say_unchecked("paddle", _WHAT, rewriting.reason(error))
            return result
        twin.has_run = True
        outputs, extras = outputs[: twin.count], outputs[twin.count :]
        record = extras[-1]
        if may_misfire:  # a write that went astray is taken back before anything can read it
            with nesting.unguarded():
                record = tensors.copy(record, tensors.CPU, blocking=True)
            for snapshot in saved if records.has_fault(twin.groups, record.numpy()) else ():
                snapshot.restore()
        records.hand_over(twin.groups, record, lambda at: tensors.to_numpy(extras[at]), circumstances.device)
    if in_sot_mode:
        return layer._outputs.quick_restore(outputs)
    return layer._remove_no_value(layer._restore_out(outputs))


def install() -> None:
    patching.wrap(PartialProgramLayer, "__call__", functools.partial(_run, False))
    patching.wrap(PartialProgramLayer, "sot_call", functools.partial(_run, True))
