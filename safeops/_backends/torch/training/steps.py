"""torch's part in the step protocol."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.tracing import models
from safeops._backends.torch.training import passes, spoilt, weights
from safeops._backends.torch.training.skip import buffers, carried, modules, phase, ranks
from safeops._backends.torch.training.weights import weights_of
from safeops._core.errors import ConfigError, SafeOpsError
from safeops._core.identity import ByIdentity
from safeops._core.runtime import location, scopes, sync_points
from safeops._core.runtime.modes import Mode
from safeops._core.runtime.state import state
from safeops._training.gradients import OP as GRADIENT_CHECK
from safeops._training.gradients import Pairs
from safeops._training.steps import Round, Steps, undroppable

_Mark = tuple[Callable[[], Any], int]
"""A weak reference to a gradient, and its version."""
_MOST_PASSES = 1024  # a loop may call backward for ever and never step
_MOST_GRAPHS = 32  # of those passes, the latest keep their graphs, so that accumulation walks few


class _Round(Round):
    def __init__(self) -> None:
        super().__init__()
        self.passes: list[passes.Pass] = []  # since the last sync point or vote
        self.decided: list[passes.Pass] = []  # by the vote that is under way
        self.owed: SafeOpsError | None = None  # an earlier vote's fault, which the remaining passes may share
        self.pipelined = False
        self.holds_inputs = False  # a pass has taken the gradient of an input, which its graph keeps alive
        self.emptied: ByIdentity[Optimizer, list[_Mark]] = ByIdentity()

    def release_graphs(self) -> None:
        """Call it as a pass begins. Only the 1st, 2nd, 4th, 8th and so on since a step are searched for inputs."""
        earlier = self.passes[:-1]
        if not self.holds_inputs and bin(len(earlier)).count("1") == 1:
            self.holds_inputs = earlier[-1].holds_inputs()
        for each in earlier[-_MOST_GRAPHS:] if self.holds_inputs else earlier[-_MOST_GRAPHS : -_MOST_GRAPHS + 1]:
            each.release()

    def close_pass(self) -> None:
        if self.passes and self.passes[-1].final_counts is None:
            self.passes[-1].final_counts = ranks.counts()


class TorchSteps(Steps):
    backend = BACKEND

    def __init__(self) -> None:
        super().__init__()
        self.optimizers = weights.Optimizers()
        self._hook: Any = None  # on every module, while `skip` is in force
        self.in_unwrapped_step = False

    def new_round(self) -> Round:
        return _Round()

    def follow_policy(self) -> None:
        super().follow_policy()
        if self.skipping and self._hook is None:
            self._hook = modules.watch(lambda: self.round().close_pass())
        elif not self.skipping and self._hook is not None:
            self._hook.remove()
            self._hook = None
            buffers.forget()
            phase.forget()
            carried.forget()

    def note_unwrapped_step(self) -> list[Optimizer]:
        """The optimizer whose step began before safeops was first used, as by a decorator in its closure, if any."""
        running = location.selves(Optimizer)[:1]
        self.in_unwrapped_step = bool(running)
        return running

    def feeder_of(self, optimizer: Optimizer) -> Any:
        """Another owner that ran the backward passes for this step, as when a loop hands its steps to a pool."""
        if self.round().passes or len(self._rounds) < 2:
            return None
        own = set(map(id, weights_of(optimizer)))
        for owner in filter(None, (reference() for reference in self._rounds.keyrefs())):
            latest: Any = self._rounds[owner]
            if optimizer in latest.emptied or not own.isdisjoint(passes.leaves(latest.passes)):
                return owner
        return None

    def known_optimizers(self) -> list[Any]:
        return self.optimizers.all()

    def has_peers(self) -> bool:
        return ranks.has_peers()

    def step_follows(self, inputs: Any = None) -> bool:
        return phase.step_follows(inputs)

    def why_no_vote(self) -> str | None:
        return phase.why_no_vote()

    def before_write(self, tensor: Tensor, op: str, mode: Mode) -> str | None:
        # The one embedding op that writes is the rescaling of its table for `max_norm`.
        if op != "embedding" and not self.optimizers.have_weight_in(tensor):
            return None
        return (
            None if mode.votes and buffers.save_weight(tensor) else "it writes to a weight, which could not be undone"
        )

    def weight_addresses(self) -> set[int]:
        return self.optimizers.addresses()

    @contextmanager
    def backward_pass(self, outputs: Any) -> Iterator[None]:
        latest: _Round = self.round()
        if BACKEND.in_backward():
            for outer in latest.passes[-1:]:
                known = len(outer.roots)
                outer.add(outputs)
                outer.reused = outer.reused or spoilt.fault_behind(outer.roots[known:])
            yield
            return
        if self.in_unwrapped_step and self.note_unwrapped_step():  # it will go ahead, whatever is found later
            sync_points.refuse(sync_points.first_fault(sync_points.pending() + sync_points.pending(votes=True)))
        self.note_backward()
        latest.close_pass()
        backward = passes.Pass(outputs, ranks.counts() if self.skipping else {})
        latest.passes = [*latest.passes[-_MOST_PASSES:], backward]
        latest.release_graphs()
        backward.reused = spoilt.fault_behind(backward.roots)
        if self.skipping:
            phase.note_backward()
            ranks.announce(idle=not phase.process.has_optimizer)
            # A pipeline's stages exchange gradients point to point, which not every backend counts.
            latest.pipelined |= "torch.distributed.pipelining" in sys.modules and _is_pipelined()
        elif self.has_peers():
            sync_points.refuse(backward.reused)
        try:
            with scopes.backward_pass(may_wait=self.skipping or not self.has_peers()):
                yield
        except SafeOpsError:  # the pass went on for a moment after any sync point in it
            latest.passes.append(backward)
            self._clear_gradients()
            raise
        if self.skipping:  # a backend that counts nothing may have exchanged anything
            counts = ranks.counts()
            backward.has_exchanged = counts != backward.counts or None in counts.values()
        if not self.skipping and not sync_points.pending(step=True):
            self.trust_gradients()
        elif any(ledger.held for ledger in sync_points.pending(votes=True, step=True)):
            buffers.restore()  # the loop may save or average them before its step

    def before_buffers_are_read(self) -> None:
        """If the step under way is bad, a save or an average must get the statistics from before it."""
        if state.busy and buffers.are_saved() and _orders_of_faults():
            buffers.restore()

    def wait(self, optimizer: Optimizer) -> None:
        super().wait(optimizer)
        if not self.skipping:
            sync_points.refuse(_reused(self.round().passes))

    def gradients_of(self, optimizer: Optimizer) -> Pairs:
        _refuse_capture(optimizer)
        return self._gradients(optimizer, self._divide(optimizer)[1])

    def _gradients(self, optimizer: Optimizer, later: list[passes.Pass]) -> Pairs:
        """Those of the caller's optimizers, but for the ones that will have their own vote on the `later` passes."""
        others = [each for each in self.optimizers.own() if not any(self._feeds(backward, each) for backward in later)]
        return weights.gradients_of([optimizer, *others])

    def own_gradients(self, optimizer: Optimizer) -> Pairs:
        return weights.gradients_of([optimizer])

    def totals(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        return weights.totals(gradients)

    def name_of(self, weight: Tensor) -> str:
        for model in (*phase.trained_models(), *models.in_sight()):
            for name, parameter in model.named_parameters():
                if parameter is weight:
                    return str(name)
        places = (
            f"param_groups[{number}]['params'][{position}]"
            for optimizer in self.optimizers.all()
            for number, group in enumerate(optimizer.param_groups)
            for position, parameter in enumerate(group["params"])
            if parameter is weight
        )
        return next(places)

    def needs_own_vote(self, optimizer: Optimizer) -> bool:
        """Whether a fault waits is no reason here: the other ranks would not know of the vote."""
        latest: _Round = self.round()
        return bool(latest.passes) and any(self._feeds(backward, optimizer) for backward in latest.passes)

    def vote(self, optimizer: Optimizer) -> SafeOpsError | None:
        _refuse_capture(optimizer)
        latest: _Round = self.round()
        latest.decided, latest.passes = self._divide(optimizer)
        stray = any(phase.is_stray(order, latest.decided + latest.passes) for order in _orders_of_faults())
        own = self.own_fault() or latest.owed
        given = carried.take_fault()
        inherited = latest.fault or given or _reused(latest.decided)
        fault = ranks.vote(own or inherited, optimizer, latest.decided, everyone=latest.pipelined)
        new = own or (None if latest.fault else inherited or fault)
        if new is not None:
            spoilt.mark(new, latest.decided + latest.passes)
        spoilt.trust()
        is_owed = latest.passes and getattr(own, "op", None) != GRADIENT_CHECK
        latest.owed, latest.pipelined = own if is_owed else None, False
        phase.note_vote()
        carried.note_vote(fault)
        if own is not None and stray:
            self.end(optimizer, dropped=True)
            raise undroppable(own, "that call of the model had no backward pass, so its result may still be in use")
        return latest.fault if latest.fault is not None and own is None else fault

    def _divide(self, optimizer: Optimizer) -> tuple[list[passes.Pass], list[passes.Pass]]:
        """The passes that this optimizer's vote decides, and those that it leaves.

        It decides all, unless some were shared with other ranks and some may be for a model of this rank alone.
        """
        latest: _Round = self.round()
        latest.close_pass()
        waiting = latest.passes
        if len(self.optimizers.all()) < 2 or len({bool(ranks.sharing(backward)) for backward in waiting}) < 2:
            return waiting, []
        decided = [backward for backward in waiting if self._feeds(backward, optimizer)]
        return decided, [backward for backward in waiting if backward not in decided]

    def _feeds(self, backward: passes.Pass, optimizer: Optimizer) -> bool:
        leaves = passes.leaves([backward])
        fed = [other for other in self.optimizers.all() if any(id(weight) in leaves for weight in weights_of(other))]
        return any(each is optimizer for each in fed) or not fed

    def end(self, optimizer: Optimizer, *, dropped: bool) -> None:
        latest: _Round = self.round()
        decided, latest.decided = latest.decided, []
        if dropped:
            buffers.restore()
            reached, tensors = self.optimizers.reached_by(decided)
            gradients = self._gradients(optimizer, latest.passes)
            stale = [weight for weight, values in gradients if not values.isfinite().all()]
            with torch.no_grad():
                # Zeros, not None: the loop may go on to read them, and GradScaler refuses an optimizer that has none.
                for tensor in (*tensors, *weights_of(optimizer), *stale):
                    if tensor.grad is not None:
                        tensor.grad.zero_()
            latest.emptied.update((other, _marks(other)) for other in reached if other is not optimizer)
        if not latest.passes:
            buffers.begin_step()

    def is_spoilt(self, optimizer: Optimizer) -> bool:
        """Other steps may have come between a drop and this one, which has nothing but that drop's zeros to apply."""
        emptied = self.round().emptied
        before = emptied.pop(optimizer, None) if emptied else None
        if not before:
            return False
        now = _marks(optimizer)
        return len(now) == len(before) and all(a() is b() and old == new for (a, old), (b, new) in zip(before, now))

    def model_of(self, optimizer: Optimizer) -> object:
        """By first weight, so that a good step of another model does not end a streak, nor does a new optimizer."""
        return next(weights_of(optimizer), self)

    def discard_gradients(self, fault: SafeOpsError) -> None:
        if state.waits and self.optimizers.all():
            spoilt.mark(fault, self.round().passes)
        self._clear_gradients()

    def _clear_gradients(self) -> None:
        latest: _Round = self.round()
        reached, tensors = self.optimizers.reached_by(latest.passes)
        # An optimizer with a `zero_grad` of its own may step from memory that the gradients share.
        # Ascend's fused ones do.
        keepers = (each for each in reached if type(each).zero_grad is not Optimizer.zero_grad)
        kept = {id(weight) for optimizer in keepers for weight in weights_of(optimizer)}
        for tensor in tensors:
            if id(tensor) in kept and tensor.grad is not None:
                tensor.grad.detach().zero_()
            else:
                tensor.grad = None
        latest.passes = []

    def trust_gradients(self) -> None:
        if not self.skipping:
            latest: _Round = self.round()
            latest.passes = [backward for backward in latest.passes if backward.reused]
            spoilt.trust()


def _reused(backward: Sequence[passes.Pass]) -> SafeOpsError | None:
    return next((each.reused for each in backward if each.reused), None)


def _orders_of_faults() -> list[int]:
    """Read the checks of the step under way, and leave their faults for its vote."""
    ledgers = sync_points.pending(votes=True, step=True)
    for ledger in ledgers:
        sync_points.settle(ledger)
    return [ledger.held[0] for ledger in ledgers if ledger.held]


def _refuse_capture(optimizer: Optimizer) -> None:
    if not BACKEND.may_sync(next((weight.device.type for weight in weights_of(optimizer)), "cpu")):
        raise ConfigError(
            "skip mode cannot drop an optimizer step that is captured in a graph, because the host decides each "
            "step. Keep optimizer.step() out of the capture, or use SAFEOPS_MODE=async."
        )


def _marks(optimizer: Optimizer) -> list[_Mark]:
    present = (weight.grad for weight in weights_of(optimizer) if weight.grad is not None)
    return [(weakref.ref(gradient), internals.version_of(gradient)) for gradient in present]


def _is_pipelined() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining"):
        frame = frame.f_back
    return frame is not None


STEPS = TorchSteps()
