"""Apply a call's bounds in the way that the mode asks: raise now, or record and make the input harmless."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from safeops._core import arguments, findings, location, nested, pending
from safeops._core.arguments import Call
from safeops._core.backend import Backend
from safeops._core.errors import BadInputError, add_line
from safeops._core.rules import KINDS, Bound
from safeops._core.scopes import Scope, state

StandIns = dict[int, Any]
"""Harmless tensors, by the `id` of the argument that each replaces."""


class _Origin(NamedTuple):
    """The call whose bounds are checked."""

    scope: Scope
    op: str
    inputs: Any

    @property
    def ledger(self) -> pending.Ledger:
        return self.scope.ledger if self.scope.policy.mode == "defer" else pending.votes


def apply(backend: Backend, scope: Scope, op: str, bounds: Sequence[Bound], inputs: Any = ()) -> StandIns:
    """Raise for bad input, or record it for a checkpoint. `inputs` are all the arguments of the call."""
    mode = scope.policy.mode
    reason = None
    if mode == "defer" or mode == "skip":
        reason = backend.why_not_wait(mode)
        if reason is None and (mode == "defer" or scope.training or backend.is_training()):
            return _defer(backend, bounds, _Origin(scope, op, inputs))
    for bound in backend.suspects(bounds):
        error = _examine(backend, _Origin(scope, op, inputs), bound)
        if error is not None:
            if reason is not None:
                say_why_at_once(error, mode, reason)
            raise error from None
    return {}


def say_why_at_once(error: BadInputError, mode: str, reason: str) -> None:
    add_line(error, f"Mode {mode} raises at once here: {reason}.")


def _examine(backend: Backend, origin: _Origin, bound: Bound) -> BadInputError | None:
    finding = findings.find(bound.rule, backend.to_numpy(bound.values))
    if finding is None:
        return None
    site = findings.Site(origin.op, backend.device(bound.values), location.locate(), backend.current_layer())
    # Backward, and a remedy that outlived its scope, may be the work of any scope so far.
    settings = origin.scope.policy.settings if origin.scope.checks and not backend.in_backward() else None
    if KINDS[bound.rule.kind].warns or findings.dump_folder(settings) is None:
        return findings.report(site, finding, Call(settings))
    checked = arguments.describe(backend, bound.rule.argument, bound.values)
    return findings.report(site, finding, Call(settings, checked, arguments.listed(backend, origin.inputs)))


def _is_hopeless(bound: Bound) -> bool:
    """No value fits an empty dimension, so nothing can stand in."""
    return KINDS[bound.rule.kind].is_index and bound.rule.high <= 0


def _defer(backend: Backend, bounds: Sequence[Bound], origin: _Origin | None = None) -> StandIns:
    """With no origin, only make the input harmless."""
    stand_ins: StandIns = {}
    rows, on_host, waiting = backend.rows, [], []
    for bound in bounds:
        device = backend.device(bound.values)
        if rows is None or device == "cpu" or _is_hopeless(bound):
            on_host.append(bound)
        elif 0 not in bound.values.shape:
            state.deferring = True
            row, harmless = rows.summarize(bound), KINDS[bound.rule.kind].harmless
            waiting.append((bound, device, row))
            if harmless is not None:
                source = stand_ins.get(id(bound.source), bound.source)
                stand_ins[id(bound.source)] = rows.harmless(source, row, harmless)
    if origin is not None and waiting:
        _flag(backend, origin, waiting)
    for bound in backend.suspects(on_host) if on_host else ():
        if origin is not None:
            error = _examine(backend, origin, bound)
            if error is None:
                continue
            if _is_hopeless(bound):
                raise error from None
            origin.ledger.hold(error)
        elif findings.find(bound.rule, backend.to_numpy(bound.values)) is None:
            continue
        state.deferring = True
        harmless = KINDS[bound.rule.kind].harmless
        if harmless is not None:
            stand_ins[id(bound.source)] = backend.filled(bound.source, harmless)
    return stand_ins


def _flag(backend: Backend, origin: _Origin, waiting: Sequence[tuple[Bound, str, Any]]) -> None:
    """Leave each bound's row, which is still on its device, for the checkpoint."""
    place, ledger, settings = location.locate(), origin.ledger, origin.scope.policy.settings
    if settings.dump and not all(KINDS[bound.rule.kind].warns for bound, _, _ in waiting):
        calls = ledger.copier.calls(backend, settings, [bound.values for bound, _, _ in waiting], origin.inputs)
    else:
        calls = [Call(settings)] * len(waiting)
    for (bound, device, row), call in zip(waiting, calls):
        ledger.flag(backend, findings.Site(origin.op, device, place), bound, row, call)


def disarm(backend: Backend, bounds: Sequence[Bound]) -> StandIns:
    """Make a gradient's input harmless. Autograd saved the bad original, which the forward op has recorded."""
    return _defer(backend, bounds)


def substitute(stand_ins: StandIns, inputs: Any) -> Any:
    return nested.mapped(lambda value: stand_ins.get(id(value), value), inputs)
