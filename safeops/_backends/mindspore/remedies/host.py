"""The `cpu` remedy. A primitive that is told to run on the CPU keeps its gradient; a trip through NumPy does not."""

from __future__ import annotations

import copy
import threading
from typing import Any, Callable


class _Thread(threading.local):
    active = False


thread = _Thread()
_pinned: dict[tuple[type, str], Any] = {}


def pinned(primitive: Any) -> Any:
    """A copy that runs on the CPU. The original is shared by all callers, so it must stay as it is."""
    key = (type(primitive), repr(primitive.init_attrs))
    if key not in _pinned:
        _pinned[key] = copy.deepcopy(primitive).set_device("CPU")
    return _pinned[key]


def run(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `function` with each guarded primitive inside it pinned to the CPU."""
    outer, thread.active = thread.active, True
    try:
        return function(*args, **kwargs)
    finally:
        thread.active = outer
