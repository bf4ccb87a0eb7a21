"""In IPython, and so in a notebook, the end of each cell is a sync point."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Callable

from safeops._core import patching
from safeops._core.errors import SafeOpsError
from safeops._core.runtime import sync_points
from safeops._core.runtime.state import state


@functools.cache
def watch() -> None:
    """Join the shell that is running, and any that starts later. This does not import IPython."""
    import wrapt

    wrapt.register_post_import_hook(_on_import, "IPython.core.interactiveshell")


def _on_import(module: ModuleType) -> None:
    shells = module.InteractiveShell
    patching.wrap(shells, "init_events", _init_events)
    if shells.initialized():
        _join(shells.instance())


def _init_events(original: Callable[[Any], None], shell: Any) -> None:
    original(shell)
    _join(shell)


def _join(shell: Any) -> None:
    shell.events.register("post_run_cell", functools.partial(_end_cell, shell))


def _end_cell(shell: Any, result: Any) -> None:
    """Fail the cell, so that "Run all" stops there. An error that is raised from here would only be printed."""
    # A cell that awaits runs in a task of its own, which has ended by now. What still runs keeps its faults.
    ended = [ledger for ledger in list(state.busy) if ledger.is_orphaned() and not ledger.group.mode.votes]
    try:
        sync_points.refuse(sync_points.take({*sync_points.pending(), *ended}))
    except SafeOpsError as fault:
        # The message names the user's line, and our own frames would only bury it.
        shell.showtraceback((type(fault), fault.with_traceback(None), None))
        shell.last_execution_succeeded = False
        if result is not None and result.success:
            result.error_in_exec = fault
