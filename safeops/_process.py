"""Switch the whole process on and off, and join the core to the backends."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from typing import TYPE_CHECKING

from safeops import _backends
from safeops._core import arguments, pending, scopes, settings
from safeops._core import events as _events
from safeops._core.errors import ConfigError
from safeops._core.policy import Policy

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
    """Read the deferred checks now, and raise the first fault."""
    scopes.check()


def events() -> list[_events.Event]:
    """What safeops has done in this process: one item per kind, op and call site, oldest first."""
    return _events.snapshot()


def _after_fork() -> None:
    """A child answers for its own faults and events only."""
    pending.deferred.clear()
    pending.votes.clear()
    _events.clear()
    _watch_workers()


def _watch_workers() -> None:
    """A forked `multiprocessing` worker runs no exit handlers, only finalizers, which it clears as it starts."""
    util = sys.modules.get("multiprocessing.util")
    if util is not None:
        util.register_after_fork(_watch_workers, lambda _: _watch_this_worker())


def _watch_this_worker() -> None:
    sys.modules["multiprocessing.util"].Finalize(None, _end_worker, exitpriority=-100)


def _end_worker() -> None:
    pending.check_at_exit(in_worker=True)
    _events.clear()  # a spawned worker runs the exit handlers as well, and one summary is enough


@functools.cache
def _watch_process() -> None:
    atexit.register(pending.check_at_exit)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)
    _watch_workers()  # a fork server's child imports the script after the fork, but before it starts
    if "multiprocessing.util" in sys.modules and sys.modules["multiprocessing"].parent_process() is not None:
        _watch_this_worker()


def _settings_in_force() -> list[settings.Settings]:
    """Outside every scope, an event may come from any scope's backward pass or optimizer step."""
    scope, state = scopes.innermost.get(), scopes.state
    if scope is not None:
        return [scope.policy.settings]
    found = [policy.settings for policy in state.lingering]
    if state.process is not None:
        found.append(state.process.policy.settings)
    elif not found:  # `safeops.ops` works without `enable`
        _watch_process()
        with contextlib.suppress(ConfigError):
            found.append(settings.from_environment())
    return found


def _activate(policy: Policy) -> None:
    _backends.activate(policy)
    _watch_process()


scopes.on_new_policy.append(_activate)
_events.in_force = _settings_in_force
arguments.backend_of = _backends.backend_of
