"""Work that a thread does for another. Its faults go back with its result."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

from safeops._core import patching
from safeops._core.runtime import owners, sync_points
from safeops._core.runtime.state import state


@contextmanager
def on_behalf() -> Iterator[None]:
    """The caller takes over what is left by the threads that start and end meanwhile."""
    before = set(state.busy)
    try:
        yield
    finally:
        for ledger in set(state.busy) - before:
            if ledger.owner() is None:
                ledger.owner = weakref.ref(owners.running())


@contextmanager
def acting_for(owner: Any) -> Iterator[None]:
    """The caller counts as `owner` meanwhile. With None it stays who it is."""
    if owner is None:
        yield
        return
    outer, owners.thread.principal = owners.thread.principal, owner
    state.note_new_caller()
    try:
        yield
    finally:
        owners.thread.principal = outer
        state.note_new_caller()


def _job(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer, owners.thread.owner = owners.thread.owner, owners.Owner()
    state.note_new_caller()
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        sync_points.refuse(sync_points.first_fault(sync_points.pending()), error)
        raise
    else:
        sync_points.refuse(sync_points.first_fault(sync_points.pending()))
        return result
    finally:
        owners.thread.owner = outer
        state.note_new_caller()


def _submit(submit: Callable[..., Any], pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return submit(pool, functools.partial(_job, function) if state.waits else function, *args, **kwargs)


@functools.cache
def watch_pools() -> None:
    """A pool's thread serves one caller after another, so each job ends with a sync point. `to_thread` uses one too."""
    from concurrent.futures import ThreadPoolExecutor

    patching.wrap(ThreadPoolExecutor, "submit", _submit)
