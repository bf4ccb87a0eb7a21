"""Find the fragile primitives that reached a compiled graph by a way that the rewriter cannot follow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from safeops._backends.mindspore import bindings
from safeops._core.checks.declarations import Signature

_CLAMPS = ("Minimum", "Select")  # a check leaves one of these between the data and the kernel
_PLUMBING = ("MakeTuple", "TupleGetItem", "Depend")


def _places(guard: Any) -> Iterator[int]:
    """Which of the primitive's inputs are checked."""
    if isinstance(guard.checks, Signature):
        yield from (guard.checks.parameters.index(check.argument) - 1 for check in guard.checks.checks)


def _holds_integers(kind: Any, integers: Sequence[int]) -> bool:
    return kind.tensor_type.elem_type in integers


def in_graph(graph: Any, integers: Sequence[int]) -> Iterator[tuple[str, str]]:
    """What goes unchecked, and why: each lookup whose index comes from the graph's input with no clamp on the way."""
    guards = {name: guard for names, guard in bindings.PRIMITIVES.items() for name in names.split()}
    raw = {given.name for given in graph.parameters if _holds_integers(given.type, integers)}
    for node in graph.node:  # each comes after its inputs
        inputs, guard = [given.name for given in node.input], guards.get(node.op_type)
        carries_indices = node.op_type in _PLUMBING or _holds_integers(node.output_type, integers)
        if guard is not None and not node.scope.startswith("Gradients"):
            if raw.intersection(inputs[place] for place in _places(guard) if place < len(inputs)):
                layer = node.scope.rpartition("/")[2].rpartition("-")[2]
                what = f"{guard.op} (the primitive {node.op_type}{f' in {layer}' if layer else ''})"
                yield what, "the source does not show where it is called, as with one that is kept in a list"
        elif carries_indices and node.op_type not in _CLAMPS:
            sources = inputs[:1] if node.op_type == "Depend" else inputs
            raw.update([node.name] if raw.intersection(sources) else ())
