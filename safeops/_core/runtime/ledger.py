"""One owner's faults that wait for a checkpoint."""

from __future__ import annotations

import itertools
import threading

from safeops._core.backend import Backend
from safeops._core.errors import SafeOpsError
from safeops._core.evidence.arguments import Copier, Inputs
from safeops._core.runtime.records import Record

_numbers = itertools.count()


class Ledger:
    """The first fault that the host has seen, and a record for each device. The native gate keeps its own records."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        """By which the native gate knows it."""
        self.lock = threading.RLock()
        self.clear()

    def clear(self) -> None:
        self.held: tuple[int, SafeOpsError] | None = None  # with its order
        self.records: dict[tuple[Backend, str], Record] = {}
        self.inputs: dict[int, Inputs] = {}  # copies for a dump, by the order of their check
        self.copier = Copier()
