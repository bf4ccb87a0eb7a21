"""The faults that wait for a sync point, kept apart for each owner."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from typing import Any, Callable

from safeops._core.backend import Backend
from safeops._core.errors import SafeOpsError
from safeops._core.evidence.arguments import Copier, Inputs
from safeops._core.runtime.modes import Mode
from safeops._core.runtime.records import Record
from safeops._core.runtime.sites import Fault

_numbers = itertools.count()


class Ledger:
    """The first fault that the host has seen, and a record for each device. The native gate keeps its own records."""

    def __init__(self, group: LedgerGroup, owner: Callable[[], Any]) -> None:
        self.group, self.owner = group, owner  # the owner is held weakly
        self.thread = getattr(owner(), "thread", threading.get_ident())  # a task does not say where it runs
        self.number = next(_numbers)
        """The number that identifies this ledger in C++."""
        self.lock = threading.RLock()
        self.held: tuple[int, SafeOpsError] | None = None  # with its order
        self.unseen: SafeOpsError | None = None
        """A fault that no read by another owner has raised yet."""
        self.owed: tuple[int, SafeOpsError] | None = None
        """A fault that someone else has answered for. It waits for this ledger's owner alone."""
        self.undos: dict[int, Callable[[], None]] = {}
        """If a check fails, these take back what was changed while it waited. By the `id` of what each restores."""
        self.clear()

    def clear(self) -> None:
        """Forget the checks. The faults that they found stay."""
        self.records: dict[tuple[Backend, str], Record] = {}
        self.inputs: dict[int, Inputs] = {}  # copies for a dump, by the order of their check
        self.confirmations: dict[int, Callable[[], Fault | None]] = {}  # these find the fault that a check hints at
        self.policies: set[object] = set()  # the sites of a scope's checks last only as long as its policy
        self.copier = Copier()
        self.is_on_its_way = False  # a result is being copied to the host, and nobody has waited for its checks

    def is_orphaned(self) -> bool:
        owner = self.owner()
        return owner is None or bool(owner.done())


class LedgerGroup:
    """The ledgers of one scope, or of the process: one for each owner that has recorded in it."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.ledgers: dict[int, Ledger] = {}  # by the `id` of the owner

    def ledger(self, owner: Any) -> Ledger:
        key = id(owner)
        if key not in self.ledgers:
            self.ledgers[key] = Ledger(self, weakref.ref(owner, functools.partial(self.ledgers.pop, key)))
        return self.ledgers[key]
