"""The host's part in each run of a graph that has checks."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.adapter import BACKEND, GraphTraits, in_graph
from safeops._backends.mindspore.graphs.building import GraphBuild
from safeops._backends.mindspore.snapshots import Snapshot, statistics_of
from safeops._core.runtime import nesting, programs
from safeops._core.runtime.modes import MODES, Mode
from safeops._core.runtime.programs import FailedCheck
from safeops._core.runtime.state import Scope, state

if TYPE_CHECKING:
    from numpy.typing import NDArray


def _moved_by_forward_pass(cells: list[Any]) -> Iterator[Any]:
    """Norm statistics, and the counters and loss scales of a training step. No condition in the graph holds these."""
    for cell in cells:
        if isinstance(cell, internals.norm_layers()):
            if cell.training or getattr(cell, "use_batch_statistics", None):
                yield from statistics_of(cell)
        elif any(isinstance(inner, internals.optimizer_bases()) for inner in cell.cells()):
            parts = [cell, *filter(None, [getattr(cell, "loss_scaling_manager", None)])]
            yield from (value for part in parts for value in part.get_parameters(expand=False) if value.size == 1)


class CheckedRuns:
    def __init__(self, build: GraphBuild) -> None:
        self.record, self._policy, self._optimizers = build.record, build.decorators_policy, build.gated_optimizers
        self.traits = GraphTraits(build.differentiates, holds_steps=build.gated_optimizers > 0)
        self._state = list(_moved_by_forward_pass(list(build.cells.values()))) if False in self.record.counts else []
        self._snapshot: Snapshot | None = None
        self._is_unread = False

    def _scope(self) -> Scope | None:
        """A decorator inside the graph decides the mode, unless the caller's is the same."""
        scope, policy = state.current(), self._policy
        if policy is None or (scope is not None and scope.checks and scope.policy.mode is policy.mode):
            return scope
        return Scope(policy, state.ledger_groups[policy.mode])

    def mode(self) -> Mode:
        scope = self._scope()
        return scope.policy.mode if scope is not None and scope.checks else MODES["raise"]

    def is_all_that_waits(self) -> bool:
        counts = {id(count) for count in self.record.counts.values()}
        records = (record for ledger in state.busy for record in ledger.records.values())
        has_fault = any(ledger.held or ledger.owed for ledger in state.busy)
        return self.mode().at_reads and not has_fault and all(counts.issuperset(record.runs) for record in records)

    def before(self) -> None:
        if not self._state:
            return
        with nesting.unguarded():
            if self._snapshot is None:
                self._snapshot = Snapshot(self._state)
            else:  # after a fault that nobody has read yet, the older copy is the good one
                self._snapshot.renew(self.record.count() == 0 if self._is_unread else None)

    def after(self, result: Any) -> None:
        mode = self.mode()
        try:
            if not mode.at_reads:
                _sleep_until_done(result)
        finally:  # a replaced value may be what made a later kernel fail
            self._hand_over(mode)

    def _hand_over(self, mode: Mode) -> None:
        self._is_unread = True
        with in_graph(self.traits):
            for warns, count in sorted(self.record.counts.items(), reverse=True):
                reason = "one run of this graph takes several steps" if mode.votes and self._held_several() else None
                read = functools.partial(self._read, warns)
                programs.after_run(
                    BACKEND, count, read, scope=self._scope(), why_at_once=reason, is_queued=mode.at_reads
                )

    def _held_several(self) -> bool:
        with nesting.unguarded():
            return self.record.held is not None and self.record.held.asnumpy().item() > self._optimizers

    def _read(self, warns: bool, count: NDArray[Any]) -> list[FailedCheck]:
        self._is_unread &= warns
        if not count.item():
            return []
        with nesting.unguarded():
            if self._snapshot is not None and not warns:
                self._snapshot.restore()
            return self.record.failures(warns=warns)


def _sleep_until_done(result: Any) -> None:
    """In 2.10, reading a parameter spins until the run has ended, which slows the run. An output's shape sleeps."""
    while isinstance(result, (tuple, list)) and result:
        result = result[0]
    if BACKEND.is_tensor(result):
        _ = result.shape
