"""Paddle 2.6 and 3.3 do not count the axis that `None` adds, so in `x[None, i]` the index selects along that axis.

That reads and writes out of bounds. The repair adds the axes first, and puts `:` in the place of each `None`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
import paddle
from paddle import Tensor

from safeops._backends.paddle import tensors
from safeops._core.checks import subscripts
from safeops._core.checks.guards import Guard, Launch
from safeops._core.evidence import events
from safeops._core.runtime import location, nesting
from safeops._core.runtime.state import state


@functools.cache
def _is_broken() -> bool:
    with nesting.unguarded(), tensors.on_cpu():  # 0 is in range along either axis
        return list(paddle.ones([1, 3])[None, paddle.to_tensor([0, 0])].shape) != [1, 2, 3]


def needs_repair(guard: Guard, devices: Sequence[str], items: Sequence[Any]) -> bool:
    first = next((position for position, item in enumerate(items) if item is None), len(items))
    if not any(isinstance(item, (Tensor, np.ndarray)) and item.shape for item in items[first:]):
        return False
    scope = state.current()
    if scope is None or nesting.thread.level == nesting.UNGUARDED or scope.policy.disables(guard.names):
        return False
    return any(map(scope.policy.guards_device, devices)) and _is_broken()


def repaired(op: str, launch: Launch, width: Callable[[Any], int]) -> Launch:
    """`launch` reads or writes a subscript, and `width` says along how many dimensions an item selects."""

    def run(x: Tensor, key: Sequence[Any], *value: Any) -> Any:
        line = location.locate().user
        what = "Paddle misplaces an index that follows None, so the new axis is added first"
        events.record("rewrite", op, line, lambda: f"{op}: {what} (at {line})", setting=f"SAFEOPS_DISABLE={op}")
        plain = tuple(slice(None) if item is None else item for item in key)
        dims = len(x.shape) + sum(item is None for item in key)
        wide = x.unsqueeze([dim for at, dim, _ in subscripts.placed(plain, dims, width) if key[at] is None])
        if not value:
            return launch(wide, plain)
        wide = wide.clone()  # a write by index through a view corrupts the heap in 3.3
        launch(wide, plain, *value)
        return launch(x, ..., wide.reshape(x.shape))

    return run
