"""The line and the layer of an op, and for a gradient those of its forward op."""

from __future__ import annotations

import functools
import re
import sys
import weakref
from collections import OrderedDict
from collections.abc import Collection
from types import FrameType
from typing import Any

from torch.nn import Module

from safeops._backends.torch import internals
from safeops._causes.nan.lineage import Place
from safeops._core.checks.messages import Layer
from safeops._core.runtime import location

_MOST_NODES = 2**16


def _layer(models: list[weakref.ref[Module]], kind: str | None) -> Layer | None:
    """`models` are those that were running, innermost first."""
    layer = models[0]() if models else None
    for model in filter(lambda model: model is not None, (reference() for reference in reversed(models))):
        for path, candidate in model.named_modules():  # type: ignore[union-attr]
            if candidate is layer:
                return Layer(path or None, type(layer).__name__)
    return Layer(None, kind) if kind else None


def here() -> Place:
    models: list[Any] = []
    outermost = None  # a `forward` that was called by name
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        # Reading a frame's variables keeps them alive until it ends, so the user's own frames are avoided.
        if frame.f_code is internals.MODULE_CALL:
            models.append(frame.f_locals["self"])
            outermost = None
        elif frame.f_code.co_name == "forward":
            outermost = frame
        frame = frame.f_back
    if outermost is not None and isinstance(outermost.f_locals.get("self"), Module):
        models.append(outermost.f_locals["self"])
    kind, parent = type(models[0]).__name__ if models else None, id(models[1]) if models[1:] else None
    return Place(location.locate(), parent, functools.partial(_layer, list(map(weakref.ref, models)), kind))


def is_called_from(modules: Collection[str]) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") not in modules:
        frame = frame.f_back
    return frame is not None


def forward_op(node: Any) -> str:
    """`log_softmax` for `LogSoftmaxBackward0`, and a custom function's own name."""
    name = node.name().rpartition("::")[2].partition("Backward")[0]
    return str(name) if internals.is_custom(node) else re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class ForwardCalls:
    """Where one thread's latest autograd nodes were made, by their number."""

    def __init__(self) -> None:
        self._places: OrderedDict[int, tuple[str, Place]] = OrderedDict()
        self._latest = -1

    def note(self, op: str) -> None:
        """Autograd makes an op's node before it runs the op."""
        number = internals.next_node_number() - 1  # type: ignore[misc]
        if number != self._latest:
            self._latest = number
            self._places[number] = (op, here())
            if len(self._places) > _MOST_NODES:
                self._places.popitem(last=False)

    def find(self, node: Any) -> tuple[str, Place | None]:
        number, name = internals.node_number(node), forward_op(node)
        if name == "copy_slices":  # it wraps the node of an op that changed a view in place, and is made just after
            return self._places.get(number - 1, (name, None))
        op, place = self._places.get(number, ("", None))
        # Another thread's node can have the same number.
        fits = internals.is_custom(node) or op.replace("_", "").startswith(name.replace("_", ""))
        return name, place if fits else None
