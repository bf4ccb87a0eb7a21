"""Put the library's gate in front of each Python kernel that checks."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

from safeops._backends.torch.adapter import STRICTER_GRADIENT
from safeops._backends.torch.intercept import checked, dispatcher, mechanism
from safeops._backends.torch.native import answers, interpreter
from safeops._backends.torch.native.library import GateLibrary, NativeError, first_line
from safeops._backends.torch.native.records import RECORDS
from safeops._core.runtime import nesting
from safeops._core.runtime.signals import signals
from safeops._core.runtime.state import state


def load(path: Path) -> None:
    """Load the library, and move into it the state that it needs without the GIL."""
    assert interpreter.LAYOUT is not None
    library, layout = GateLibrary(path), (ctypes.c_longlong * len(interpreter.LAYOUT))(*interpreter.LAYOUT)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(signals))  # a thread that ends after Python still writes there
    library.link(answers, signals.buffer_info()[0], layout, next(state.clock), STRICTER_GRADIENT.encode())
    state.clock = iter(library.next_order, None)
    state.deliver_news, state.note_new_caller = library.deliver_news, library.note_new_caller
    for name in ("level", "learning"):
        value = getattr(nesting.thread, name)
        setattr(type(nesting.thread), name, property(getattr(library, name), getattr(library, f"set_{name}")))
        setattr(nesting.thread, name, value)
    RECORDS.library, RECORDS.failure = library, None


def cover() -> None:
    """Install a gate for each op that lacks one. torchvision registers its ops after torch does."""
    kernels = mechanism.chosen()
    assert isinstance(kernels, dispatcher.Kernels)
    while kernels.ungated:
        op, key, guard = kernels.ungated.pop()
        _add(op, key, None if guard.checks is None else guard)
    while checked.ungated:
        _add(checked.ungated.pop(), "BackendSelect", None)


def _add(op: Any, key: str, guard: object) -> None:
    assert RECORDS.library is not None
    name, _, overload = op.name().partition(".")
    problem = RECORDS.library.add_gate(name.encode(), overload.encode(), key.encode(), guard)
    if problem is not None:
        raise NativeError(f"torch refused the gate of {name} ({first_line(problem)!r})")
