"""Apply a call's bounds in the way that the mode asks: raise now, or record and make the input harmless."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from safeops._core import catalog, containers
from safeops._core.backend import Backend
from safeops._core.checks import violations
from safeops._core.checks.messages import Site
from safeops._core.checks.points import Point
from safeops._core.checks.rules import KINDS, Bound
from safeops._core.checks.violations import Violation
from safeops._core.errors import BadInputError, add_line
from safeops._core.evidence import arguments, console, refusals
from safeops._core.evidence.arguments import BackendOf, Inputs
from safeops._core.policy.policy import Policy
from safeops._core.runtime import iteration, location, sync_points
from safeops._core.runtime.ledger import Ledger
from safeops._core.runtime.modes import Mode
from safeops._core.runtime.records import SMALL, Record, Waiting
from safeops._core.runtime.state import Scope, state

Replacements = dict[int, Any]
"""Harmless tensors, by the `id` of the argument that each replaces."""


class Call(NamedTuple):
    """The call whose bounds are checked."""

    backend: Backend
    scope: Scope
    op: str
    inputs: Any  # all its arguments
    backend_of: BackendOf | None = None  # if those may be of other frameworks
    written: Any = None  # the argument that it changes in place
    point: Point | None = None  # if it is a compiled graph's
    place: location.Location | None = None  # the line to name, if it is not the one that is running
    needs_answer: bool = False  # the host must know before the launch whether the input is bad

    def site(self, device: str, *, with_layer: bool = False) -> Site:
        if self.point is not None:
            return self.point.site(device, location.locate())
        layer = self.backend.current_layer() if with_layer else None
        return Site(self.op, device, self.place or location.locate(), layer)

    def backend_for(self, value: object) -> Backend | None:
        if self.backend.is_tensor(value):
            return self.backend
        return self.backend_of(value) if self.backend_of else None


def apply(call: Call, bounds: Sequence[Bound]) -> Replacements:
    """Raise for bad input, or record it for a sync point."""
    backend, policy, reason = call.backend, call.scope.policy, None
    if policy.settings.native == "on" and backend.name in state.native_records:
        state.native_records[backend.name].insist()  # a failure during an import could only warn
    if not (policy.mode.waits or (state.late and is_late(policy) and location.in_compiled_code())):
        suspects = backend.suspects(bounds)
    else:
        reads_now = call.needs_answer or (call.point is not None and call.point.pooled)
        suspects, later = (backend.suspects(bounds), {}) if reads_now else _split(backend, bounds)
        reason = _why_not_written(call)
        if not (suspects or later):
            return {}
        owner = state.owner()
        reason = reason or why_not_wait(call, owner)
        if reason is None:
            return _defer(call, sync_points.ledger_in(call.scope.group, owner), suspects, later)
        suspects = backend.suspects(bounds) if later else suspects
    for bound in suspects:
        error = _examine(call, bound)
        if error is not None:
            if policy.mode.waits:
                say_why_at_once(error, policy.mode, reason)
            raise iteration.unlike_end_of_data(error) from None
    return {}


def note_result(result: Any) -> None:
    """Call it with what a guarded call has returned, if any check is waiting."""
    for training in state.training.values():
        training.note_result(result)


def is_late(policy: Policy) -> bool:
    """Whether compiled code's checks wait as in `async`, although the mode's own do not."""
    return not policy.mode.watches and policy.settings.native != "off"


def is_carried(backend: Backend, scope: Scope, device: str) -> bool:
    """Whether the graph that is being captured can carry checks. If not, the user is told."""
    native = state.native_records.get(backend.name)
    if scope.policy.disables([catalog.COMPILED]):
        return False
    if native is not None and native.captures(device):
        return True
    _say_unchecked(device, "only the native checks on CUDA can be captured, by torch's own graphs")
    return False


def _say_unchecked(device: str, reason: str) -> None:
    advice = "Check its inputs in a `safe_loss` around the replay, or debug without graphs."
    console.notice(
        ("capture", reason),
        f"safeops: ops on {device} are captured unchecked, since {reason}. {advice}",
    )


def capture(call: Call, bounds: Sequence[Bound]) -> Replacements:
    """Make the checks and their replacements a part of the graph. Values on the host are fixed now, and so read now."""
    backend = call.backend
    unfit = [bound for bound in bounds if _is_hopeless(bound) and backend.device(bound.values) != "cpu"]
    if unfit:
        _say_unchecked(backend.device(unfit[0].values), f"no value can stand in for a bad one in this {call.op}")
        return {}
    suspects, later = _split(backend, bounds)
    for bound in suspects:
        error = _examine(call, bound)
        if error is not None:
            raise error
    replacements: Replacements = {}
    for device, waiting in later.items():
        if state.native_records[backend.name].capture(*_waiting(call, device, waiting)):
            _make_harmless(backend, waiting, replacements)
        else:
            _say_unchecked(device, f"the native kernel cannot test this argument of {call.op}")
    return replacements


def why_never_waits(backend: Backend, mode: Mode) -> str | None:
    if mode.at_reads and state.status.get((backend.name, catalog.READS), "absent") is not None:
        return ""  # the host's reads cannot be seen; `async` may raise early, so the error needs no explanation
    return backend.why_not_wait(mode)


def why_not_wait(call: Call, owner: Any) -> str | None:
    """None if the call's fault can wait. The reason is empty where it would tell the user nothing."""
    mode, training = call.scope.policy.mode, state.training.get(call.backend.name)
    reason = why_never_waits(call.backend, mode)
    if reason is None and owner is None:
        return "this call is part of a backward pass, whose faults could reach another rank or thread"
    if reason is not None or not mode.votes:
        return reason
    reason = training.why_no_vote() if training else None
    if reason is None and not (call.scope.training or (training and training.step_follows(call.inputs))):
        return "this call is no part of a training step's forward pass, so its result could outlive the step"
    return reason


def _why_not_written(call: Call) -> str | None:
    """A made-up value must not be written where it cannot be taken back, even at a valid index."""
    mode, training = call.scope.policy.mode, state.training.get(call.backend.name)
    reason = training.before_write(call.written, call.op, mode) if training and call.written is not None else None
    if reason is not None:
        sync_points.refuse(sync_points.first_fault(sync_points.pending(votes=mode.votes)))
    return reason


def say_why_at_once(error: BadInputError, mode: Mode, reason: str | None) -> None:
    if reason:
        add_line(error, f"Mode {mode.name} raises at once here: {reason}.")


def _violation(backend: Backend, bound: Bound) -> Violation | None:
    return violations.examine(bound.rule, backend.to_numpy(backend.stored(bound.values)), tuple(bound.values.shape))


def _examine(call: Call, bound: Bound) -> BadInputError | None:
    backend, scope = call.backend, call.scope
    violation = _violation(backend, bound)
    if violation is None:
        return None
    site = call.site(backend.device(bound.values), with_layer=True)
    # Backward, and a remedy that outlived its scope, may be the work of any scope so far.
    settings = scope.policy.settings if scope.checks and not backend.in_backward() else None
    if KINDS[bound.rule.kind].warns or refusals.dump_folder(settings) is None:
        return refusals.record(site, violation, settings, values=bound.values)
    checked = arguments.describe(call.backend_for, bound.rule.argument, bound.values)
    inputs = Inputs(checked, arguments.listed(call.backend_for, call.inputs))
    return refusals.record(site, violation, settings, inputs, values=bound.values)


def _is_hopeless(bound: Bound) -> bool:
    """Nothing can stand in: the rule says so, or the dimension is empty."""
    return bound.rule.at_once or (KINDS[bound.rule.kind].is_index and bound.rule.high <= 0)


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


def _defer(call: Call, ledger: Ledger, suspects: Sequence[Bound], later: dict[str, list[Bound]]) -> Replacements:
    replacements: Replacements = {}
    for device, waiting in later.items():
        leave_on_device(call, ledger, device, waiting)
        _make_harmless(call.backend, waiting, replacements)
        _remember(call.backend, waiting, replacements)
    for bound in suspects:
        error = _examine(call, bound)
        if error is None:
            continue
        if _is_hopeless(bound) or call.scope.policy.mode.is_prompt:
            raise iteration.unlike_end_of_data(error) from None
        state.tainted = True
        sync_points.hold(ledger, next(state.clock), error)
        _make_harmless(call.backend, [bound], replacements)
    return replacements


def _waiting(call: Call, device: str, bounds: Sequence[Bound]) -> tuple[list[Waiting], list[Any]]:
    """The checks, and the stored values of each."""
    site, settings = call.site(device), call.scope.policy.settings
    tensors = [call.backend.stored(bound.values) for bound in bounds]
    checks = [
        Waiting(next(state.clock), site, settings, bound.rule, tuple(bound.values.shape), tuple(tensor.shape))
        for bound, tensor in zip(bounds, tensors)
    ]
    return checks, tensors


def leave_on_device(call: Call, ledger: Ledger, device: str, bounds: Sequence[Bound]) -> list[Waiting]:
    backend, settings = call.backend, call.scope.policy.settings
    with ledger.lock:
        checks, tensors = _waiting(call, device, bounds)
        for listener in state.on_waiting_check if call.scope.policy.traces else ():
            for check, bound in zip(checks, bounds):
                listener(check.order, bound)
        if settings.dump and not all(KINDS[bound.rule.kind].warns for bound in bounds):
            copies = ledger.copier.inputs(call.backend_for, [bound.values for bound in bounds], call.inputs)
            ledger.inputs.update(zip((check.order for check in checks), copies))
        native = state.native_records.get(backend.name)
        if native is None or not native.add(ledger, checks, tensors):
            if (backend, device) not in ledger.records:
                ledger.records[backend, device] = Record(backend, state.sites)
            ledger.records[backend, device].add(checks, tensors)
            state.unread.add(ledger)
        state.busy.add(ledger)
    return checks


def _make_harmless(backend: Backend, bounds: Sequence[Bound], replacements: Replacements) -> None:
    for bound in bounds:
        value, key = KINDS[bound.rule.kind].harmless, id(bound.source)
        if value is not None:
            replacements[key] = backend.harmless(bound, replacements.get(key, bound.source), value)


def _ranges(source: Any, bounds: Sequence[Bound]) -> list[Any]:
    return [(rule.low, rule.high, rule.ignore, blames) for rule, _, given, blames in bounds if given is source]


def _is_small(tensor: Any) -> bool:
    return math.prod(tensor.shape) <= SMALL


def _remember(backend: Backend, bounds: Sequence[Bound], replacements: Replacements) -> None:
    """Keep the forward op's replacements, so that its gradient can use them with no launch of its own."""
    known = state.replacements
    for key, source in {id(bound.source): bound.source for bound in bounds}.items():
        if key in replacements and backend.version(source) is not None and _is_small(backend.stored(source)):
            for given, replacement in ((source, replacements[key]), (replacements[key], None)):
                reference = weakref.ref(given, functools.partial(known.pop, id(given)))
                known[id(given)] = (reference, backend.version(given), _ranges(source, bounds), replacement)


def disarm(backend: Backend, bounds: Sequence[Bound]) -> Replacements:
    """Make a gradient's input harmless. Autograd saved the bad original, which the forward op has recorded."""
    suspects, later = _split(backend, bounds)
    replacements: Replacements = {}
    for waiting in later.values():
        for bound in waiting:
            source = bound.source
            _, version, ranges, replacement = state.replacements.get(id(source), (None,) * 4)
            if version is None or (version, ranges) != (backend.version(source), _ranges(source, waiting)):
                _make_harmless(backend, [bound], replacements)
            elif replacement is not None:
                replacements[id(source)] = replacement
    _make_harmless(backend, [bound for bound in suspects if _violation(backend, bound)], replacements)
    return replacements


def substitute(replacements: Replacements, inputs: Any) -> Any:
    return containers.mapped(lambda value: replacements.get(id(value), value), inputs)
