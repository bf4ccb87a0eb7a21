"""Faults that wait for a checkpoint, in `defer` and `skip` mode."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
import traceback
from typing import TYPE_CHECKING, Any, Callable

from safeops._core import catalog, console, findings, nesting, summary
from safeops._core.arguments import Call, Copier
from safeops._core.errors import SafeOpsError
from safeops._core.flags import Flags

if TYPE_CHECKING:
    from safeops._core.backend import Backend
    from safeops._core.rules import Bound

_order = itertools.count()


class Ledger:
    """The first fault that the host has seen, and the checks that wait on devices."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.RLock()
        self._held: list[tuple[int, SafeOpsError]] = []
        self._flags: dict[Backend, Flags] = {}
        self._calls: dict[int, Call] = {}  # those with copies for a dump, by their order
        self.copier = Copier()

    def __bool__(self) -> bool:
        return bool(self._held or self._flags)

    def hold(self, error: SafeOpsError) -> None:
        with self._lock:
            if not self._held:
                self._held.append((next(_order), error))

    def flag(self, backend: Backend, site: findings.Site, bound: Bound, row: Any, call: Call | None = None) -> None:
        assert backend.rows is not None
        with self._lock:
            if backend not in self._flags:
                self._flags[backend] = Flags(backend.rows)
            order, settings = next(_order), call.settings if call else None
            self._flags[backend].add(order, site, bound, backend.is_floating(bound.values), row, settings)
            if call and call.checked:
                self._calls[order] = call

    def take(self) -> SafeOpsError | None:
        """Empty the ledger and return its first fault. It syncs only if checks wait, and never in a capture."""
        if not self:
            return None
        with self._lock:
            for backend, flags in self._flags.items():
                if not all(backend.may_sync(catalog.device_type(device)) for device in flags.devices()):
                    return None
            faults, self._held = self._held, []
            waiting, self._flags = self._flags, {}
            calls, self._calls, self.copier = self._calls, {}, Copier()
        with nesting.at_level(nesting.CHECKED):
            broken = [entry for flags in waiting.values() for entry in flags.read()]
        for order, site, finding, settings in sorted(broken, key=lambda entry: entry[0]):
            error = findings.report(site, finding, calls.get(order) or Call(settings))
            if error is not None:
                faults.append((order, error))
        return min(faults, key=lambda fault: fault[0])[1] if faults else None


deferred = Ledger()
"""What `defer` recorded outside any scope of its own."""
votes = Ledger()
"""What `skip` recorded; the next optimizer step reads it."""
sources: list[Callable[[], SafeOpsError | None]] = []
"""More places for each checkpoint to look, such as a counter that a compiled graph bumps."""


def take(*ledgers: Ledger) -> SafeOpsError | None:
    """Empty the ledgers and the sources, and return the first fault."""
    faults = [*(ledger.take() for ledger in ledgers), *(source() for source in sources)]
    return next((fault for fault in faults if fault is not None), None)


class _FailureStatus:
    """Ends the process with status 1 when the interpreter clears `sys`, which is its last step.

    An exit handler cannot set the status, and leaving from one would skip the others and lose unflushed files.
    """

    def __del__(self, leave: Callable[[int], None] = os._exit) -> None:
        leave(1)


def check_at_exit(in_worker: bool = False) -> None:
    """The last checkpoint, then the summary. A forked worker never clears `sys`, so it leaves at once."""
    try:
        fault = take(deferred, votes)
        if fault is not None:
            shown = "".join(traceback.format_exception(type(fault), fault, None)).rstrip()
            console.say(f"safeops: a fault was still pending at exit:\n{shown}")
    finally:
        summary.end_run()
    if fault is None:
        return
    if in_worker:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be absent, full or closed
            sys.stdout.flush()
        os._exit(1)
    sys._safeops_status = _FailureStatus()  # type: ignore[attr-defined]
