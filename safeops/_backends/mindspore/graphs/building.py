"""What is known about the graph that is being compiled: its policy, its record, and who calls what."""

from __future__ import annotations

import contextvars
import inspect
import types
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safeops._backends.mindspore.adapter import BACKEND
from safeops._backends.mindspore.graphs.record import CheckPlace, GraphRecord
from safeops._core.checks.messages import Layer
from safeops._core.checks.points import Point
from safeops._core.checks.rules import Rule
from safeops._core.policy.policy import Policy
from safeops._core.runtime import location
from safeops._core.runtime.location import Line


@dataclass(eq=False)
class FunctionContext:
    """How the ops in one function, or in one Cell's methods, are treated."""

    policy: Policy | None
    owner: Any = None
    in_loss: bool = False
    is_checked: bool = False  # it is part of an op that has been checked as a whole
    on_host: bool = False  # and that op has the `cpu` remedy
    callers: list[Caller] = field(default_factory=list)


class Caller(NamedTuple):
    context: FunctionContext
    line: Line | None


class GraphBuild:
    def __init__(self, policy: Policy | None, *, in_loss: bool, is_optimizer_alone: bool) -> None:
        self.policy, self.in_loss = policy, in_loss
        self.is_optimizer_alone = is_optimizer_alone  # Python calls it, and has decided that it may step
        self.decorators_policy: Policy | None = None  # of the first decorator inside the graph
        self.record = GraphRecord()
        self.is_edited = False
        self.may_hide_ops = False  # its source has a call that could not be followed
        self.differentiates = False
        self.gated_optimizers = 0
        self.doubts: list[tuple[str, str]] = []  # what goes unchecked and why, to say if the graph compiles
        self.cells: dict[int, Any] = {}  # those that were parsed, the outermost first
        self.sites: dict[int, Any] = {}
        self.made: dict[Any, Any] = {}  # MindSpore knows generated functions by id until it has finished
        self.variables = contextvars.copy_context()  # the compiler reads each branch on a thread of its own
        self._contexts: dict[int, tuple[Any, FunctionContext]] = {}
        self._places: list[tuple[CheckPlace, Caller]] = []

    @property
    def any_policy(self) -> Policy | None:
        return self.decorators_policy or self.policy

    def context(self, function: Any) -> FunctionContext:
        owner = function.__self__ if inspect.ismethod(function) else None
        subject = inspect.unwrap(function) if owner is None and inspect.isfunction(function) else owner
        subject = function if subject is None else subject
        if id(subject) not in self._contexts:
            is_cell = BACKEND.named_layers(subject) is not None
            self._contexts[id(subject)] = (
                subject,
                FunctionContext(self.policy, subject if is_cell else None, self.in_loss),
            )
        return self._contexts[id(subject)][1]

    def note_call(self, caller: Caller, callee: Any) -> FunctionContext:
        """What `callee` is, and each layer inside it, runs under the caller's policy."""
        outer, context = caller.context, self.context(callee)
        layers = [cell for _, cell in BACKEND.named_layers(callee) or ()]
        for inner in [context, *(self.context(cell) for cell in layers[1:])]:
            if outer.policy is not self.policy:
                inner.policy = outer.policy
            inner.in_loss |= outer.in_loss
        if context is not outer and caller not in context.callers:
            context.callers.append(caller)
        return context

    def copy(self, function: Any, caller: Caller, *, is_checked: bool = False, on_host: bool = False) -> Any:
        """A library function for one call alone. The compiler parses it anew, so its checks know that call's line."""
        own = inspect.unwrap(function)
        made = types.FunctionType(own.__code__, own.__globals__, own.__name__, own.__defaults__, own.__closure__)
        made.__kwdefaults__, made.__module__, made.__qualname__ = own.__kwdefaults__, own.__module__, own.__qualname__
        context, outer = self.note_call(caller, made), caller.context
        context.is_checked, context.on_host = is_checked or outer.is_checked, on_host or outer.on_host
        self.is_edited = True
        return made

    def is_copy(self, function: Any) -> bool:
        return inspect.isfunction(function) and bool(self.context(function).callers)

    def place(self, op: str, caller: Caller) -> CheckPlace:
        place = CheckPlace(Point(op, Rule("", "", 0, 0)))
        self._places.append((place, caller))
        return place

    def finish(self) -> None:
        """Name each check's lines and layer. What several lines call is not blamed on any one of them."""
        for place, caller in self._places:
            lines: list[Line] = []
            layer, visited = None, []
            while caller.context not in visited:
                visited.append(caller.context)
                lines += filter(None, [caller.line])
                layer = caller.context.owner if layer is None else layer
                callers = caller.context.callers or self._callers_of_parent(caller.context.owner)
                if len({each.context for each in callers}) != 1:
                    break
                caller = callers[0]
                if len(callers) > 1:
                    layer = caller.context.owner if layer is None else layer
                    break
            user, library = location.chosen(lines)
            place.point = place.point._replace(user=user, library=library, layer=self._layer(layer))

    def _callers_of_parent(self, cell: Any) -> list[Caller]:
        """A container calls its layers in a loop, which does not name them."""
        for parent in self.cells.values() if cell is not None else ():
            if any(child is cell for child in parent.cells()):
                context = self.context(parent)
                return [Caller(context, None)]
        return []

    def _layer(self, cell: Any) -> Layer | None:
        if cell is None:
            return None
        for model in self.cells.values():
            layers = dict(BACKEND.named_layers(model) or ())
            for path in (path for path, layer in layers.items() if layer is cell):
                # Under `lazy_inline`, one block's graph serves for all that were made alike.
                shared = any(hasattr(each, "cell_init_args") for name, each in layers.items() if path.startswith(name))
                return Layer(None if shared else path or None, type(cell).__name__)
        return Layer(None, type(cell).__name__)


current: GraphBuild | None = None
"""Not for one thread: the compiler reads each branch of a graph on a thread of its own."""


def active() -> GraphBuild:
    assert current is not None
    return current
