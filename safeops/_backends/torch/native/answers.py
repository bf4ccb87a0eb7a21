"""The gate's questions. Each public function is one, which a thread asks once and again only after a change.

The function runs on the thread that makes the call, in the middle of that call. context.h keeps the answers.
"""

from __future__ import annotations

import array
import math
import sys
from types import FrameType
from typing import Any, NamedTuple

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND, ENGINE_MODULES
from safeops._backends.torch.intercept import checked, declared, dispatcher
from safeops._backends.torch.native.library import MOST_CHECKS, NONE, PARTS, Action, CCheck, CRange, CRoute
from safeops._backends.torch.native.records import RECORDS
from safeops._core.checks.declarations import FIXED_RANGES, Check, Checks, Measure
from safeops._core.checks.guards import Guard
from safeops._core.checks.messages import Site
from safeops._core.checks.parameters import ParameterCheck, ParameterChecks
from safeops._core.checks.rules import KINDS, Rule
from safeops._core.policy.policy import Policy
from safeops._core.runtime import location, nesting, pipeline, screening, sync_points
from safeops._core.runtime.ledger import Ledger
from safeops._core.runtime.sites import SiteRow
from safeops._core.runtime.state import Scope, innermost, state

_OURS, _ENGINE, _COMPILED = 4, 8, 16
_PARAMETER = 7  # the `Measure` in declarations.h for a check that a user declared

declared_guards: dict[str, Guard] = {}
"""Those of declared functions and Triton kernels, by the text that stands for each in `safeops::screened`."""


class _Kind(NamedTuple):
    """A kind of call, which `Context::route` packs into a number."""

    device: str
    inner: bool  # another op makes it
    gradient: bool
    hook: bool  # a backward pass makes it, and it is no built-in gradient
    on_host: bool  # some of its tensors are
    late: bool  # compiled code on a GPU makes it

    @classmethod
    def of(cls, number: int) -> _Kind:
        assert RECORDS.library is not None
        kind, index = RECORDS.library.device_type(number >> 13).decode(), number >> 5 & 0xFF
        return cls(kind if kind == "cpu" else f"{kind}:{index}", *(bool(number >> bit & 1) for bit in range(4, -1, -1)))

    def waits(self, policy: Policy) -> bool:
        return policy.mode.waits or (self.late and screening.is_late(policy))

    def plan(self, policy: Policy, guard: Guard, origin: str = "") -> pipeline.Plan:
        kind = self.device.partition(":")[0]
        devices = (kind, "cpu") if self.on_host and kind != "cpu" else (kind,)
        return pipeline.plan_for(policy, BACKEND, guard, devices, origin if self.gradient else None)


def _scope(hook: bool) -> Scope | None:
    return innermost.get() or (state.outside and ((hook and state.backward) or state.outside))


@internals.hidden_from_compiler
def scope(hook: bool) -> int:
    """A number that is the same for scopes that treat calls alike, or 0 if there is none."""
    found = _scope(hook)
    # An address leaves three bits free. The plans keep a policy alive, so no other gets its address meanwhile.
    return 0 if found is None else id(found.policy) | found.checks << 2 | found.in_loss << 1 | state.late


@internals.hidden_from_compiler
def ledger(hook: bool) -> Ledger | None:
    found, owner = _scope(hook), state.owner()
    return None if found is None or owner is None else sync_points.ledger_in(found.group, owner)


@internals.hidden_from_compiler
def guard(text: str) -> Guard | None:
    return declared_guards.get(text) or checked.plain_guards.get(text)


@internals.hidden_from_compiler
def weights() -> bytes:
    """The addresses of the optimizers' memory, in order."""
    with nesting.unguarded():
        return array.array("q", sorted(state.training["torch"].weight_addresses())).tobytes()


@internals.hidden_from_compiler
def route(guard: Guard, number: int) -> bytes:
    plans, kind = state.plans, _Kind.of(number)
    found = _scope(kind.hook)
    if found is None:  # another thread has just called `disable`
        return bytes(CRoute(Action.TO_PYTHON, provisional=True))
    key = (found.policy, guard, number, found.checks, found.in_loss)
    if key not in plans:
        with nesting.unguarded():
            planned = _plan_route(found, guard, kind)
        planned.provisional = not RECORDS.is_settled(kind.device)
        if planned.provisional:
            return bytes(planned)
        plans[key] = bytes(planned)
    answer: bytes = plans[key]
    return answer


def _plan_route(scope: Scope, guard: Guard, kind: _Kind) -> CRoute:
    policy = scope.policy
    if kind.late:  # the graph has replaced a declared op's bad arguments already, for its backward pass too
        guard = next((each.usual for each in declared.OPS.values() if each.if_saved is guard), guard)
    plan = kind.plan(policy, guard)
    if policy.settings.native == "off" or plan.remedy is not None or guard.stricter:
        return CRoute(Action.TO_PYTHON)
    if kind.inner:
        return CRoute(Action.PASS)
    # Which op a gradient belongs to is Python's to say, and it matters if any has a remedy.
    origins = {op for source in (policy, *state.lingering) for op in source.remedied_ops("torch") if kind.gradient}
    if plan.debugged or any(kind.plan(policy, guard, origin).remedy for origin in origins):
        return CRoute(Action.TO_PYTHON)
    if not plan.guarded:
        return CRoute(Action.PASS, hides_inner_ops=plan.disabled)
    gpu = RECORDS.gpu(kind.device)
    other = None if gpu or kind.device == "cpu" else RECORDS.address(kind.device)
    if kind.device != "cpu" and not (gpu or other):
        return CRoute(Action.TO_PYTHON)
    if other and guard.point and guard.point.pooled:  # its copy would wait in the memory of a captured graph
        return CRoute(Action.TO_PYTHON)
    guard = plan.guard
    sign = guard.adapt.sign if guard.adapt else 0
    writes = guard.writes and kind.waits(policy) and scope.checks and not kind.gradient
    if writes and guard.op == "embedding":  # it always writes to a weight
        return CRoute(Action.TO_PYTHON)
    route = CRoute(_action(scope, guard, kind), hides_inner_ops=scope.checks, sign=sign, count=NONE)
    route.spares_weights, route.cancels = writes, guard.writes and guard.cancel is not None
    # CUDA's kernels read through `nonzero` or a copy, which `async` sees. Another vendor's need not.
    route.gpu, route.other, route.reads = gpu, other, bool(other) and guard.kernel in dispatcher.READS
    if guard.point is not None:
        route.count, route.checks[0] = 1, _at_point(guard.point.rule)
    checks = guard.checks.checks if isinstance(guard.checks, Checks) else ()
    if isinstance(guard.checks, Checks) and len(checks) <= MOST_CHECKS and all(map(_is_known_to_the_gate, checks)):
        route.warns, route.count = all(KINDS[check.kind].warns for check in checks), len(checks)
        route.checks[: len(checks)] = [_declared(guard.checks, check) for check in checks]
    if isinstance(guard.checks, ParameterChecks):
        _plan_declared(route, guard.checks)
    return route


def _plan_declared(route: CRoute, signature: ParameterChecks) -> None:
    checks = signature.checks
    if route.action in (Action.DEFER, Action.VOTE) and all(check.at_once for check in checks):
        route.action = Action.CHECK
    if route.action == Action.DISARM:  # no built-in gradient calls a declared op, so nothing has checked this call
        route.action = Action.TO_PYTHON
    fits = len(checks) <= MOST_CHECKS and len(signature.stacked) < 63
    fits = fits and all(check.kind != "lengths" for check in checks)
    if fits and not any(check.lengths or check.first_dim or len(check.ignore) > 1 for check in checks):
        route.count = len(checks)
        route.checks[: len(checks)] = [_of_parameter(signature.stacked, check) for check in checks]


def _of_parameter(stacked: tuple[str, ...], check: ParameterCheck) -> CCheck:
    def at(parameter: object) -> int:
        return stacked.index(parameter) if isinstance(parameter, str) else NONE

    size = check.into if isinstance(check.into, int) else math.inf
    low, high = check.limits if check.kind == "within" else (0, size)
    constants = tuple(value for value in check.ignore if isinstance(value, int))
    limits = CRange.of(Rule(check.kind, check.argument, low, high, constants))
    limits.from_zero = check.kind == "offset" and not check.any_start
    dim = check.dim if isinstance(check.dim, int) else 0
    places = (at(check.into), dim, at(check.dim), at(next(iter(check.ignore), None)), NONE)
    conditions = (sum({1 << at(name) for name in check.unless}), NONE if check.ndim is None else check.ndim)
    traits = (check.negative, check.kind == "offset", True, True, check.at_once, *conditions)
    return CCheck(at(check.argument), 0 if check.kind == "within" else _PARAMETER, *places, *traits, limits)


def _is_known_to_the_gate(check: Check) -> bool:
    return not callable(check.negative) and (check.size is None or check.size.measure <= Measure.SUBSCRIPT)


def _action(scope: Scope, guard: Guard, kind: _Kind) -> Action:
    policy = scope.policy
    if guard.only_in_loss and not scope.in_loss:
        return Action.PASS
    if kind.gradient or guard.backward:
        return Action.DISARM
    if not scope.checks:
        return Action.PASS
    if kind.device == "cpu":
        return Action.TRY if guard.cpu_checks else Action.CHECK
    if not kind.waits(policy) or screening.why_never_waits(BACKEND, policy.mode) is not None:
        return Action.CHECK
    if policy.settings.dump or policy.traces:  # Python copies the arguments, or notes where they came from
        return Action.TO_PYTHON
    return Action.VOTE if policy.mode.votes else Action.DEFER


def _declared(checks: Checks, check: Check) -> CCheck:
    def at(parameter: object) -> int:
        return checks.parameters.index(parameter) if isinstance(parameter, str) else NONE

    measure, of, dim = check.size or (0, None, 0)
    limits = CRange.of(Rule(check.kind, check.argument, *FIXED_RANGES.get(check.kind, (0, 0))))
    limits.first_column, limits.from_zero = check.column is not None, not check.any_start
    places = (at(of), dim if isinstance(dim, int) else 0, at(dim), at(check.ignore), at(check.rows))
    traits = (bool(check.negative), check.kind == "offset", KINDS[check.kind].harmless is not None)
    return CCheck(at(check.argument), measure, *places, *traits, range=limits)


def _at_point(rule: Rule) -> CCheck:
    """The arguments are those of `safeops::checked`."""
    places = (checked.HIGH, 0, NONE, NONE, NONE)
    return CCheck(0, Measure.NUMBER, *places, rule.low < 0, False, True, range=CRange.of(rule))


@internals.hidden_from_compiler
def site(guard: Guard, number: int, sized: bool, *bound: int) -> int:
    """The row in the table of sites for one bound of a call."""
    kind, where = _Kind.of(number), location.locate()
    found = _scope(kind.hook)
    if found is None:
        raise LookupError("another thread has just called `disable`")  # so the gate leaves the call to Python
    if guard.point is None:
        checks = kind.plan(found.policy, guard).guard.checks
        place, rule = Site(guard.op, kind.device, where), _rule(checks, sized, *bound)
    else:
        place, rule = guard.point.site(kind.device, where), guard.point.rule._replace(low=0)
    return state.sites.number(SiteRow(place, found.policy.settings, rule, bool(sized)))


def _rule(checks: Any, sized: bool, *bound: int) -> Rule:
    position, part, slot, dim, ignored = bound
    check = checks.checks[position]
    if isinstance(check, ParameterCheck):
        low, high = check.limits if check.kind == "within" else (0, 0 if sized else math.inf)
        along = dim if check.kind == "index" and dim != NONE else None
        kind = PARTS[part] if part else check.kind
        return Rule(kind, check.argument, low, high, (ignored,) * len(check.ignore), along)
    return Rule(
        PARTS[part] if part else check.kind,
        check.argument if slot == NONE else f"indices[{slot}]",
        *FIXED_RANGES.get(check.kind, (0, 0 if sized else math.inf)),
        ignore=() if check.ignore is None else (ignored,),
        dim=dim if check.kind == "index" and dim != NONE else None,
        column=check.column,
    )


@internals.hidden_from_compiler
def code(address: int) -> int | None:
    """The traits of the code at this address, which is on the stack. None if Python shows no such frame."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and id(frame.f_code) != address:
        frame = frame.f_back
    if frame is None:
        return None
    file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    flags = _OURS * module.startswith("safeops.") | _ENGINE * (module in ENGINE_MODULES)
    return location.origin(file) | flags | _COMPILED * location.is_compiled(file)
