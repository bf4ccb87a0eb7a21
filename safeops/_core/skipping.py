"""`skip` mode's decision at an optimizer step."""

from __future__ import annotations

import json

from safeops._core import errors, events, location, pending
from safeops._core.errors import BadInputError, SafeOpsError
from safeops._core.policy import Policy

_ON_RANK = "\n  The bad input was on rank"


class Streak:
    """The bad steps since the last good one."""

    length = 0
    first: SafeOpsError | None = None


streak = Streak()


class Verdict:
    """One process's decision on a step, shared by the optimizers that follow the same backward pass."""

    def __init__(self) -> None:
        self._voters: set[int] = set()
        self._dropped = False

    def expire(self) -> None:
        """A new backward pass needs a new decision."""
        self._voters.clear()

    def drops(self, optimizer: object, policy: Policy) -> bool:
        """Whether `optimizer` must drop this step. Raises once too many in a row were bad."""
        if not self._voters or id(optimizer) in self._voters or pending.votes:
            self._voters, self._dropped = {id(optimizer)}, True  # also if the decision is an error
            self._dropped = settle(policy, pending.votes.take())
        self._voters.add(id(optimizer))
        return self._dropped


def settle(policy: Policy, fault: SafeOpsError | None, streak: Streak = streak) -> bool:
    """Count a step whose fault, if it had one, is known. True means drop it.

    The step that makes the streak `max_skips` long is dropped like the others, and then raises the first one's fault.
    """
    if fault is None:
        streak.length, streak.first = 0, None
        return False
    streak.length += 1
    first = streak.first = streak.first or fault
    events.record(
        "skip",
        getattr(fault, "op", None) or "step",
        location.locate().user,
        lambda: f"dropped a step: {fault}",
        setting="SAFEOPS_MODE",
        error=fault,
        settings=policy.settings,
    )
    if streak.length >= policy.settings.max_skips:
        count = "1 step was" if streak.length == 1 else f"{streak.length} steps in a row were"
        errors.add_line(first, f"{count} bad (SAFEOPS_MAX_SKIPS).")
        streak.length, streak.first = 0, None
        raise first
    return True


def undroppable(fault: SafeOpsError, reason: str) -> SafeOpsError:
    """`fault`, ready to raise, with the reason why its step cannot be dropped."""
    errors.add_line(fault, f"Mode skip cannot drop this step: {reason}.")
    return fault


def encode(fault: SafeOpsError) -> str:
    """A fault as text for the other ranks, who should not have to unpickle anything."""
    attributes = {name: value for name, value in vars(fault).items() if name in BadInputError.__annotations__}
    return json.dumps([type(fault).__name__, str(fault), attributes], default=str)


def decode(text: str, rank: int) -> SafeOpsError:
    kind, message, attributes = json.loads(text)
    attributes = {name: tuple(value) if isinstance(value, list) else value for name, value in attributes.items()}
    if _ON_RANK not in message:  # a fault is voted on again if a later step reuses its forward pass
        message += f"{_ON_RANK} {rank}."
    fault: SafeOpsError = getattr(errors, kind)(message, **attributes)
    return fault
