"""Switch the whole process on and off, and join the core to the backends."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, cast

from safeops import _backends, _notebook
from safeops._core import settings
from safeops._core.evidence import console
from safeops._core.evidence import events as _events
from safeops._core.evidence.history import Event
from safeops._core.policy.policy import Policy
from safeops._core.runtime import ending, scopes, sync_points, workers
from safeops._core.runtime.state import Debugger, state

if TYPE_CHECKING:
    from typing_extensions import Unpack


def enable(**options: Unpack[settings.Options]) -> None:
    """Guard the whole process, in every framework that is or will be imported.

    The keywords mirror the `SAFEOPS_` variables and beat them, except that `SAFEOPS_MODE=off` beats all.
    A second call replaces the first one's settings. Make the first call before other threads run torch.
    """
    scopes.enable(settings.parse_options(options))


def disable() -> None:
    """Stop guarding the process, and end the remedies that scopes left on. Pending faults stay pending."""
    scopes.disable()
    _events.write_totals()


def check() -> None:
    """Read this thread's or task's waiting checks now, and raise the first fault."""
    sync_points.check()


def step_was_dropped() -> bool:
    """Whether `skip` dropped the latest optimizer step. A thread or task that trains is told about its own."""
    caller, decisions = state.caller(), state.decisions
    dropped = decisions.latest_of.get(caller, False) if caller in sync_points.trainers() else decisions.latest
    return bool(dropped) and state.skip_policy() is not None


def events() -> list[Event]:
    """What safeops has done in this process: one item per kind, op and call site, oldest first."""
    return _events.snapshot()


def _activate(policy: Policy) -> None:
    for doubt in policy.doubts():
        console.notice(doubt, doubt)
    if policy.mode.watches:
        state.debugger = cast(Debugger, importlib.import_module("safeops._causes.kernels.watching"))
    _backends.activate(policy)
    ending.watch()
    _notebook.watch()
    if policy.mode.waits:
        workers.watch_pools()


state.on_new_policy.append(_activate)
