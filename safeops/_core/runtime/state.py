"""All that is mutable in safeops, but for what belongs to one thread or task."""

from __future__ import annotations

import contextlib
import enum
import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Callable, NamedTuple, Protocol

from safeops._core import settings
from safeops._core.backend import Backend
from safeops._core.errors import ConfigError, SafeOpsError
from safeops._core.evidence.causes import Explainer
from safeops._core.evidence.history import History
from safeops._core.identity import ByIdentity
from safeops._core.policy.policy import Policy
from safeops._core.runtime import owners
from safeops._core.runtime.decisions import Decisions
from safeops._core.runtime.ledger import Ledger, LedgerGroup
from safeops._core.runtime.location import Line
from safeops._core.runtime.modes import MODES, Mode
from safeops._core.runtime.records import Waiting
from safeops._core.runtime.signals import ACTIVE, GENERATION, NEWS, TAINTED, Unread, signals
from safeops._core.runtime.sites import Fault, Sites


class Rehearsal(enum.IntEnum):
    """Whether a scan is running steps. It expects their faults, so those are no events."""

    NONE = 0
    SILENT = 1
    EXPLAINED = 2  # their causes are still looked into


class Scope(NamedTuple):
    policy: Policy
    group: LedgerGroup  # where its faults wait
    checks: bool = True
    in_loss: bool = False
    training: bool = False  # inside a loss that feeds an optimizer, even where it turns gradients off


innermost: ContextVar[Scope | None] = ContextVar("safeops_scope", default=None)
"""Whoever sets or resets it must then call `state.note_new_caller`."""


class Training(Protocol):
    """A framework's optimizer steps, as `steps.Steps` has them."""

    def step_follows(self, inputs: Any = None) -> bool: ...

    def before_write(self, tensor: Any, op: str, mode: Mode) -> str | None: ...

    def note_result(self, result: Any) -> None: ...

    def weight_addresses(self) -> set[int]: ...

    def why_no_vote(self) -> str | None: ...

    def discard_gradients(self, fault: SafeOpsError) -> None: ...

    def trust_gradients(self) -> None: ...

    def follow_policy(self) -> None: ...


class NativeRecords(Protocol):
    """Holds the fault records that are outside Python, as those of torch's native checks are."""

    def insist(self) -> None:
        """Raise a ConfigError if it has failed."""

    def add(self, ledger: Ledger, checks: Sequence[Waiting], tensors: Sequence[Any]) -> bool:
        """As `Record.add`. False if the portable record must take these."""

    def captures(self, device: str) -> bool:
        """Whether the graph that is being captured on this device carries checks."""

    def capture(self, checks: Sequence[Waiting], tensors: Sequence[Any]) -> bool:
        """As `add`, for each replay of that graph."""

    def devices(self, ledger: Ledger) -> list[str]: ...

    def shows_fault(self, ledger: Ledger, device: str) -> bool | None:
        """Whether a fault has already arrived from that device. None if that cannot be told without a wait."""

    def faults(self, ledger: Ledger, device: str) -> list[Fault]:
        """Wait for the ledger's checks on one of its devices, and empty that record."""


class Debugger(Protocol):
    """What debug mode does around a call, as the module `watching` has it."""

    def settle(self, backend: Backend, op: str, device: str) -> None: ...

    def watch(self, *call: Any) -> Any: ...


class Tracer(Protocol):
    """What decorators do while a compiler traces them. These methods are traced too."""

    def enter(self, options: str) -> bool:
        """False if the graph is to hold nothing of ours. Otherwise `leave` follows."""

    def leave(self, options: str) -> None: ...

    def note_block(self) -> None:
        """A `with` block, whose options a graph cannot carry."""

    def backend_of(self, value: object) -> Backend | None: ...

    def check(self, options: str, bounds: Any, inputs: Any) -> Any:
        """Returns the inputs to go on with."""


def _alive(policies: weakref.WeakValueDictionary[Any, Policy]) -> list[Policy]:
    """Unlike `values`, this is safe while another thread adds one."""
    return [policy for reference in policies.valuerefs() if (policy := reference()) is not None]


class State:
    def __init__(self) -> None:
        # What is installed, which is never undone.
        self.status: dict[tuple[str, str], str | None] = {}
        """By (framework, op): None if its guard is installed, else why it is not."""
        self.backends: list[Backend] = []
        self.training: dict[str, Training] = {}
        self.native_records: dict[str, NativeRecords] = {}
        self.tracers: list[Tracer] = []
        self.sources: list[Callable[[], SafeOpsError | None]] = []
        """More places for each sync point to look, such as a counter that a compiled graph bumps."""
        self.on_new_policy: list[Callable[[Policy], None]] = []
        """Called with each policy, other than `off`, before it comes into force."""
        self.explainers: list[Explainer] = []
        self.on_trace_change: list[Callable[[], None]] = []
        """Called on a thread when it may have to start or stop tracing."""
        self.on_waiting_check: list[Callable[[int, Any], None]] = []
        """Called with the order and the bound of each check that Python leaves on a device, if its policy traces."""
        self.debugger: Debugger  # set before any policy that watches kernels comes into force
        self.rehearsal = Rehearsal.NONE
        self.sites = Sites()
        self.clock: Iterator[int] = itertools.count()
        """Numbers the checks that wait, so that the first fault wins."""
        # Native code replaces these two when it is loaded.
        self.note_new_caller: Callable[[], None] = lambda: None
        """Call it when this thread has entered or left a scope, or has begun to work for another owner."""
        self.deliver_news: Callable[[set[Ledger]], None] = lambda busy: None
        self.plans: dict[Any, Any] = {}
        self.open_scopes = 0  # on all threads

        self.reset()

    def reset(self) -> None:
        """As in a new process, but for what is installed."""
        # What has happened. The user may still ask for it after `disable`.
        self.history = History()
        self.decisions = Decisions()
        self.step = 0  # the optimizer hooks count it
        self.rank: int | None = None  # if a backend knows better than the launcher's variables
        self.ledger_groups = {mode: LedgerGroup(mode) for mode in MODES.values()}
        """The process's own, for each mode. A scope in `skip` uses these too, since its faults wait past its end."""
        self._busy: set[Ledger] = set()
        self.deliver_news(set())
        self.unread: set[Ledger] = Unread()
        """The ledgers with a portable record, which the native gate cannot look into."""
        self.callers: ByIdentity[Any, None] = ByIdentity()
        """The owners that have left a check waiting, now or earlier."""
        self.trainers: ByIdentity[Any, Callable[[], Any]] = ByIdentity()
        """For each optimizer, a weak reference to the owner of its latest step."""
        self.replacements: dict[int, Any] = {}
        """The replaced arguments of the forward pass, which its gradients use again."""
        self.late = False
        """Compiled code or a captured graph runs on a GPU, so a fault may wait even in `raise`."""
        self.adopt_launches: Callable[[bool], None] | None = None
        """Set once a graph carries checks. It gives the caller the faults of graphs that were launched unseen.

        Its argument is whether the caller is about to wait for the device, and so can wait for them too.
        """
        self.switch_off()

    @property
    def busy(self) -> set[Ledger]:
        """The ledgers that hold anything."""
        if signals[NEWS]:
            self.deliver_news(self._busy)
        return self._busy

    @property
    def tainted(self) -> bool:
        """An argument has been bad, and autograd may still hold it."""
        return bool(signals[TAINTED])

    @tainted.setter
    def tainted(self, value: bool) -> None:
        signals[TAINTED] = value

    def note_change(self) -> None:
        """Have native code drop the answers that it has kept. Call it after the change."""
        signals[GENERATION] += 1

    def drop_plans(self) -> None:
        """Call it after a change in what is in force."""
        _alive_until_then, self.plans = self.plans, {}  # native code knows a policy by its address
        self.note_change()

    def disown(self) -> None:
        """A forked child answers only for its own faults and events."""
        for group in {*self.ledger_groups.values(), *(ledger.group for ledger in self.busy)}:
            group.ledgers.clear()
        self.history, self._busy, self.unread = History(), set(), Unread()
        self.decisions = Decisions()
        self.note_change()
        self.notes.clear()

    def switch_off(self) -> None:
        # What is in force.
        self.process: Scope | None = None
        self.outside: Scope | None = None  # for code in no scope: the process's, else remedies alone
        self.backward: Scope | None = None  # for hooks and recomputation, while a backward pass runs
        self.backward_owner: Any = None  # whose their faults are; None if they must raise at once
        self.passes: list[tuple[Scope | None, Any]] = []  # those two, for each backward pass that is running
        self.lingering: list[Policy] = []  # every scope's policy so far, latest first
        self.declared_skip: Policy | None = None  # of a scope, which need not have been entered yet
        self.policies: weakref.WeakValueDictionary[Any, Policy] = weakref.WeakValueDictionary()
        self.kept: list[Policy] = []  # those that are not `is_passing`; a server may make the others without end
        self.reporting: weakref.WeakValueDictionary[int, Policy] = weakref.WeakValueDictionary()
        """The passing ones that have been entered, by their `id`."""
        self.latest: weakref.WeakKeyDictionary[Any, Policy] = weakref.WeakKeyDictionary()
        """Each owner's latest passing policy, whose backward pass and step may still be to come."""
        self.waits = False  # a fault may be pending at an optimizer step
        self.last_sound: dict[str, tuple[str, Line]] = {}
        """For debug mode: by device type, the latest op around which a wait succeeded."""
        self.tainted = False
        self.feeding_threads: set[int] = set()  # those that have left a fault waiting, or called a model in `skip`
        self.notes: dict[object, Any] = {}
        """What subscribers keep for as long as these settings are in force in this process."""
        self.drop_plans()
        # A fault that waits, or that a graph has yet to find, still raises at the host's next read.
        signals[ACTIVE] = bool(self.adopt_launches) + len(self.busy) + self.open_scopes

    def scope_policies(self) -> list[Policy]:
        return _alive(self.policies)

    def current(self) -> Scope | None:
        return innermost.get() or self.outside

    def owner(self) -> Any:
        """Whose a fault is that this thread causes or looks for now. None if that cannot be told."""
        if any(backend.in_backward() for backend in self.backends):  # it may run on a thread of the framework's
            return self.backward_owner
        return owners.running()

    def caller(self) -> Any:
        """The owner, or the running thread or task where that cannot be told."""
        return self.owner() or owners.running()

    def skip_policy(self) -> Policy | None:
        """The `skip` policy that optimizer steps obey. Its scope may have ended, or not yet begun."""
        for scope in (innermost.get(), self.process):
            if scope is not None and scope.policy.mode.votes:
                return scope.policy
        return next((policy for policy in self.lingering if policy.mode.votes), self.declared_skip)

    def settings_in_force(self) -> list[settings.Settings]:
        """Outside every scope, an event may come from any scope's backward pass or optimizer step."""
        scope = innermost.get()
        if scope is not None:
            return [scope.policy.settings]
        found = [policy.settings for policy in (*_alive(self.reporting), *self.lingering)]
        if self.process is not None:
            found.append(self.process.policy.settings)
        elif not found:  # `safeops.ops` works without `enable`
            with contextlib.suppress(ConfigError):
                found.append(settings.from_environment())
        return found


state = State()
