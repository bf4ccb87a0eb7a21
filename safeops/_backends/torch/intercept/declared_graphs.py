"""Put declared checks into the graphs of torch.compile, as the nodes that built-in checks use.

The compiler traces a declared function's wrapper, so that adds its own nodes. It does not look inside an op or a Triton
launch, so a pass over the finished graph adds theirs.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, Proxy

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.intercept import compiler, decorators
from safeops._backends.torch.intercept import declared as eager
from safeops._core.checks import rules
from safeops._core.checks.parameters import POSITIONS, ParameterCheck
from safeops._core.checks.points import Point
from safeops._core.checks.rules import Bound
from safeops._core.runtime import declared as core
from safeops._core.runtime import decoration, location
from safeops._core.runtime.declared import Arguments, Declared

_IS_FORWARD, _IS_DONE = "safeops_is_forward", "safeops_is_done"
_PLACE = ("stack_trace", "nn_module_stack", "custom")


def _traced(declared: Declared, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    if _is_out_of_reach(declared.number):
        return args, kwargs
    if not internals.is_dynamo_tracing():  # torch also says that it is compiling while another thread does
        return None
    if not decorators.is_wanted("{}"):
        return args, kwargs
    given = declared.arguments(args, kwargs)
    passed: dict[str, Tensor] = {}
    writes, is_saved = _writes(declared.number), declared.is_saved_behind and _in_custom_forward()
    for check in declared.declaration.checks:
        name = check.argument
        source: Any = given.get(name)
        if source is not None and decorators.TRACER.backend_of(source) is None:
            _say_unchecked(declared.number, f"{name} is not a plain tensor in this compiled code")
            continue
        for bound in check.bounds(BACKEND, given):
            copies = not (writes or check.at_once) and eager.is_replaceable(source)
            text = _text_of(declared.name, check, bound, is_saved or not copies)
            derived = None if bound.values is source else bound.values
            ends = (bound.rule.low, bound.rule.high) if _is_sized(check) else (0, 0)
            if copies:
                old = passed.get(name, source)
                new = torch.ops.safeops.checked.default(old.detach(), derived, *ends, text)
                passed[name] = eager.with_gradient(old, new)
            else:
                torch.ops.safeops.watched.default(source.detach(), derived, *ends, text)
    return declared.put(passed, args, kwargs)


def _is_sized(check: ParameterCheck) -> bool:
    return check.into is not None


def _text_of(op: str, check: ParameterCheck, bound: Bound, at_once: bool) -> str:
    rule, sized = bound.rule, _is_sized(check)
    ends = (-int(check.negative), 0) if sized else check.limits if check.kind == "within" else (0, inf)
    is_plain = sized and bound.values is bound.source and BACKEND.is_integer(bound.source)
    ignore = [internals.fixed(value) for value in rule.ignore]
    at_once = at_once or rule.at_once
    return _text(op, rule.kind, rule.argument, *ends, rule.dim, at_once, sized, bound.blames, is_plain, *ignore)


@internals.constant
def _text(op: str, kind: str, argument: str, low: float, high: float, dim: int | None, *rest: Any) -> str:
    """The compiler calls this with constants, which is why it takes no objects."""
    at_once, sized, blames, is_plain, *ignore = rest
    rule = rules.Rule(kind, argument, low, high, tuple(ignore), dim, at_once=at_once)
    plain = is_plain and kind in POSITIONS and not at_once and len(ignore) < 2
    return Point(op, rule, sized, blames, plain).text()


@internals.constant
def _is_out_of_reach(number: int) -> bool:
    """Whether the graph can hold nothing of ours. Either way, the compiler is readied for the function itself."""
    function = core.BY_NUMBER[number].function
    if (
        "torch._dynamo" in sys.modules
        and inspect.isfunction(function)
        and f"{function.__module__}".startswith("torch.")
    ):
        internals.trace_like(function, getattr(sys.modules[function.__module__], function.__name__, None))
    if torch.jit.is_tracing():
        reason = "torch.jit.trace records it"
    elif not internals.can_fuse_checks():
        reason = f"it is compiled by torch {torch.__version__}, which is too old for that"
    else:
        reason = "torch.export records it" if internals.is_exporting() else ""
    if reason:
        _say_unchecked(number, reason)
    return bool(reason)


@internals.constant
def _writes(number: int) -> bool:
    return core.BY_NUMBER[number].writes()


@internals.constant
def _in_custom_forward() -> bool:
    return any(type(each).__name__ == internals.TRACED_FUNCTION for each in location.selves())


@internals.constant
def _say_unchecked(number: int, reason: str) -> None:
    decoration.say_unchecked(core.BY_NUMBER[number].guard, reason)


def _add_checks(module: GraphModule) -> None:
    """It is given a graph before the subgraphs in it."""
    count = len(module.graph.nodes)
    for node in list(module.graph.nodes):
        if node.meta.get(_IS_DONE):  # Inductor hands some graphs to itself again
            continue
        name, node.meta[_IS_DONE] = getattr(node.target, "__name__", None), True
        if name == internals.FUNCTION_CALL:
            vars(getattr(module, node.args[0].target))[_IS_FORWARD] = True
        elif name == internals.TRITON_LAUNCH:
            kernel, constants = internals.triton_launch(node)
            for declared in _of_kernel(kernel):
                given = declared.arguments((), {**constants, **node.kwargs["kwargs"]})
                node.update_kwarg("kwargs", {**node.kwargs["kwargs"], **_checked(module, node, declared, given)})
        ops = internals.overloads_of(node.target)
        for op in ops:
            each = eager.OPS.get(op.name())
            if (
                each is not None and len(ops) == 1
            ):  # of several, only the call itself tells which, and its guard checks it
                passed = _checked(module, node, each.declared, each.declared.arguments(node.args, node.kwargs))
                node.args, node.kwargs = each.declared.put(passed, node.args, dict(node.kwargs))
            for kernel in internals.triton_kernels_in(op) if each is None else ():
                for declared in _of_kernel(kernel):
                    reason = f"torch.compile launches it from inside {op.name()}. Declare them on that op"
                    decoration.say_unchecked(declared.guard, reason)
    if len(module.graph.nodes) != count:
        module.recompile()


def _of_kernel(kernel: Any) -> Iterable[Declared]:
    while hasattr(kernel, "fn") and not hasattr(kernel, core.ON_KERNEL):
        kernel = kernel.fn
    return getattr(kernel, core.ON_KERNEL, ())


def _example(value: Any) -> Any:
    return value.meta.get("example_value", value.meta.get("val")) if isinstance(value, Node) else value


def _checked(module: GraphModule, node: Node, declared: Declared, given: dict[str, Any]) -> dict[str, Node]:
    """Add the checks in front of `node`. Returns the nodes that stand for its arguments from then on."""
    passed: dict[str, Node] = {}
    graph, examples = module.graph, {name: _example(value) for name, value in given.items()}
    is_saved = declared.is_saved_behind and vars(module).get(_IS_FORWARD, False)
    for check in declared.declaration.checks:
        if not check.applies(examples):
            continue
        name, source = check.argument, examples[check.argument]
        numbers = [examples.get(each) for each in (check.dim, *check.ignore) if isinstance(each, str)]
        is_simple = isinstance(source, Tensor) and not internals.is_subclass_or_transformed(source)
        is_simple = is_simple and all(type(number) in (int, type(None)) for number in numbers)
        if not is_simple or check.lengths or check.kind == "lengths" or (check.kind == "offset" and source.dim() != 1):
            if node.target.__name__ == internals.TRITON_LAUNCH:  # an op still has its own guard
                decoration.say_unchecked(declared.guard, f"a compiled graph cannot check this {name}")
            continue
        with graph.inserting_before(node):
            dim, end = check.dimension(examples), given[check.into] if isinstance(check.into, str) else check.into
            if dim is not None:
                size = examples[str(check.into)].shape[dim]
                end = size if isinstance(size, int) else graph.call_function(torch.ops.aten.sym_size.int, (end, dim))
            for bound in check.bounds_up_to(Proxy(end) if isinstance(end, Node) else end or 0, dim, BACKEND, examples):
                copies = not (declared.writes() or check.at_once or source.requires_grad)
                copies = copies and eager.is_replaceable(source)
                text = _text_of(declared.name, check, bound, is_saved or not copies)
                ends = [getattr(each, "node", each) for each in bound.rule[2:4]] if _is_sized(check) else (0, 0)
                op = torch.ops.safeops.checked.default if copies else torch.ops.safeops.watched.default
                added = graph.call_function(op, (passed.get(name, given[name]), None, *ends, text))
                added.meta.update({key: node.meta[key] for key in _PLACE if key in node.meta})
                if copies:
                    added.meta["example_value"], passed[name] = source, added
    return passed


def install() -> None:
    core.traced_screens["torch"] = _traced
    compiler.graph_passes.append(_add_checks)
