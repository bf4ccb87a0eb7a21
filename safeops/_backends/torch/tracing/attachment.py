"""Keep the tracer on each thread for as long as a policy asks for it. torch has a stack of modes for each thread."""

from __future__ import annotations

import threading
from typing import Any, Callable

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.tracing.tracer import NanTracer, traces_process
from safeops._core import patching
from safeops._core.runtime import nesting
from safeops._core.runtime.state import state


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tracer = NanTracer()


_thread = _Thread()


def _attach(wanted: bool) -> None:
    """It goes to the bottom, so that the user's own modes still leave in the order in which they came."""
    modes = internals.dispatch_modes()
    others = [mode for mode in modes if not isinstance(mode, NanTracer)]
    if wanted != (len(others) < len(modes)):
        internals.set_dispatch_modes([_thread.tracer, *others] if wanted else others)


def follow_policy() -> None:
    tracer = _thread.tracer
    tracer.in_scope = nesting.thread.traced_scopes > 0
    wanted = tracer.in_scope or traces_process()
    if wanted or not BACKEND.in_backward():  # autograd lends the caller's modes to its threads, and takes them back
        _attach(wanted)


def _run_thread(original: Callable[..., Any], thread: threading.Thread) -> Any:
    if not traces_process():
        return original(thread)
    _attach(True)
    try:
        return original(thread)
    finally:
        _attach(False)


def install() -> None:
    patching.wrap(threading.Thread, internals.THREAD_BODY, _run_thread)
    state.on_trace_change.append(follow_policy)
    follow_policy()  # torch may be imported long after the policy came into force
