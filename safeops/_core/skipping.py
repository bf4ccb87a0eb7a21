"""`skip` mode's decision at an optimizer step."""

from __future__ import annotations

from safeops._core import events, location, pending
from safeops._core.errors import SafeOpsError
from safeops._core.policy import Policy


class _Streak:
    length = 0
    first: SafeOpsError | None = None


streak = _Streak()


def should_drop(policy: Policy) -> bool:
    """Whether to drop this optimizer step, in a single process. Raises once too many in a row were bad."""
    return settle(policy, pending.votes.take())


def settle(policy: Policy, fault: SafeOpsError | None) -> bool:
    """Count a step whose fault, if it had one, is known. True means drop it."""
    if fault is None:
        streak.length, streak.first = 0, None
        return False
    streak.length += 1
    first = streak.first = streak.first or fault
    if streak.length >= max(policy.settings.max_skips, 1):
        first.args = (f"{first}\n  {streak.length} steps in a row were bad (SAFEOPS_MAX_SKIPS).",)
        streak.length, streak.first = 0, None
        raise first
    op = getattr(fault, "op", None) or "step"
    events.record("skip", op, location.locate().user, lambda: f"dropped a step: {fault}", setting="SAFEOPS_MODE")
    return True
