"""Switch the whole process on and off, and join the core to the backends."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from typing import TYPE_CHECKING

from safeops import _backends
from safeops._core import events as _events
from safeops._core import pending, scopes, settings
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
    util = sys.modules.get("multiprocessing.util")
    if util is not None:  # its workers run no exit handlers, and clear their finalizers as they start
        util.register_after_fork(
            _after_fork, lambda _: util.Finalize(None, pending.check_at_exit, (True,), exitpriority=-100)
        )


@functools.cache
def _watch_process() -> None:
    atexit.register(pending.check_at_exit)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


def _activate(policy: Policy) -> None:
    _backends.activate(policy)
    _watch_process()


scopes.on_new_policy.append(_activate)
