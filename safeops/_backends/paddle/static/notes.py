"""What a program's ops do not tell: the layer, decorator, subscript or function that made them.

A note covers a range of op ids. It is kept beside the program and not in it, so nothing of it is ever saved.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import paddle

from safeops._backends.paddle.static import ir
from safeops._core import containers
from safeops._core.checks.guards import Guard
from safeops._core.identity import ByIdentity
from safeops._core.runtime.location import Line


class Reference(NamedTuple):
    """A value, by an op that makes or uses it. Paddle may free the value itself while it builds a loop."""

    op: int
    position: int
    is_result: bool


class NotedCall(NamedTuple):
    """A call to check. Its arguments have a `Reference` for each value, and None for each eager tensor."""

    guard: Guard
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class OpSpan:
    start: int
    stop: float = math.inf
    layer: tuple[int, str] | None = None  # its `id`, and the name of its class
    lines: list[Line] = field(default_factory=list)  # innermost first
    options: dict[str, Any] | None = None  # a decorator's
    in_loss: bool = False
    call: NotedCall | None = None
    """If the span has an end, the ops in it are all this call's, and need no checks of their own."""


@dataclass
class Notes:
    spans: list[OpSpan] = field(default_factory=list)  # outer ones first
    decorators: list[OpSpan] = field(default_factory=list)  # those of the spans that have options
    paths: dict[int, str] = field(default_factory=dict)  # by `id`: each layer's, in the outermost one that was called
    ids: dict[int, int] = field(default_factory=dict)  # in a copy: the id that each op had when it was made

    def id_of(self, op: ir.Op) -> int:
        own: int = op.id()
        return self.ids.get(own, own)

    def around(self, op_id: int) -> list[OpSpan]:
        return [span for span in self.spans if span.call is None and span.start < op_id < span.stop]


_notes: ByIdentity[Any, Notes] = ByIdentity()
_NONE = Notes()


def of(program: ir.Program) -> Notes:
    found: Notes = _notes.get(program, _NONE)
    return found


def are_taken() -> bool:
    return ir.IS_SUPPORTED and paddle.framework.in_pir_mode()


def current() -> Notes:
    return _notes.setdefault(paddle.static.default_main_program(), Notes())


def begin(**facts: Any) -> OpSpan:
    notes, span = current(), OpSpan(ir.next_id(), **facts)
    notes.spans.append(span)
    if span.options is not None:
        notes.decorators.append(span)
    return span


@contextmanager
def span(**facts: Any) -> Iterator[OpSpan]:
    begun = begin(**facts)
    try:
        yield begun
    finally:
        begun.stop = ir.next_id()


def call(guard: Guard, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call that adds ops to the program, and note that `guard` is for it."""
    if not are_taken():
        return function(*args, **kwargs)
    with span(lines=ir.current_lines()) as noted:
        result = function(*args, **kwargs)
    noted.call = NotedCall(guard, *referenced((args, kwargs)))
    return result


def referenced(arguments: Any) -> Any:
    return containers.mapped(_reference, arguments)


def _reference(value: Any) -> Any:
    if isinstance(value, slice):
        return slice(None)  # its ends may be values, and no check reads them
    if not ir.is_value(value):
        return None if isinstance(value, paddle.Tensor) else value
    maker = value.get_defining_op()
    if maker is not None:
        return Reference(maker.id(), value.index(), True)
    uses = ((op, operand) for op in value.all_used_ops() for operand in op.operands())
    found = (Reference(op.id(), each.index(), False) for op, each in uses if each.source().is_same(value))
    return next(found, Reference(0, 0, False))


def pass_on(program: ir.Program, copy: ir.Program) -> None:
    notes = of(program)
    if notes.spans:
        pairs = zip(ir.walk(program.global_block()), ir.walk(copy.global_block()))
        ids = {new.id(): notes.id_of(old) for old, new in pairs}
        _notes[copy] = Notes(list(notes.spans), list(notes.decorators), dict(notes.paths), ids)
