"""Schedules that are tables, which an optimizer indexes by its `global_step` on the device. Each lookup is clamped."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
import types
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.adapter import BACKEND
from safeops._backends.mindspore.intercept import compiler
from safeops._backends.mindspore.intercept.eager import patch
from safeops._core.checks.guards import Launch
from safeops._core.runtime import nesting
from safeops._core.runtime.installation import attempt
from safeops._training import schedule

_CHOICES = (ast.If, ast.IfExp, ast.BoolOp, ast.For, ast.While, ast.Lambda)


def _lookup(node: ast.AST) -> tuple[ast.AST, ast.AST] | None:
    """The table and the index of `t[i]`, `gather(t, i, 0)` or `t.gather(i, 0)`."""
    if isinstance(node, ast.Subscript):
        return node.value, node.slice
    if isinstance(node, ast.Call) and "gather" in ast.unparse(node.func).lower():
        args = [getattr(node.func, "value", node), *node.args][-3:]
        if len(args) == 3 and ast.unparse(args[2]) == "0":
            return args[0], args[1]
    return None


@functools.cache
def _indexed_by_step(construct: Any) -> list[str]:
    """The attributes that a schedule always indexes by the bare step, told from the source that MindSpore compiles.

    That finds its own table of rates, and also a user's, which is the only way to make a table of weight decays.
    """
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(construct))).body
        owner, step = inspect.signature(construct).parameters
    except (OSError, SyntaxError, TypeError, ValueError):
        return []
    nodes = list(ast.walk(function))
    reassigned = any(isinstance(node, ast.Name) and node.id == step and type(node.ctx) is ast.Store for node in nodes)
    if reassigned or any(isinstance(node, _CHOICES) for node in nodes):  # it may keep in range by itself
        return []
    return [
        table.attr
        for table, index in filter(None, map(_lookup, nodes))
        if isinstance(table, ast.Attribute) and (ast.unparse(table.value), ast.unparse(index)) == (owner, step)
    ]


def length(cell: Any) -> int | None:
    """How many steps a schedule plans for, or None if it is not a table."""
    if isinstance(cell, internals.decay_wrappers()):
        cell = cell.weight_decay
    held = (getattr(cell, name, None) for name in _indexed_by_step(type(cell).construct))
    return min((table.shape[0] for table in held if isinstance(table, Tensor) and table.shape), default=None)


def _clamped(lookup: Launch, last: int) -> Launch:
    def construct(self: Any, global_step: Any) -> Any:  # MindSpore compiles this
        step = global_step if isinstance(global_step, Tensor) else ops.scalar_to_tensor(global_step, ms.int32)
        first = ops.zeros_like(step)
        return lookup(ops.minimum(ops.maximum(step, first), first + last))

    return construct


def _read(graph: compiler.Graph, function: Any) -> Launch | None:
    cell = getattr(function, "__self__", None)
    if not isinstance(cell, internals.schedule_bases()) or function != cell.construct or not schedule.is_guarded():
        return None
    steps = length(cell)
    if steps is None:
        return None
    # A copy, or the twin's call of the original would come back here.
    own = inspect.unwrap(function.__func__)
    copy = types.FunctionType(own.__code__, own.__globals__, own.__name__, own.__defaults__, own.__closure__)
    return _clamped(types.MethodType(copy, cell), steps - 1)


def _reading(original: Launch) -> Launch:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        planned = length(self) if schedule.is_guarded() and not internals.is_recording() else None
        if planned is None or len(args) + len(kwargs) != 1:
            return original(self, *args, **kwargs)
        (step,) = (*args, *kwargs.values())
        steps = BACKEND.to_numpy(step) if isinstance(step, Tensor) else np.asarray(step)
        outside = steps[(steps < 0) | (steps >= planned)]
        if outside.size:
            if not nesting.thread.stepping:  # the step has reported for itself
                name = "weight_decay" if isinstance(self, internals.decay_wrappers()) else "learning_rate"
                schedule.read_outside(name, outside[0].item(), planned)
            nearest = np.asarray(steps.clip(0, planned - 1))
            step = Tensor(nearest, step.dtype) if isinstance(step, Tensor) else nearest.tolist()
        with nesting.at_level(nesting.CHECKED):
            return original(self, step)

    return __call__


def install() -> None:
    with attempt("mindspore", [schedule.OP]):
        for base in internals.schedule_bases():
            patch(base, "__call__", _reading)
        compiler.readers.append(_read)
