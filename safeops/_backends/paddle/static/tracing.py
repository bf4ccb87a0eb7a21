"""Take notes while Paddle turns Python into a program. None of this adds an op."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.jit.dy2static import program_translator
from paddle.jit.sot.opcode_translator.executor.opcode_executor import OpcodeExecutorBase
from paddle.jit.sot.symbolic import interpreter, statement_ir

from safeops._backends.paddle import tensors
from safeops._backends.paddle.adapter import BACKEND
from safeops._backends.paddle.bindings import subscripts
from safeops._backends.paddle.static import ir, notes
from safeops._core import patching, settings
from safeops._core.backend import Backend
from safeops._core.checks.guards import Guard
from safeops._core.checks.rules import Bound, Rule
from safeops._core.evidence import console
from safeops._core.identity import ByIdentity
from safeops._core.runtime import decoration, loss
from safeops._core.runtime.location import Line
from safeops._core.runtime.state import state

_statements: ByIdentity[Any, dict[str, Any]] = ByIdentity()
"""For each statement that the bytecode compiler has read: its lines and its layer."""


def _named(layer: Any) -> tuple[int, str]:
    return id(layer), type(layer).__name__


def _layer_call(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not notes.are_taken():
        return original(layer, *args, **kwargs)
    paths = notes.current().paths
    if id(layer) not in paths:
        paths.update((id(each), path) for path, each in BACKEND.named_layers(layer) or () if id(each) not in paths)
    with notes.span(layer=_named(layer)):
        return original(layer, *args, **kwargs)


def _subscript(guard: Guard, original: Callable[..., Any], x: Any, key: Any, *value: Any) -> Any:
    """A mask or a list becomes an index inside the program, where the kernel's own check finds it."""
    items = key if type(key) is tuple else (key,)
    others = [item for item in items if not (item is None or item is ... or type(item) in (int, slice))]
    are_indices = others and all(ir.is_value(item) and item.dtype in tensors.INDEX_TYPES for item in others)
    if are_indices and x.is_dense_tensor_type():
        return notes.call(guard, lambda *_: original(x, key, *value), (x, key), {})
    return original(x, key, *value)


def _statement_read(original: Callable[..., Any], graph: Any, statement: Any) -> Any:
    """The bytecode compiler builds the program later, with none of the user's frames on the stack."""
    frames = OpcodeExecutorBase.call_stack[::-1]
    selves = (getattr(frame.vframe.locals.get("self"), "value", None) for frame in frames)
    _statements[statement] = {
        "lines": [Line(frame.vframe.code.co_filename, frame._current_line) for frame in frames],
        "layer": next((_named(each) for each in selves if isinstance(each, paddle.nn.Layer)), None),
    }
    return original(graph, statement)


def _statement_built(original: Callable[..., Any], builder: Any, statement: Any, inputs: Any) -> Any:
    with notes.span(**_statements.get(statement, {})):
        return original(builder, statement, inputs)


def _converted(original: Callable[..., Any], cache: Any, function: Any) -> Any:
    """Paddle compiles a function from its source, which would leave out our wrapper."""
    found = decoration.find(function)
    if found is None:
        return original(cache, function)
    inner = _converted(original, cache, found.function)
    if inspect.ismethod(found.function):
        inner = functools.partial(inner, found.function.__self__)
    return found.around(inner)


def _called(original: Callable[..., Any], function: Any) -> Any:
    """The same for a function that compiled code calls. Paddle would stop converting at our wrapper."""
    found = decoration.find(function) if inspect.isfunction(function) else None
    if found is None or found.wrapper is not function:
        return original(function)
    return found.around(_called(original, found.function))


def _cloned(original: Callable[..., Any], program: Any, /, *args: Any, **kwargs: Any) -> Any:
    copy = original(program, *args, **kwargs)
    notes.pass_on(program, copy)
    return copy


class ProgramTracer:
    """`guard` and `safe_loss` inside a function that becomes a program."""

    def enter(self, options: str) -> bool:
        if notes.are_taken():
            notes.begin(options=settings.parse_options(json.loads(options)))
        return notes.are_taken()

    def leave(self, options: str) -> None:
        self._innermost().stop = ir.next_id()

    def _innermost(self) -> notes.OpSpan:
        return next(span for span in reversed(notes.current().decorators) if span.stop == float("inf"))

    def note_block(self) -> None:
        if not paddle.in_dynamic_mode() and not settings.switched_off():
            advice = "Put it around the call, or use it as a decorator."
            console.notice("static block", f"safeops: `with safeops.guard()` does nothing inside a program. {advice}")

    def backend_of(self, value: object) -> Backend | None:
        return BACKEND if ir.is_value(value) and value.is_dense_tensor_type() else None  # type: ignore[attr-defined]

    def check(self, options: str, bounds: Sequence[tuple[Backend, Bound]], inputs: Any) -> Any:
        self._innermost().in_loss, lines = True, ir.current_lines()
        for _, bound in bounds:
            guard = Guard(loss.OP, functools.partial(_as_stated, bound.rule))
            notes.begin(call=notes.NotedCall(guard, notes.referenced((bound.source,)), {}), lines=lines)
        return inputs


def _as_stated(rule: Rule, values: Any) -> list[Bound]:
    return [Bound(rule, values, values)]


def install() -> None:
    """All of these are private to Paddle 3."""
    patching.wrap(paddle.nn.Layer, "_dygraph_call_func", _layer_call)
    patching.wrap(ir.native.Value, "__getitem__", functools.partial(_subscript, subscripts.PROGRAM_INDEX))
    patching.wrap(ir.native.Value, "__setitem__", functools.partial(_subscript, subscripts.PROGRAM_INDEX_PUT))
    patching.wrap(ir.native.Program, "clone", _cloned)
    patching.wrap(program_translator.FunctionCache, "convert_with_cache", _converted)
    patching.wrap(paddle.jit.dy2static, "Call", _called)
    patching.wrap(statement_ir.StatementIR, "add_statement", _statement_read)
    for kind in ("api", "method", "layer", "AST"):
        patching.wrap(interpreter.Interpreter, kind, _statement_built)
    state.tracers.append(ProgramTracer())
