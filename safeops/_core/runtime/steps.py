"""The protocol of an optimizer step, for every framework: wait for the checks, vote, then step, drop or raise."""

from __future__ import annotations

import json
import weakref
from typing import Any, Callable

from safeops._core import errors
from safeops._core.errors import BadInputError, SafeOpsError
from safeops._core.evidence import events
from safeops._core.policy.policy import Policy
from safeops._core.runtime import checkpoints, location
from safeops._core.runtime.state import state

_ON_RANK = "\n  The bad input was on rank"


class Steps:
    """A backend calls `admit` before each step and `note_backward` at each backward pass, and fills in the rest."""

    alone = True
    """No other rank takes part in a vote, so there can be one whenever a fault waits."""

    def __init__(self) -> None:
        self._voters: weakref.WeakSet[Any] = weakref.WeakSet()  # the optimizers that have had the latest verdict
        self._bad = False  # that verdict
        self._streaks: dict[object, tuple[int, SafeOpsError]] = {}  # the bad steps in a row, and the first's fault
        self.skipping = False

    def admit(self, optimizer: Any, undo: Callable[[], None] | None = None) -> bool:
        """Whether the step may go ahead. It raises what `defer` has recorded, and after too many bad steps.

        The optimizers that follow one backward pass share a vote. `undo` takes back what the step has done so far.
        """
        self.wait(optimizer)
        policy = state.skip_policy()
        if policy is None:
            return True
        fault = None
        if not self._voters or optimizer in self._voters or (self.alone and state.votes in state.busy):
            fault = self.vote(optimizer)
            self._voters, self._bad = weakref.WeakSet(), fault is not None
            self.end(optimizer, dropped=self._bad)
            if fault is None:
                self._streaks.pop(self.model_of(optimizer), None)
        self._voters.add(optimizer)
        if not self.is_spoilt(optimizer) and not self._bad:
            return True
        self.drop(optimizer)
        if undo is not None:
            undo()
        if fault is not None:
            self._count(policy, fault, self.model_of(optimizer))
        return False

    def note_backward(self) -> None:
        """A new backward pass needs a new vote."""
        self._voters.clear()

    def follow_policy(self) -> None:
        """Called whenever what is in force has changed."""
        skipping = state.skip_policy() is not None
        if self.skipping and not skipping:
            self._voters.clear()
            self._streaks.clear()
        self.skipping = skipping

    def _count(self, policy: Policy, fault: SafeOpsError, model: object) -> None:
        """The step that makes a streak `max_skips` long is dropped too, and then raises the first one's fault."""
        length, first = self._streaks.pop(model, (0, fault))
        length += 1
        events.record(
            "skip",
            getattr(fault, "op", None) or "step",
            location.locate().user,
            lambda: f"dropped a step: {fault}",
            setting="SAFEOPS_MODE",
            error=fault,
            settings=policy.settings,
        )
        if length >= policy.settings.max_skips:
            count = "1 step was" if length == 1 else f"{length} steps in a row were"
            errors.add_line(first, f"{count} bad (SAFEOPS_MAX_SKIPS).")
            raise first
        self._streaks[model] = (length, first)

    # What follows is for each backend to fill in.

    def step_follows(self) -> bool:
        """Whether an optimizer step will follow what is running now."""
        return False

    def why_no_vote(self) -> str | None:
        """Why that step cannot be counted on to drop it."""
        return None

    def wait(self, optimizer: Any) -> None:
        """The checkpoint. With `skip` switched off, nothing else would read what it recorded."""
        checkpoints.check()
        if state.votes in state.busy and state.skip_policy() is None:
            checkpoints.refuse(checkpoints.first_fault(state.votes))

    def vote(self, optimizer: Any) -> SafeOpsError | None:
        """The step's fault, if it had one."""
        return checkpoints.first_fault(state.votes)

    def end(self, optimizer: Any, *, dropped: bool) -> None:
        """Once for each vote. A dropped step puts back what its forward passes changed."""

    def is_spoilt(self, optimizer: Any) -> bool:
        """Whether this optimizer must drop its step although the vote was good."""
        return False

    def drop(self, optimizer: Any) -> None:
        """For each optimizer that leaves its step out."""

    def discard_gradients(self) -> None:
        """Before any checkpoint raises."""

    def model_of(self, optimizer: Any) -> object:
        """Optimizers for which this is the same share a streak of bad steps."""
        return None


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
