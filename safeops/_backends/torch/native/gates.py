"""Put the library's gate in front of each Python kernel that checks."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable

import torch

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import STRICTER_GRADIENT
from safeops._backends.torch.intercept import checked, declared, dispatcher, mechanism
from safeops._backends.torch.native import answers, interpreter
from safeops._backends.torch.native.library import GateLibrary, NativeError, first_line
from safeops._backends.torch.native.records import RECORDS
from safeops._core.checks.guards import Guard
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
    _raise_for("safeops::screened", library.define_screened())
    RECORDS.library, RECORDS.failure = library, None
    launch = internals.redispatcher(torch.ops.safeops.screened.default)
    declared.native_screen = functools.partial(_screen, launch, internals.KeySet(internals.Key.BackendSelect))
    declared.on_new_kernels.append(cover)


def _screen(launch: Callable[..., Sequence[Any]], keys: Any, guard: Guard, values: Sequence[Any]) -> Sequence[Any]:
    """`values` are tensors, integers and None."""
    text = f"#{id(guard)}"
    answers.declared_guards[text] = guard
    tensors = [None if type(value) is int else value for value in values]
    return launch(keys, tensors, [value if type(value) is int else None for value in values], text)


def cover() -> None:
    """Install a gate for each op that lacks one. torchvision registers its ops after torch does."""
    kernels = mechanism.chosen()
    assert isinstance(kernels, dispatcher.Kernels)
    while kernels.ungated:
        op, key, guard = kernels.ungated.pop()
        _add(op, key, None if guard.checks is None else guard)
    while checked.ungated:
        _add(checked.ungated.pop(), "BackendSelect", None)
    while declared.ungated:
        each, key = declared.ungated.pop(0)
        _add(each.op, key, each.usual, each.if_saved)


def _add(op: Any, key: str, *guards: object) -> None:
    """A declared op has two guards."""
    assert RECORDS.library is not None
    name, _, overload = op.name().partition(".")
    add = RECORDS.library.add_gate if len(guards) == 1 else RECORDS.library.add_declared_gate
    _raise_for(name, add(name.encode(), overload.encode(), key.encode(), *guards))


def _raise_for(name: str, problem: bytes | None) -> None:
    if problem is not None:
        raise NativeError(f"torch refused the gate of {name} ({first_line(problem)!r})")
