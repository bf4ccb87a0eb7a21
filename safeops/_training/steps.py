"""The protocol of an optimizer step, for every framework: wait for the checks, vote, then step, drop or raise."""

from __future__ import annotations

import json
import weakref
from collections.abc import Sequence
from typing import Any, Callable

from safeops._core import catalog, errors
from safeops._core.backend import Backend
from safeops._core.errors import BadInputError, SafeOpsError
from safeops._core.evidence import console, events
from safeops._core.evidence.origins import Origin
from safeops._core.identity import ByIdentity
from safeops._core.policy.policy import Policy
from safeops._core.runtime import location, sync_points
from safeops._core.runtime.modes import Mode
from safeops._core.runtime.state import innermost, state
from safeops._training import gradients, reuse

_ON_RANK = "\n  The bad input was on rank"


class Round:
    """One owner's latest vote."""

    def __init__(self) -> None:
        self.voters: ByIdentity[Any, None] = ByIdentity()  # the optimizers that have had its verdict
        self.bad = False
        self.stepped: ByIdentity[Any, None] = ByIdentity()  # in this batch, which ends when one of them steps again
        self.fault: SafeOpsError | None = None  # of this batch; any later step of it may use its detached results
        self.followers: ByIdentity[Any, None] = ByIdentity()  # the optimizers that there were at that fault


class Steps:
    """A backend calls `admit` before each step and `note_backward` before each backward pass, and fills in the rest."""

    backend: Backend

    def __init__(self) -> None:
        self._rounds: weakref.WeakKeyDictionary[Any, Round] = weakref.WeakKeyDictionary()
        self._streaks: ByIdentity[object, tuple[int, SafeOpsError]] = ByIdentity()
        """For each model, its bad steps in a row, and the first one's fault."""
        self.skipping = False

    def round(self) -> Any:
        """The caller's own, so that threads which train different models keep out of each other's way."""
        owner = state.caller()
        return self._rounds.get(owner) or self._rounds.setdefault(owner, self.new_round())

    def admit(self, optimizer: Any, undo: Callable[[], None] | None = None, *, judge: bool = True) -> bool:
        """Whether the step may go ahead. It raises what has waited for a sync point, and after too many bad steps.

        The optimizers that follow one backward pass share a vote. `undo` takes back what the step has done so far.
        `judge` is False where gradients that are not finite are someone else's to deal with, such as a loss scaler.
        """
        state.trainers[optimizer] = weakref.ref(state.caller())
        policy = state.skip_policy()
        if policy is None and judge:
            self._look_at_gradients(optimizer)
        self.wait(optimizer)
        if policy is None:
            return True
        fault, latest = None, self.round()
        if optimizer in latest.stepped or (latest.fault is not None and optimizer not in latest.followers):
            latest.stepped, latest.fault = ByIdentity(), None
        latest.stepped[optimizer] = None
        if not latest.voters or optimizer in latest.voters or self.needs_own_vote(optimizer):
            if judge:
                self._judge_gradients(policy, optimizer)
            fault = self.vote(optimizer)
            latest.voters, latest.bad = ByIdentity(), fault is not None
            state.decisions.note_vote(dropped=latest.bad, most=policy.settings.max_skipped)
            self.end(optimizer, dropped=latest.bad)
            if fault is None:
                self._streaks.pop(self.model_of(optimizer), None)
        latest.voters[optimizer] = None
        dropped = self.is_spoilt(optimizer) or latest.bad
        state.decisions.note_step(state.caller(), dropped=dropped)
        if not dropped:
            return True
        self.drop(optimizer)
        if undo is not None:
            undo()
        if fault is not None and fault is not latest.fault:  # a bad batch counts once
            latest.fault, latest.followers = fault, ByIdentity()
            latest.followers.update((each, None) for each in self.known_optimizers())
            self._count(policy, fault, self.model_of(optimizer))
        return False

    def note_backward(self) -> None:
        """A new backward pass needs a new vote. Outside `skip`, a rank must not hand a bad gradient to the others."""
        if state.busy and self.has_peers():
            sync_points.refuse(sync_points.first_fault(sync_points.pending(step=True)))
        if self.skipping:
            self.round().voters.clear()

    def follow_policy(self) -> None:
        """Called whenever what is in force has changed."""
        skipping = state.skip_policy() is not None
        if skipping != self.skipping and not state.busy:
            self._rounds.clear()
            self._streaks.clear()
        self.skipping = skipping

    def _judge_gradients(self, policy: Policy, optimizer: Any) -> None:
        if state.owner() is None or any(ledger.held for ledger in sync_points.pending(votes=True, step=True)):
            return
        self._check_gradients(policy, self.gradients_of(optimizer))

    def _check_gradients(self, policy: Policy, pairs: gradients.Pairs) -> None:
        pairs = [pair for pair in pairs if self._guards(policy, pair[1])] if policy.settings.devices else pairs
        if pairs:
            totals = self.totals([gradient for _, gradient in pairs])
            gradients.check(self.backend, policy, pairs, totals, self.name_of)

    def _look_at_gradients(self, optimizer: Any) -> None:
        """Outside `skip`, if a setting asks for it. The wait that follows reads the answer, with the other checks."""
        policies = [scope.policy for scope in (innermost.get(), state.process) if scope] or state.lingering
        wanted = [policy for policy in policies if policy.reads_gradients]
        if not wanted or state.owner() is None or any(ledger.held for ledger in sync_points.pending(step=True)):
            return
        policy = next((policy for policy in wanted if policy.settings.gradients == "finite"), wanted[0])
        pairs, backend = self.own_gradients(optimizer), self.backend
        if all(backend.may_sync(catalog.device_type(backend.device(gradient))) for _, gradient in pairs[:1]):
            self._check_gradients(policy, pairs)
        else:
            console.notice("captured step", "safeops: the gradients of a step in a captured graph are not checked.")

    def _guards(self, policy: Policy, tensor: Any) -> bool:
        return policy.guards_device(catalog.device_type(self.backend.device(tensor)))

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
            reuse.explain(first, fault)
            errors.add_line(first, f"{count} bad (SAFEOPS_MAX_SKIPS).")
            raise first
        self._streaks[model] = (length, first)

    # What follows is for each backend to fill in.

    def new_round(self) -> Round:
        return Round()

    def known_optimizers(self) -> list[Any]:
        return list(state.trainers)

    def has_peers(self) -> bool:
        return False

    def step_follows(self, inputs: Any = None) -> bool:
        """Whether the next optimizer step is the only one that this call's result reaches. With no call: a loss's."""
        return False

    def why_no_vote(self) -> str | None:
        """Why that step cannot be counted on to drop it."""
        return None

    def before_write(self, tensor: Any, op: str, mode: Mode) -> str | None:
        """An op is about to change `tensor` in place. Returns why a fault cannot wait past that."""
        return None

    def note_result(self, result: Any) -> None:
        """A guarded op has returned it while a check waits, so it may be made up."""

    def weight_addresses(self) -> set[int]:
        """Where the weights are in memory, for a gate that tells a write to one without Python."""
        return set()

    def wait(self, optimizer: Any) -> None:
        """The sync point. With `skip` switched off, nothing else would read what it recorded."""
        if state.busy and state.skip_policy() is None:
            sync_points.refuse(sync_points.first_fault(sync_points.pending(votes=True, step=True)))
        sync_points.check(step=True)

    def gradients_of(self, optimizer: Any) -> gradients.Pairs:
        """Those that this vote decides on."""
        return ()

    def own_gradients(self, optimizer: Any) -> gradients.Pairs:
        """Those that this optimizer will apply."""
        return self.gradients_of(optimizer)

    def totals(self, gradients: Sequence[Any]) -> Sequence[Any]:
        """A few small tensors, which hold a value that is not finite if any of the gradients does."""
        raise NotImplementedError

    def name_of(self, weight: Any) -> str:
        return str(weight.name)

    def needs_own_vote(self, optimizer: Any) -> bool:
        """Whether an optimizer that could share the latest vote must not."""
        return bool(sync_points.pending(votes=True, step=True))

    def vote(self, optimizer: Any) -> SafeOpsError | None:
        """The step's fault, if it had one, or else that of an earlier step of its batch."""
        return self.own_fault() or self.round().fault

    def own_fault(self) -> SafeOpsError | None:
        return sync_points.first_fault(sync_points.pending(votes=True, step=True))

    def end(self, optimizer: Any, *, dropped: bool) -> None:
        """Once for each vote. A dropped step puts back what its forward passes changed."""

    def is_spoilt(self, optimizer: Any) -> bool:
        """Whether this optimizer must drop its step although the vote was good."""
        return False

    def drop(self, optimizer: Any) -> None:
        """For each optimizer that leaves its step out."""

    def discard_gradients(self, fault: SafeOpsError) -> None:
        """Before any sync point raises: those that the caller's bad batch may have reached."""

    def trust_gradients(self) -> None:
        """After a sync point that found nothing."""

    def model_of(self, optimizer: Any) -> object:
        """Optimizers for which this is the same share a streak of bad steps, which lasts while this is alive."""
        return self


def undroppable(fault: SafeOpsError, reason: str) -> SafeOpsError:
    """`fault`, ready to raise, with the reason why its step cannot be dropped."""
    errors.add_line(fault, f"Mode skip cannot drop this step: {reason}.")
    return fault


def encode(fault: SafeOpsError) -> str:
    """A fault as text for the other ranks, who should not have to unpickle anything."""
    names = {*BadInputError.__annotations__, "origin"}
    attributes = {name: value for name, value in vars(fault).items() if name in names}
    return json.dumps([type(fault).__name__, str(fault), attributes], default=str)


def decode(text: str, rank: int) -> SafeOpsError:
    kind, message, attributes = json.loads(text)
    attributes = {name: tuple(value) if isinstance(value, list) else value for name, value in attributes.items()}
    if attributes.get("origin"):
        attributes["origin"] = Origin(*attributes["origin"])
    if _ON_RANK not in message:  # a fault is voted on again if a later step reuses its forward pass
        message += f"{_ON_RANK} {rank}."
    fault: SafeOpsError = getattr(errors, kind)(message, **attributes)
    return fault
