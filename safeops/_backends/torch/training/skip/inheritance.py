"""A later backward pass that goes through a dropped step's forward pass is bad too.

A GAN's generator steps after its discriminator, through the same forward pass.
"""

from __future__ import annotations

import threading

from torch.optim import Optimizer

from safeops._backends.torch import internals
from safeops._backends.torch.training import passes
from safeops._core.errors import SafeOpsError
from safeops._core.identity import ByIdentity


def _next_node() -> int:
    return internals.next_node_number() if internals.next_node_number else 0


class _Start(threading.local):
    """Each thread numbers its own nodes, and a pool may take a step."""

    node = 0


class Inheritance:
    """The latest dropped step, until one of its optimizers steps again."""

    def __init__(self) -> None:
        self._start = _Start()  # of this step
        self._start.node = _next_node()
        self._forget()

    def _forget(self) -> None:
        self._fault: SafeOpsError | None = None
        self._nodes = range(0)
        self._optimizers: ByIdentity[Optimizer, None] = ByIdentity()
        self._reached = False

    def note_backward(self, backward: passes.Pass) -> None:
        if self._nodes and not self._reached:
            self._reached = any(internals.node_number(node) in self._nodes for node in passes.nodes([backward]))

    def fault_of(self, optimizer: Optimizer) -> SafeOpsError | None:
        """What this optimizer's step inherits. Ask once for each vote."""
        again = optimizer in self._optimizers
        # Where nodes have no numbers, each other optimizer's next step is taken to reach them.
        fault = self._fault if (self._reached if internals.next_node_number else not again) else None
        self._reached = False
        if again:
            self._forget()
        return fault

    def note_vote(self, fault: SafeOpsError | None) -> None:
        """`fault` is the step's own, and not one that it inherited."""
        if fault is not None:
            self._fault = fault
            self._nodes = range(self._nodes.start if self._nodes else self._start.node, _next_node())
        self._start.node = _next_node()

    def note_drop(self, optimizer: Optimizer) -> None:
        if self._fault is not None:
            self._optimizers[optimizer] = None
