"""Faults that wait for a checkpoint, in `defer` and `skip` mode."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import traceback
from typing import TYPE_CHECKING, Any, Callable

from safeops._core import catalog, findings, nesting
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

    def __bool__(self) -> bool:
        return bool(self._held or self._flags)

    def hold(self, error: SafeOpsError) -> None:
        with self._lock:
            if not self._held:
                self._held.append((next(_order), error))

    def flag(self, backend: Backend, site: findings.Site, bound: Bound, row: Any) -> None:
        assert backend.rows is not None
        with self._lock:
            if backend not in self._flags:
                self._flags[backend] = Flags(backend.rows)
            self._flags[backend].add(next(_order), site, bound, backend.is_floating(bound.values), row)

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
        with nesting.at_level(nesting.CHECKED):
            broken = [entry for flags in waiting.values() for entry in flags.read()]
        for order, site, finding in sorted(broken, key=lambda entry: entry[0]):
            error = findings.report(site, finding)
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
    """The last checkpoint. A forked `multiprocessing` worker never clears `sys`, so it leaves at once."""
    fault = take(deferred, votes)
    if fault is None:
        return
    print("safeops: a fault was still pending at exit:", file=sys.stderr)
    traceback.print_exception(type(fault), fault, None)
    if in_worker:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    sys._safeops_status = _FailureStatus()  # type: ignore[attr-defined]
