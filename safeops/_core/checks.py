"""Apply a call's bounds in the way that the mode asks: raise now, or record and make the input harmless."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from safeops._core import findings, location, nested, pending
from safeops._core.backend import Backend
from safeops._core.errors import BadInputError
from safeops._core.rules import KINDS, Bound
from safeops._core.scopes import Scope, state

StandIns = dict[int, Any]
"""Harmless tensors, by the `id` of the argument that each replaces."""


def apply(backend: Backend, scope: Scope, op: str, bounds: Sequence[Bound], inputs: Any = ()) -> StandIns:
    """Raise for bad input, or record it for a checkpoint. `inputs` are all the arguments of the call."""
    mode = scope.policy.mode
    reason = None
    if mode == "defer" or mode == "skip":
        reason = backend.why_not_wait(mode)
        if reason is None and (mode == "defer" or scope.training or backend.is_training()):
            return _defer(backend, scope.ledger if mode == "defer" else pending.votes, op, bounds)
    for bound in backend.suspects(bounds):
        error = _examine(backend, op, bound)
        if error is not None:
            if reason is not None:
                error.args = (f"{error}\n  Mode {mode} raises at once here: {reason}.",)
            raise error from None
    return {}


def _examine(backend: Backend, op: str, bound: Bound) -> BadInputError | None:
    finding = findings.find(bound.rule, backend.to_numpy(bound.values))
    if finding is None:
        return None
    site = findings.Site(op, backend.device(bound.values), location.locate(), backend.current_layer())
    return findings.report(site, finding)


def _is_hopeless(bound: Bound) -> bool:
    """No value fits an empty dimension, so nothing can stand in."""
    return KINDS[bound.rule.kind].is_index and bound.rule.high <= 0


def _defer(backend: Backend, ledger: pending.Ledger | None, op: str, bounds: Sequence[Bound]) -> StandIns:
    """With no ledger, only make the input harmless."""
    stand_ins: StandIns = {}
    rows, on_host, place = backend.rows, [], None
    for bound in bounds:
        device = backend.device(bound.values)
        if rows is None or device == "cpu" or _is_hopeless(bound):
            on_host.append(bound)
        elif 0 not in bound.values.shape:
            state.deferring = True
            row, harmless = rows.summarize(bound), KINDS[bound.rule.kind].harmless
            if ledger is not None:
                place = place or location.locate()
                ledger.flag(backend, findings.Site(op, device, place), bound, row)
            if harmless is not None:
                source = stand_ins.get(id(bound.source), bound.source)
                stand_ins[id(bound.source)] = rows.harmless(source, row, harmless)
    for bound in backend.suspects(on_host) if on_host else ():
        if ledger is not None:
            error = _examine(backend, op, bound)
            if error is None:
                continue
            if _is_hopeless(bound):
                raise error from None
            ledger.hold(error)
        elif findings.find(bound.rule, backend.to_numpy(bound.values)) is None:
            continue
        state.deferring = True
        harmless = KINDS[bound.rule.kind].harmless
        if harmless is not None:
            stand_ins[id(bound.source)] = backend.filled(bound.source, harmless)
    return stand_ins


def disarm(backend: Backend, bounds: Sequence[Bound]) -> StandIns:
    """Make a gradient's input harmless. Autograd saved the bad original, which the forward op has recorded."""
    return _defer(backend, None, "", bounds)


def substitute(stand_ins: StandIns, arguments: Any) -> Any:
    return nested.mapped(lambda value: stand_ins.get(id(value), value), arguments)
