"""What is compiled in place of a call that may be fragile. Each kind of call here is an `asking.Answer`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable

from mindspore import ops

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.adapter import BACKEND, GraphTraits, device_types, in_graph
from safeops._backends.mindspore.bindings import indexing, subscripts
from safeops._backends.mindspore.graphs import building, holding
from safeops._backends.mindspore.graphs.asking import GraphArguments
from safeops._backends.mindspore.graphs.building import Caller
from safeops._backends.mindspore.graphs.kernels import Code
from safeops._backends.mindspore.graphs.lowering import Lowering
from safeops._backends.mindspore.intercept import eager
from safeops._backends.mindspore.remedies import host
from safeops._backends.mindspore.symbols import Symbol
from safeops._core.checks.guards import Guard
from safeops._core.checks.rules import Bound
from safeops._core.evidence import events
from safeops._core.runtime import location, programs
from safeops._core.runtime.pipeline import Plan

_DEEPEST_CALL = 20
_Call = tuple[tuple[Any, ...], dict[str, Any]]


def lower(code: Code, op: str, caller: Caller, arguments: GraphArguments, bounds: Sequence[Bound]) -> list[str]:
    """Add the checks to `code`, and return the expressions for the arguments to go on with."""
    build = building.active()
    lowering = Lowering(code, build.record, build.place(op, caller), has_int64=device_types() != ("npu",))
    lowering.add(bounds, arguments.paths)
    return arguments.spelled(lowering.replaced)


def plan_of(guard: Guard, caller: Caller) -> Plan | None:
    policy = caller.context.policy
    return None if policy is None else programs.plan(policy, BACKEND, guard, *device_types())


def is_remedied(guard: Guard, caller: Caller) -> bool:
    """Whether the op is to run on the host. If so, that is an event, once for each compilation."""
    plan = plan_of(guard, caller)
    if plan is None or plan.remedy is None:
        return False
    op, line, cause = guard.op, _line(caller), plan.remedy.cause
    if guard in subscripts.IN_GRAPHS.values():
        what = f"{op}: the cpu remedy does not reach a subscript in compiled code (at {line})"
        advice = "Write it with ops.gather, ops.gather_nd or ops.tensor_scatter_elements."
    elif guard.host is not None and not _compiles(guard.host):
        what, advice = f"{op}: this call has no form that a graph can run on the host (at {line})", "Use `ops`."
    else:
        text = f"{op}: runs on the host, because of {cause} (at {line})"
        events.record("fallback", op, line, lambda: text, setting=plan.remedy.undo, asked=True)
        return True
    events.record("suspect", op, line, lambda: f"{what}. {advice}", setting=plan.remedy.undo)
    return False


def _compiles(function: Any) -> bool:
    return inspect.isfunction(function) and function.__name__ != "<lambda>"


def _line(caller: Caller) -> location.Line:
    """For a notice, which cannot wait until the whole graph has been read."""
    lines: list[location.Line | None] = []
    while caller.context.callers and len(lines) < _DEEPEST_CALL:
        lines.append(caller.line)
        caller = caller.context.callers[0]
    return location.joined(*location.chosen(filter(None, [*lines, caller.line]))).user


def _checked(code: Code, guard: Guard, caller: Caller, arguments: GraphArguments, call: _Call) -> list[str]:
    build, context, plan, bounds = building.active(), caller.context, plan_of(guard, caller), []
    if plan is not None and not context.is_checked and (context.in_loss or not guard.only_in_loss):
        try:
            if arguments.has_unknown_rank and guard.checks is not None:
                raise TypeError("the number of dimensions varies")
            with in_graph(GraphTraits(build.differentiates)):
                bounds = list(plan.guard.bounds(BACKEND, *call))
        except Exception as error:
            build.doubts.append((f"{guard.op} at {_line(caller)}", f"its rule cannot be compiled ({error})"))
    return lower(code, guard.op, caller, arguments, bounds) if bounds else arguments.spelled({})


@dataclass
class _Keyworded:
    """The last arguments of the call are given by these keywords."""

    caller: Caller
    keywords: Sequence[str]

    def split(self, values: Sequence[Any]) -> _Call:
        count = len(values) - len(self.keywords)
        return tuple(values[:count]), dict(zip(self.keywords, values[count:]))

    def calling(self, code: Code, callee: str, spelled: Sequence[str], target: str | None = None) -> Any:
        """`target` is what the call changes in place. A replaced index would spoil a place that it was not aimed at."""
        args, kwargs = self.split(spelled)
        listed = ", ".join([*args, *(f"{name}={value}" for name, value in kwargs.items())])
        if target is not None and code.lines:
            code.lines += [f"if {holding.is_clean(code, *spelled)}:", f"    return {callee}({listed})"]
            return code.function("args", target)
        return code.function("args", f"{callee}({listed})")


def on_host(guard: Guard, caller: Caller) -> Any:
    """The op as other ops, each of which has a kernel for the CPU and is pinned there."""
    return building.active().copy(guard.host, caller, is_checked=True, on_host=True)


def _listed(code: Code, spelled: Sequence[str]) -> Any:
    return code.function("args", f"({', '.join(spelled)},)")


@dataclass
class PrimitiveCall(_Keyworded):
    """From what is called, which may not turn out to be a guarded primitive, and its arguments, to those to use.

    The call itself is made by a function that the compiler reads earlier, and so can give the layer's precision.
    """

    def __call__(self, arguments: GraphArguments) -> Any:
        code, primitive = Code(), arguments.values[0]
        guard = eager.guard_of_primitive(type(primitive)) if isinstance(primitive, ops.Primitive) else None
        if guard is None:
            return _same
        callee, *rest = _checked(code, guard, self.caller, arguments, self.split(arguments.values))
        if self.caller.context.on_host or is_remedied(guard, self.caller):
            if guard.host is None:
                callee = code.use(host.pinned(primitive))
            elif _compiles(guard.host):
                callee = f"{code.use(ops.partial)}({code.use(on_host(guard, self.caller))}, args[0])"
        if guard.writes and code.lines:
            return _listed(
                code, [f"{code.use(ops.partial)}({code.use(_write)}, {holding.is_clean(code, *rest)}, {callee})", *rest]
            )
        return _listed(code, [callee, *rest])


def _same(args: Any) -> Any:
    return args


def _write(is_clean: Any, primitive: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    if is_clean:
        return primitive(target, *args, **kwargs)
    return target


@dataclass
class Screening(_Keyworded):
    """From the arguments of a function that has a binding of its own to those that it is to see."""

    guard: Guard
    applies: Callable[..., bool] | None = None
    owner: tuple[Any, ...] = ()  # its `self`, if it has one

    def __call__(self, arguments: GraphArguments) -> Any:
        code, (args, kwargs) = Code(), self.split(arguments.values)
        if self.applies is not None and not self.applies(*self.owner, *args, **kwargs):
            return _same
        return _listed(code, _checked(code, self.guard, self.caller, arguments, ((*self.owner, *args), kwargs)))


@dataclass
class MethodCall(_Keyworded):
    """The whole call. Its first argument is the method's owner, which may not turn out to be a tensor."""

    name: str

    def __call__(self, arguments: GraphArguments) -> Any:
        code, (args, kwargs), spelled = Code(), self.split(arguments.values), arguments.spelled({})
        if isinstance(args[0], Symbol):
            guard, applies = eager.methods.get(self.name, (None, None))
            if guard is not None and (applies is None or applies(*args, **kwargs)):
                spelled = _checked(code, guard, self.caller, arguments, (args, kwargs))
                target = "args[0]" if guard.writes else None
                if is_remedied(guard, self.caller) and guard.host is not None:
                    return self.calling(code, code.use(on_host(guard, self.caller)), spelled, target)
                return self.calling(code, f"args[0].{self.name}", spelled[1:], target)
            if (function := internals.compiled_method(self.name)) is not None and _takes(function, args, kwargs):
                return self.calling(code, code.use(building.active().copy(function, self.caller)), spelled)
        return self.calling(code, f"args[0].{self.name}", spelled[1:])


def _takes(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def is_fragile_method(name: str) -> bool:
    return name in eager.methods or name in indexing.COMPILED_METHODS


@dataclass
class SubscriptUse:
    """From a container and a subscript to the subscript to use."""

    caller: Caller
    writes: bool

    def __call__(self, arguments: GraphArguments) -> Any:
        container = arguments.values[0]
        if not isinstance(container, Symbol) or len(arguments.paths) < 2:
            if arguments.has_unknown_rank and (isinstance(container, Symbol) or arguments.paths):
                reason = "the compiler knows no shape for a value that Python computes"
                building.active().doubts.append((f"the subscript at {self.caller.line}", reason))
            return _second
        code, guard = Code(), subscripts.IN_GRAPHS["__setitem__" if self.writes else "__getitem__"]
        is_remedied(guard, self.caller)
        subscript = _checked(code, guard, self.caller, arguments, (arguments.values, {}))[1]
        return code.function("args", subscript) if code.lines else _second

    def may_write(self, arguments: GraphArguments) -> Any:
        """For a write to a parameter, which a replaced index would spoil for good."""
        code = Code()
        subscript = _checked(code, subscripts.IN_GRAPHS["__setitem__"], self.caller, arguments, (arguments.values, {}))[
            1
        ]
        return code.function("args", holding.is_clean(code, subscript) if code.lines else "True")


def _second(args: Any) -> Any:
    return args[1]
