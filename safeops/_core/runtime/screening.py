"""Apply a call's bounds in the way that the mode asks: raise now, or record and make the input harmless."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from safeops._core import containers
from safeops._core.backend import Backend
from safeops._core.checks import violations
from safeops._core.checks.messages import Site
from safeops._core.checks.rules import KINDS, Bound
from safeops._core.checks.violations import Violation
from safeops._core.errors import BadInputError, add_line
from safeops._core.evidence import arguments, refusals
from safeops._core.evidence.arguments import BackendOf, Inputs
from safeops._core.runtime import location
from safeops._core.runtime.ledger import Ledger
from safeops._core.runtime.modes import Mode
from safeops._core.runtime.records import SMALL, Record, Waiting
from safeops._core.runtime.state import Scope, state

StandIns = dict[int, Any]
"""Harmless tensors, by the `id` of the argument that each replaces."""


class Call(NamedTuple):
    """The call whose bounds are checked."""

    backend: Backend
    scope: Scope
    op: str
    inputs: Any  # all its arguments
    backend_of: BackendOf | None = None  # if those may be of other frameworks

    @property
    def ledger(self) -> Ledger:
        return state.votes if self.scope.policy.mode.votes else self.scope.ledger

    def owner(self, value: object) -> Backend | None:
        if self.backend.is_tensor(value):
            return self.backend
        return self.backend_of(value) if self.backend_of else None


def apply(call: Call, bounds: Sequence[Bound]) -> StandIns:
    """Raise for bad input, or record it for a checkpoint."""
    mode, reason = call.scope.policy.mode, None
    if call.scope.policy.settings.native == "on" and call.backend.name in state.keepers:
        state.keepers[call.backend.name].insist()  # a failure during an import could only warn
    if mode.waits:
        training = state.training.get(call.backend.name) if mode.votes else None
        reason = call.backend.why_not_wait(mode) or (training.why_no_vote() if training else None)
        if reason is None and (not mode.votes or call.scope.training or (training and training.step_follows())):
            return _defer(call, bounds)
    for bound in call.backend.suspects(bounds):
        error = _examine(call, bound)
        if error is not None:
            if reason is not None:
                say_why_at_once(error, mode, reason)
            raise error from None
    return {}


def say_why_at_once(error: BadInputError, mode: Mode, reason: str) -> None:
    add_line(error, f"Mode {mode.name} raises at once here: {reason}.")


def _violation(backend: Backend, bound: Bound) -> Violation | None:
    return violations.examine(bound.rule, backend.to_numpy(backend.stored(bound.values)), tuple(bound.values.shape))


def _examine(call: Call, bound: Bound) -> BadInputError | None:
    backend, scope = call.backend, call.scope
    violation = _violation(backend, bound)
    if violation is None:
        return None
    site = Site(call.op, backend.device(bound.values), location.locate(), backend.current_layer())
    # Backward, and a remedy that outlived its scope, may be the work of any scope so far.
    settings = scope.policy.settings if scope.checks and not backend.in_backward() else None
    if KINDS[bound.rule.kind].warns or refusals.dump_folder(settings) is None:
        return refusals.record(site, violation, settings)
    checked = arguments.describe(call.owner, bound.rule.argument, bound.values)
    return refusals.record(site, violation, settings, Inputs(checked, arguments.listed(call.owner, call.inputs)))


def _is_hopeless(bound: Bound) -> bool:
    """No value fits an empty dimension, so nothing can stand in."""
    return KINDS[bound.rule.kind].is_index and bound.rule.high <= 0


def _split(backend: Backend, bounds: Sequence[Bound]) -> tuple[list[Bound], dict[str, list[Bound]]]:
    """Those that the host reads now and finds suspect, and by device those that can wait there."""
    now: list[Bound] = []
    later: dict[str, list[Bound]] = {}
    for bound in bounds:
        device, shape = backend.device(bound.values), bound.values.shape
        if backend.device_ops is None or device == "cpu" or _is_hopeless(bound):
            now.append(bound)
        elif 0 not in shape and not (bound.rule.kind == "offset_step" and len(backend.stored(bound.values)) == 1):
            later.setdefault(device, []).append(bound)
    return backend.suspects(now) if now else now, later


def _defer(call: Call, bounds: Sequence[Bound]) -> StandIns:
    suspects, later = _split(call.backend, bounds)
    stand_ins: StandIns = {}
    for device, waiting in later.items():
        _leave_on_device(call, device, waiting)
        _make_harmless(call.backend, waiting, stand_ins)
        _remember(call.backend, waiting, stand_ins)
    for bound in suspects:
        error = _examine(call, bound)
        if error is None:
            continue
        if _is_hopeless(bound):
            raise error from None
        ledger, state.tainted = call.ledger, True
        with ledger.lock:
            ledger.held = ledger.held or (next(state.clock), error)
            state.busy.add(ledger)
        _make_harmless(call.backend, [bound], stand_ins)
    return stand_ins


def _leave_on_device(call: Call, device: str, bounds: Sequence[Bound]) -> None:
    backend, ledger, settings = call.backend, call.ledger, call.scope.policy.settings
    site, tensors = Site(call.op, device, location.locate()), [backend.stored(bound.values) for bound in bounds]
    assert backend.device_ops is not None
    with ledger.lock:
        checks = [
            Waiting(next(state.clock), site, settings, bound.rule, tuple(bound.values.shape), tuple(tensor.shape))
            for bound, tensor in zip(bounds, tensors)
        ]
        if settings.dump and not all(KINDS[bound.rule.kind].warns for bound in bounds):
            copies = ledger.copier.inputs(call.owner, [bound.values for bound in bounds], call.inputs)
            ledger.inputs.update(zip((check.order for check in checks), copies))
        keeper = state.keepers.get(backend.name)
        if keeper is None or not keeper.add(ledger, checks, tensors):
            if (backend, device) not in ledger.records:
                ledger.records[backend, device] = Record(backend.device_ops, state.sites)
            ledger.records[backend, device].add(checks, tensors)
            state.unread.add(ledger)
        state.busy.add(ledger)


def _make_harmless(backend: Backend, bounds: Sequence[Bound], stand_ins: StandIns) -> None:
    for bound in bounds:
        value, key = KINDS[bound.rule.kind].harmless, id(bound.source)
        if value is not None:
            stand_ins[key] = backend.harmless(bound, stand_ins.get(key, bound.source), value)


def _ranges(source: Any, bounds: Sequence[Bound]) -> list[Any]:
    return [(rule.low, rule.high, rule.ignore, blames) for rule, _, given, blames in bounds if given is source]


def _is_small(tensor: Any) -> bool:
    return math.prod(tensor.shape) <= SMALL


def _remember(backend: Backend, bounds: Sequence[Bound], stand_ins: StandIns) -> None:
    """A gradient is given the forward op's argument or its stand-in, and need launch nothing for either."""
    known = state.stand_ins
    for key, source in {id(bound.source): bound.source for bound in bounds}.items():
        if key in stand_ins and backend.version(source) is not None and _is_small(backend.stored(source)):
            for given, stand_in in ((source, stand_ins[key]), (stand_ins[key], None)):
                reference = weakref.ref(given, functools.partial(known.pop, id(given)))
                known[id(given)] = (reference, backend.version(given), _ranges(source, bounds), stand_in)


def disarm(backend: Backend, bounds: Sequence[Bound]) -> StandIns:
    """Make a gradient's input harmless. Autograd saved the bad original, which the forward op has recorded."""
    suspects, later = _split(backend, bounds)
    stand_ins: StandIns = {}
    for waiting in later.values():
        for bound in waiting:
            source = bound.source
            _, version, ranges, stand_in = state.stand_ins.get(id(source), (None,) * 4)
            if version is None or (version, ranges) != (backend.version(source), _ranges(source, waiting)):
                _make_harmless(backend, [bound], stand_ins)
            elif stand_in is not None:
                stand_ins[id(source)] = stand_in
    _make_harmless(backend, [bound for bound in suspects if _violation(backend, bound)], stand_ins)
    return stand_ins


def substitute(stand_ins: StandIns, inputs: Any) -> Any:
    return containers.mapped(lambda value: stand_ins.get(id(value), value), inputs)
