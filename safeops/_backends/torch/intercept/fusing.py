"""Put a check in front of each guarded op as torch.compile traces it, before Inductor breaks it up and fuses it.

At that moment an op still has its eager name and arguments, so its own declaration gives the bounds.
"""

from __future__ import annotations

import contextlib
import math
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.intercept import intervals, mechanism
from safeops._core import catalog, containers
from safeops._core.checks import rules
from safeops._core.checks.guards import Guard
from safeops._core.checks.messages import Layer
from safeops._core.checks.points import Point
from safeops._core.checks.rules import KINDS, Bound
from safeops._core.evidence import console
from safeops._core.runtime import anchors, location, nesting, pipeline, screening
from safeops._core.runtime.location import Line

OPTIONS = "safeops"
"""The key, in a node's custom metadata, of the options of the decorator that it was traced under."""

WHOLE = {
    "one_hot": ("aten::one_hot", "tensor num_classes"),
    "multi_margin_loss": ("aten::multi_margin_loss", "input target"),
    "multilabel_margin_loss": ("aten::multilabel_margin_loss_forward", "input target"),
}
"""The functions that torch breaks up before a tracer sees them, each with its guarded op and leading parameters."""

_POSITIONS = ("index", "id", "label")
_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in ', re.MULTILINE)
# The compiler names a layer by how it got there: from a variable, and perhaps through a decorator's closure.
_ROOT = re.compile(r"^(.*\.(cell_contents(\._layer)?|__self__|_orig_mod)\b|[LG]\['\w+'\](\[\d+\])*)")
_CHILD = re.compile(r"\._modules\['([^']*)'\]|\[(\d+)\]")
# These run a subgraph as it is. The others, such as flex attention, turn theirs into the body of one kernel.
_OPEN_SUBGRAPHS = frozenset({"cond", "while_loop", "invoke_subgraph", "wrap", "utils"})
_LIST_ITEM = re.compile(r"(?<![^.])\d+(?![^.])")


class _Thread(threading.local):
    fuser: Fuser | None = None  # of the graph that is being compiled
    is_whole_graph = False  # torch.compile's own backend has handed it over
    reached_inductor = False  # since another backend was called


thread = _Thread()


def modules_of(graph: GraphModule) -> list[GraphModule]:
    return [module for module in graph.modules() if isinstance(module, GraphModule)]


def nodes_of(graph: GraphModule) -> list[Node]:
    return [node for module in modules_of(graph) for node in module.graph.nodes]


def placed(point: Point, meta: Mapping[str, Any]) -> Point:
    """`point`, with the lines, the layer and the decorator that the compiler has noted for a node."""
    frames = _FRAME.findall(meta.get("stack_trace") or "")
    user, library = location.chosen(Line(file, int(number)) for file, number in reversed(frames))
    layer = None
    for path, kind in list((meta.get("nn_module_stack") or {}).values())[-1:]:
        dotted = _CHILD.sub(lambda child: f".{child[1] or child[2]}", _ROOT.sub("", path)).lstrip(".")
        if not thread.is_whole_graph:  # a server cuts a model into pieces, and compiles one for all its equal layers
            dotted = _LIST_ITEM.sub("*", dotted)
        layer = Layer(dotted or None, getattr(kind, "__name__", str(kind)))
    options = (meta.get("custom") or {}).get(OPTIONS, point.options)
    anchor, pooled = user and anchors.anchored(user), internals.will_capture()
    return point._replace(user=anchor, library=library, layer=layer, options=options, pooled=pooled)


@contextlib.contextmanager
def forgiving(what: str) -> Iterator[None]:
    """A failure of ours must not fail the user's compilation."""
    try:
        with nesting.unguarded():  # the tracer runs an op for real if all its arguments are constants
            yield
    except Exception as error:
        console.notice(("fusing", what), f"safeops: {what} is compiled unchecked, after {error!r}. Please report this.")


def _bounds(guard: Guard, inputs: Any) -> Sequence[Bound]:
    tensors = [leaf for _, leaf in containers.leaves(inputs) if isinstance(leaf, Tensor)]
    if guard.only_in_loss or any(tensor.layout != torch.strided or tensor.is_meta for tensor in tensors):
        return ()
    device = next((tensor.device.type for tensor in tensors if tensor.device.type != "cpu"), "cpu")
    return pipeline.as_on(BACKEND, guard, device).bounds(BACKEND, *inputs)


def call_whole(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of a call in `WHOLE`, in the graph that is about to be traced."""
    overload, parameters = WHOLE[name]
    named = {**dict(zip(parameters.split(), args)), **kwargs}
    leading = tuple(named[parameter] for parameter in parameters.split() if parameter in named)
    passed: screening.Replacements = {}
    with forgiving(name):
        guard = mechanism.chosen().guards[overload]  # type: ignore[attr-defined]
        is_plain = not any(map(internals.is_subclass_or_transformed, leading)) and _can_hold_an_op()
        for bound in _bounds(guard, (leading, {})) if is_plain else ():
            passed[id(bound.source)] = emit(bound, placed(Point(name, bound.rule), internals.traced_node_meta()))
    args, kwargs = screening.substitute(passed, (args, kwargs))
    return getattr(torch.nn.functional, name)(*args, **kwargs)


class Fuser:
    """It serves one compilation."""

    def __init__(self, guards: Mapping[str, Guard], calls: Mapping[str, str]) -> None:
        self._guards, self._calls = guards, calls
        self._done: dict[object, Tensor] = {}
        self._busy = False

    def traced(self, mode: Any, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of an op on checked arguments, or NotImplemented if it needs no check here."""
        guard, meta = self._guards.get(op.name()), internals.traced_node_meta()
        if guard is None or guard.checks is None or self._busy or "stack_trace" not in meta:
            return NotImplemented
        if nesting.thread.level == nesting.UNGUARDED:  # the op is a part of one of our checks
            return NotImplemented
        self._busy = True
        try:
            with mode:
                passed = self._checked(mode, op, guard, meta, (args, kwargs))
                if not passed:
                    return NotImplemented
                given = [
                    leaf for _, leaf in containers.leaves((args[1:], kwargs)) if passed.get(id(leaf), leaf) is not leaf
                ]
                args, kwargs = screening.substitute(passed, (args, kwargs))
                # By now a write in place looks like one to a copy. A gradient's write goes to fresh memory.
                if given and guard.cancel is not None and not BACKEND.in_backward():
                    with forgiving(guard.op):
                        op, args, kwargs = guard.cancel([(each, passed[id(each)]) for each in given], op, args, kwargs)
                return op(*args, **kwargs)
        finally:
            self._busy = False

    def _checked(self, mode: Any, op: Any, guard: Guard, meta: Any, inputs: Any) -> screening.Replacements:
        passed: screening.Replacements = {}
        with forgiving(guard.op):
            if internals.is_decomposing(mode) or internals.is_left_to_torch(op) or not _can_hold_an_op():
                return passed
            called = self._calls.get(next((node.name for node in meta.get("from_node") or ()), ""))
            name = called if called in catalog.OPS and guard.op == "nll_loss" else guard.op
            for bound in _bounds(guard, inputs):
                point = placed(Point(name, bound.rule, backward=guard.backward or BACKEND.in_backward()), meta)
                key = id(bound.source)
                passed[key] = self._through(mode, bound, passed.get(key, bound.source), point)
        return passed

    def _through(self, mode: Any, bound: Bound, source: Tensor, point: Point) -> Tensor:
        """What the op gets in place of `source`."""
        rule, is_own = bound.rule, bound.values is bound.source
        node = internals.traced_node(mode, source) if is_own else None
        if BACKEND.is_empty(bound.values) or (node is not None and holds(rule, intervals.of(node))):
            return source
        kind = "index" if rule.kind in _POSITIONS else rule.kind
        key = (intervals.identity(node), kind, str((rule.low, rule.high, rule.ignore)), point.options)
        if node is not None and key in self._done:
            return self._done[key]
        compact = _without_repeats(source) if is_own and bound.blames == rules.ELEMENT else source
        passed = emit(Bound(rule, compact if is_own else bound.values, compact, bound.blames), point)
        self._done[key] = source if passed is compact else passed if compact is source else passed.expand(source.shape)
        return self._done[key]


def _without_repeats(tensor: Tensor) -> Tensor:
    for dim, stride in enumerate(tensor.stride()):
        if BACKEND.surely(stride == 0) and BACKEND.surely(tensor.shape[dim] > 1):
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def emit(bound: Bound, point: Point) -> Tensor:
    """Call the op that checks one bound. Returns what stands for its source from then on."""
    derived = None if bound.values is bound.source else bound.values
    low, high, text = _described(bound.rule, point, bound.blames, derived is None and BACKEND.is_integer(bound.source))
    if KINDS[bound.rule.kind].harmless is not None:
        return torch.ops.safeops.checked.default(bound.source, derived, low, high, text)
    torch.ops.safeops.watched.default(bound.source, derived, low, high, text)
    return bound.source


def _described(rule: rules.Rule, point: Point, blames: str, on_integers: bool) -> tuple[Any, Any, str]:
    """The last three arguments of a check's op."""
    low, high = rule.low, rule.high
    sized = not any(isinstance(end, float) for end in (low, high))
    from_end = sized and not BACKEND.surely(low == 0)
    plain = sized and on_integers and rule.kind in _POSITIONS and blames == rules.ELEMENT and not rule.at_once
    plain = plain and len(rule.ignore) < 2 and (not from_end or BACKEND.surely(low == -high))
    ends = (-from_end, 0) if sized else (low, high)
    start, end, *ignore = (number if isinstance(number, float) else int(number) for number in (*ends, *rule.ignore))
    rule = rule._replace(low=start, high=end, ignore=tuple(ignore))
    text = point._replace(rule=rule, sized=sized, blames=blames, plain=plain).text()
    return (low, high, text) if sized else (0, 0, text)


def holds(rule: rules.Rule, interval: intervals.Interval) -> bool:
    least, most = interval
    if least is None or most is None or rule.kind not in _POSITIONS:
        return False
    return BACKEND.surely(least >= rule.low) and (rule.high is math.inf or BACKEND.surely(most < rule.high))


def _can_hold_an_op() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package, _, module = frame.f_globals.get("__name__", "").rpartition(".")
        if package == internals.SUBGRAPH_OPS and module not in _OPEN_SUBGRAPHS:
            return False
        frame = frame.f_back
    return True
