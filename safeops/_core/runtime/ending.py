"""The end of a process: the last sync point, and the summary."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import traceback
from typing import Callable

from safeops._core.evidence import console, summary
from safeops._core.evidence.history import History
from safeops._core.runtime import sync_points
from safeops._core.runtime.decisions import Decisions
from safeops._core.runtime.state import state


class _FailureStatus:
    """Ends the process with status 1 when the interpreter clears `sys`, which is its last step.

    An exit handler cannot set the status, and leaving from one would skip the others and lose unflushed files.
    """

    def __del__(self, leave: Callable[[int], None] = os._exit) -> None:
        leave(1)


def _end(in_worker: bool = False) -> None:
    """The last sync point, then the summary. A forked worker never clears `sys`, so it leaves at once."""
    try:
        for ledger in list(state.busy):
            ledger.owed = None  # it has already stopped a step
        fault = sync_points.take(list(state.busy))
        if fault is not None:
            shown = "".join(traceback.format_exception(type(fault), fault, None)).rstrip()
            console.say(f"safeops: a fault was still pending at exit:\n{shown}")
    finally:
        summary.end_run()
    complaint, state.decisions = state.decisions.complaint(), Decisions()
    if complaint is not None:
        console.say(complaint)
    elif fault is None:
        return
    if in_worker:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be absent, full or closed
            sys.stdout.flush()
        os._exit(1)
    sys._safeops_status = _FailureStatus()  # type: ignore[attr-defined]


def _after_fork() -> None:
    state.disown()
    _watch_workers()


def _watch_workers() -> None:
    """A forked `multiprocessing` worker runs no exit handlers, only finalizers, which it clears as it starts."""
    util = sys.modules.get("multiprocessing.util")
    if util is not None:
        util.register_after_fork(_watch_workers, lambda _: _watch_this_worker())


def _watch_this_worker() -> None:
    sys.modules["multiprocessing.util"].Finalize(None, _end_worker, exitpriority=-100)


def _end_worker() -> None:
    _end(in_worker=True)
    state.history = History()  # a spawned worker runs the exit handlers as well, and one summary is enough


@functools.cache
def watch() -> None:
    """See to it that this process, and each of its workers, ends that way."""
    atexit.register(_end)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)
    _watch_workers()  # a fork server's child imports the script after the fork, but before it starts
    if "multiprocessing.util" in sys.modules and sys.modules["multiprocessing"].parent_process() is not None:
        _watch_this_worker()
