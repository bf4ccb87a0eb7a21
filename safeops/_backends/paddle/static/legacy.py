"""The programs of Paddle 2, which are not rewritten.

An index or a label that goes straight from a program's input to its op is checked before the run, as in eager mode.
The log names the fragile ops that this leaves unchecked.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import paddle
import wrapt

from safeops._backends.paddle import bindings, tensors
from safeops._backends.paddle.adapter import BACKEND
from safeops._backends.paddle.static import calls, ir
from safeops._backends.paddle.static.operands import TENSORS, Operand, VaryingSize
from safeops._core import catalog, patching
from safeops._core.checks.guards import Guard
from safeops._core.checks.rules import Bound
from safeops._core.identity import ByIdentity
from safeops._core.policy.policy import Policy
from safeops._core.runtime import location, nesting, programs, screening, sync_points
from safeops._core.runtime.state import state

_RESHAPES = ("unsqueeze2", "squeeze2", "reshape2", "flatten_contiguous_range")
_ALIASES = {"lookup_table_v2": "embedding"}  # in a program its ids come first
_REASON = "in the programs of Paddle 2, safeops can check only the values that come straight from an input"


class _InputCheck(NamedTuple):
    op: str
    name: str  # of the input
    bound: Bound  # on an `Operand`
    lines: tuple[location.Line | None, location.Line | None]


_checks: ByIdentity[Any, dict[Any, list[_InputCheck]]] = ByIdentity()


def _bounds(guard: Guard, op: Any, place: Any) -> list[Bound]:
    proto = paddle.base.framework.OpProtoHolder.instance().get_op_proto(op.type)
    names: list[Any] = [op.input(role.name) if role.name in op.input_names else [] for role in proto.inputs]
    args = [Operand(op.block._var_recursive(each[0]), place) if len(each) == 1 else None for each in names]
    while args and args[-1] is None:
        args.pop()
    return list(guard.bounds(TENSORS, tuple(args), {name.lower(): value for name, value in op.all_attrs().items()}))


def _input_behind(name: str, makers: dict[str, Any], inputs: Iterable[str]) -> str | None:
    while name in makers and makers[name] is not None and makers[name].type in _RESHAPES:
        name = makers[name].input("X")[0]
    return name if name in inputs and name not in makers else None


def _find(program: Any, inputs: list[str], policy: Policy, place: Any) -> list[_InputCheck]:
    ops = [op for block in program.blocks for op in block.ops if op.type not in ("feed", "data")]
    makers: dict[str, Any] = {}
    for op in ops:  # None for a variable that is written more than once
        makers.update((name, None if name in makers else op) for name in op.output_arg_names)
    found, unchecked, device = [], set(), catalog.device_type(tensors.place_name(place))
    for op in ops:
        guard = bindings.BY_KERNEL.get(_ALIASES.get(op.type, op.type))
        plan = guard and guard.checks and not guard.only_in_loss and programs.plan(policy, BACKEND, guard, device)
        if not plan:
            continue
        try:
            bounds = _bounds(plan.guard, op, place) if op.block.idx == 0 and op.type != "index_put" else None
        except Exception:  # its rule derives values, which takes ops that we do not add here
            bounds = None
        for bound in bounds or ():
            source, rule = bound.source.value, bound.rule
            name = _input_behind(source.name, makers, inputs)
            is_known = source.shape.count(-1) < 2 and not any(
                isinstance(end, VaryingSize) for end in (rule.low, rule.high)
            )
            if name and is_known:
                found.append(_InputCheck(plan.guard.op, name, bound, location.chosen(_lines(op))))
            else:
                unchecked.add(plan.guard.op)
        unchecked.update([plan.guard.op] if bounds is None else [])
    if unchecked:
        programs.say_unchecked("paddle", f"{', '.join(sorted(unchecked))} in a static program", _REASON)
    return found


def _lines(op: Any) -> list[location.Line]:
    return ir.parsed_lines(op.attr("op_callstack") if op.has_attr("op_callstack") else [])


def _screened(program: Any, given: dict[str, Any], place: Any) -> dict[str, Any]:
    """The inputs to run with. In a mode that waits, the bad values in them are replaced."""
    policy, scope = programs.policy_in_force(), state.current()
    if policy is None or scope is None:
        return given
    known = _checks.setdefault(program, {})
    key = (programs.cache_key(policy), str(place), len(program.global_block().ops), *given)
    if key not in known:
        known[key] = _find(program, list(given), policy, tensors.general_place(place))
    given = dict(given)
    with nesting.at_level(nesting.CHECKED), tensors.eagerly():
        for op, name, bound, (user, library) in known[key]:
            value, view = given[name], bound.values.view
            if not isinstance(value, (np.ndarray, paddle.Tensor)) or not _fits(value, bound.source.value.shape):
                continue
            source = value.reshape(bound.source.value.shape)
            where = location.Location(user or location.locate().user, library)
            own = bound._replace(values=view(source) if view else source, source=source)
            replaced = screening.apply(screening.Call(BACKEND, scope, op, None, place=where), [own])
            given[name] = replaced[id(source)].reshape(value.shape) if replaced else value
    return given


def _fits(value: Any, shape: tuple[int, ...]) -> bool:
    """Paddle has its own error for an input of the wrong size."""
    count, known = int(np.prod(value.shape)), abs(int(np.prod(shape)))
    return bool(count and known and (count % known == 0 if -1 in shape else count == known))


_changed: ByIdentity[Any, list[Any]] = ByIdentity()


def _changed_by(layer: Any) -> list[Any]:
    if layer not in _changed:
        ops = [op for block in layer._origin_main_program.blocks for op in block.ops]
        changing = (op for op in ops if not (op.has_attr("is_test") and op.attr("is_test")))
        written = {name for op in changing for name in op.output_arg_names}
        _changed[layer] = [tensor for tensor in layer._params if tensor.name in written]
    return _changed[layer]


def _call(original: Callable[..., Any], layer: Any, inputs: Any) -> Any:
    if programs.policy_in_force() is None and state.skip_policy() is None:
        return original(layer, inputs)
    flat = paddle.utils.flatten(inputs)
    names = [getattr(layer._inputs[at], "name", None) if _is_data(each) else None for at, each in enumerate(flat)]
    named = {name: value for name, value in zip(names, flat) if name}
    screened = _screened(layer._origin_main_program, named, tensors.current_place())
    if any(screened[name] is not value for name, value in named.items()):
        inputs = [screened[name] if name else value for name, value in zip(names, flat)]
    with calls.undone_if_bad():
        if _changed_by(layer):
            calls.save(_changed_by(layer))
        return original(layer, inputs)


def _is_data(value: Any) -> bool:
    return isinstance(value, (np.ndarray, paddle.Tensor))


def _execute(original: Callable[..., Any], executor: Any, /, **given: Any) -> Any:
    program = paddle.static.default_main_program() if given["program"] is None else given["program"]
    program = getattr(program, "_program", None) or program  # a CompiledProgram's
    if hasattr(program, "desc") and isinstance(given["feed"] or {}, dict):
        _screened(program, given["feed"] or {}, executor.place)
        for votes in (False, True):  # the optimizer is in the program, so no fault can wait
            sync_points.refuse(sync_points.first_fault(sync_points.pending(votes=votes)))
    return original(executor, **given)


def _run_loaded(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if programs.policy_in_force() is not None:
        programs.say_unchecked("paddle", "a model from jit.load", "it is not in the .json format of Paddle 3")
    return original(*args, **kwargs)


def _watch_layers(module: Any) -> None:
    for name in ("__call__", "sot_call"):
        if hasattr(module.PartialProgramLayer, name):
            patching.wrap(module.PartialProgramLayer, name, _call)


def install() -> None:
    """Private, since 2.5. Paddle 3 still runs such programs if `FLAGS_enable_pir_api` is off."""
    if "paddle.jit.translated_layer" in sys.modules and hasattr(paddle, "base"):
        wrapt.register_post_import_hook(_watch_layers, "paddle.jit.dy2static.partial_program")
        patching.wrap(sys.modules["paddle.jit.translated_layer"], "_run_dygraph", _run_loaded)
        patching.wrap(paddle.static.Executor, "_run_impl", _execute)
