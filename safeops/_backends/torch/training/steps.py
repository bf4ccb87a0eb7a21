"""torch's part in the step protocol."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, Callable

import torch
from torch.optim import Optimizer

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.training.skip import buffers, modules, phase, ranks
from safeops._backends.torch.training.skip.inheritance import Inheritance
from safeops._core.errors import ConfigError, SafeOpsError
from safeops._core.runtime.steps import Steps

_Mark = tuple[Callable[[], Any], int]
"""A weak reference to a gradient, and its version."""


def weights_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"])


class TorchSteps(Steps):
    alone = False

    def __init__(self) -> None:
        super().__init__()
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """Every optimizer that has been made or has stepped."""
        self._hook: Any = None  # on every module, while `skip` is in force
        self._begin()

    def _begin(self) -> None:
        self._fresh = False  # a backward pass has run since the last vote
        self._pipelined = False
        self._inheritance = Inheritance()
        self._emptied: weakref.WeakKeyDictionary[Optimizer, list[_Mark]] = weakref.WeakKeyDictionary()

    def follow_policy(self) -> None:
        super().follow_policy()
        if self.skipping and self._hook is None:
            self._begin()
            self._hook = modules.watch()
            ranks.mark()
        elif not self.skipping and self._hook is not None:
            self._hook.remove()
            self._hook = None
            buffers.forget()
            phase.forget()

    def before_backward(self, outputs: Any) -> None:
        self.note_backward()
        phase.note_backward()
        ranks.announce(idle=not phase.phase.has_optimizer)
        if not self._fresh:
            self._fresh = True
            ranks.mark()
        # A pipeline's stages exchange gradients point to point, which not every backend counts.
        self._pipelined = self._pipelined or ("torch.distributed.pipelining" in sys.modules and _is_pipelined())
        self._inheritance.note_backward(outputs)

    def step_follows(self) -> bool:
        return phase.step_follows()

    def why_no_vote(self) -> str | None:
        return phase.why_no_vote()

    def vote(self, optimizer: Optimizer) -> SafeOpsError | None:
        device = next((weight.device for weight in weights_of(optimizer)), torch.device("cpu"))
        if not BACKEND.may_sync(device.type):
            raise ConfigError(
                "skip mode cannot drop an optimizer step that is captured in a graph, because the host decides each "
                "step. Keep optimizer.step() out of the capture, or use SAFEOPS_MODE=defer."
            )
        own, inherited = super().vote(optimizer), self._inheritance.fault_of(optimizer)
        fault = ranks.vote(own or inherited, device, everyone=self._pipelined)
        ranks.mark()
        self._inheritance.note_vote(None if inherited and not own else fault)
        self._fresh = self._pipelined = False
        return fault

    def end(self, optimizer: Optimizer, *, dropped: bool) -> None:
        if dropped:
            buffers.restore()
            self._zero_gradients()
            self._emptied.update({other: _marks(other) for other in list(self.optimizers) if other is not optimizer})
        buffers.begin_step()

    def is_spoilt(self, optimizer: Optimizer) -> bool:
        """Other steps may have come between a drop and this one, which has nothing but that drop's zeros to apply."""
        before = self._emptied.pop(optimizer, None) if self._emptied else None
        if not before:
            return False
        now = _marks(optimizer)
        return len(now) == len(before) and all(a() is b() and old == new for (a, old), (b, new) in zip(before, now))

    def drop(self, optimizer: Optimizer) -> None:
        self._inheritance.note_drop(optimizer)

    def model_of(self, optimizer: Optimizer) -> object:
        """By first weight, so that a good step of another model does not end a streak, nor does a new optimizer."""
        return id(next(weights_of(optimizer), None))

    def discard_gradients(self) -> None:
        for optimizer in list(self.optimizers):
            for weight in weights_of(optimizer):
                weight.grad = None

    def _zero_gradients(self) -> None:
        """Those of every optimizer, since one that steps less often has accumulated the bad batch too.

        Zeros, not None: the loop may go on to read them, and GradScaler refuses an optimizer that has none.
        """
        with torch.no_grad():
            for optimizer in list(self.optimizers):
                for weight in weights_of(optimizer):
                    if weight.grad is not None:
                        weight.grad.zero_()


def _marks(optimizer: Optimizer) -> list[_Mark]:
    gradients = (weight.grad for weight in weights_of(optimizer) if weight.grad is not None)
    return [(weakref.ref(gradient), internals.version_of(gradient)) for gradient in gradients]


def _is_pipelined() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining"):
        frame = frame.f_back
    return frame is not None


STEPS = TorchSteps()
