"""`safeops.checked` on a function that MindSpore compiles. Its parser would drop the wrapper, so it gets a twin."""

from __future__ import annotations

import inspect
import types
from typing import Any

from safeops._backends.mindspore.graphs import asking, building, calls
from safeops._backends.mindspore.graphs.building import Caller
from safeops._backends.mindspore.intercept import compiler, decorators, sources
from safeops._core.checks.guards import Launch
from safeops._core.runtime import decoration
from safeops._core.runtime.declared import Declared


def _read(graph: compiler.Graph, function: Any) -> Launch | None:
    build, declared = building.current, decoration.declared(function)
    if build is None or declared is None or _is_inside_a_loss(declared, function):
        return None
    if declared.writes():
        decoration.say_unchecked(declared.guard, "it writes in place, and MindSpore compiles it")
        return None
    context, binds = build.context(function), type(function) is types.MethodType
    owner = getattr(function, "__self__", None) if inspect.ismethod(function) else None
    inner = types.MethodType(declared.function, owner) if binds else declared.function
    build.note_call(Caller(context, None), inner)
    parameters = list(inspect.signature(declared.function).parameters.values())
    defaults = {f"_safeops_default_{each.name}": each.default for each in parameters if each.default is not each.empty}
    number, used = asking.register(calls.Screening(Caller(context, None), declared.used, declared.guard)), declared.used
    body = [
        *(f"_safeops_unused = {name}" for name in defaults),  # only a name that the body uses is in the closure
        f"{', '.join(used)}, = _safeops_ask({number}, {', '.join(used)})",
        f"return _safeops_function({', '.join(map(decorators._passed, parameters[binds:]))})",
    ]
    header, name = decorators._header(parameters), function.__name__
    return sources.define(
        name if name.isidentifier() else "checked",
        f"self, {header}" if owner is not None and not binds else header,
        body,
        {"_safeops_ask": asking.ask, "_safeops_function": inner, **defaults},
    )


def _is_inside_a_loss(declared: Declared, function: Any) -> bool:
    """The twin for that `safe_loss` then comes first, and calls this one."""
    found = decoration.find(function)
    while found is not None and found.loss is None:
        found = decoration.find(found.function)
    return found is not None and decoration.declared(found.function) is declared and not compiler.is_root(function)


def install() -> None:
    compiler.readers.insert(0, _read)
