"""The checks of `safe_loss` inside a graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mindspore import Tensor, ops

from safeops._backends.mindspore.adapter import BACKEND
from safeops._backends.mindspore.graphs import calls
from safeops._backends.mindspore.graphs.asking import GraphArguments, ask
from safeops._backends.mindspore.graphs.building import Caller
from safeops._backends.mindspore.graphs.kernels import Code
from safeops._core.checks import rules
from safeops._core.runtime import loss


@dataclass
class LossCheck:
    """From one tensor of a decorated loss to the tensor to go on with."""

    caller: Caller
    ignore: tuple[float, ...]

    def __call__(self, arguments: GraphArguments) -> Any:
        code, (role, classes, name, tensor) = Code(), arguments.values
        floating = BACKEND.is_floating(tensor)
        if role == "labels":
            bounds = [rules.label(tensor, name, loss.class_count(classes), self.ignore, floating=floating)]
        else:
            bounds = [(rules.loss if role == "result" else rules.loss_input)(tensor, name)] if floating else []
        return code.function("args", calls.lower(code, loss.OP, self.caller, arguments, bounds)[-1])


@ops.constexpr
def _item(name: str, key: Any) -> str:
    return f"{name}[{key!r}]"


def _checking(depth: int) -> Any:
    """One function for each depth of nested containers, since recursion loses constants. MindSpore compiles it."""
    inner: Any = _checking(depth - 1) if depth else None

    def checked(number: int, role: str, classes: Any, name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return ask(number, role, classes, name, value)
        if depth and isinstance(value, (tuple, list)):
            items = [inner(number, role, classes, _item(name, k), value[k]) for k in range(len(value))]
            return items if isinstance(value, list) else tuple(items)
        if depth and isinstance(value, dict):
            entries = {}
            for key in value.keys():  # noqa: SIM118
                entries[key] = inner(number, role, classes, _item(name, key), value[key])
            return entries
        return value

    return checked


checked = _checking(4)
