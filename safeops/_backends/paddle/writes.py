"""Make a write with a bad index do nothing, without waiting for the device to say whether the index is bad.

The write goes to a copy of its target, and the device then keeps either that copy or the old values.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from safeops._backends.paddle import tensors
from safeops._core.checks.guards import Launch

_MOST_ELEMENTS = 2**24  # to copy a larger target costs more than to wait
_TYPES = (*tensors.INDEX_TYPES, paddle.float32, paddle.float64)  # those that every device's `where` takes


def can_cancel(target: Tensor) -> bool:
    return ":" in tensors.device(target) and target.dtype in _TYPES and 0 < math.prod(target.shape) <= _MOST_ELEMENTS


def cancel(
    pairs: Sequence[tuple[Any, Any]], launch: Launch, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Launch, tuple[Any, ...], dict[str, Any]]:
    """As `Guard.cancel`."""
    target = args[0]
    if not all(isinstance(given, Tensor) and ":" in tensors.device(given) for given, _ in pairs):
        return lambda *_, **__: target, args, kwargs  # an index on the host is replaced only if it is bad
    valid = functools.reduce(paddle.logical_and, [(given == replaced).all() for given, replaced in pairs])

    @functools.wraps(launch)
    def on_a_copy(target: Tensor, *rest: Any, **keywords: Any) -> Any:
        with tensors.without_autocast():
            copy = target.clone()
        result = launch(copy, *rest, **keywords)
        with tensors.without_autocast():
            # Unlike `copy_`, this keeps gradients and writes through a view.
            target[...] = paddle.where(paddle.broadcast_to(valid, target.shape), copy, target)
        return None if result is None else target

    return on_a_copy, args, kwargs
