"""What the gate asks the first time that it meets a kind of call, a line or a file. It then finds the answer itself."""

from __future__ import annotations

import asyncio
import ctypes
import math
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND, ENGINE_MODULES
from safeops._backends.torch.intercept import checked
from safeops._backends.torch.native.keeper import KEEPER
from safeops._backends.torch.native.library import MOST_CHECKS, NONE, PARTS, Action, CCheck, CRange, CRoute
from safeops._backends.torch.training.steps import STEPS
from safeops._core.checks.declarations import FIXED_RANGES, Check, Checks, Measure
from safeops._core.checks.guards import Guard
from safeops._core.checks.messages import Site
from safeops._core.checks.rules import KINDS, Rule
from safeops._core.policy.policy import Policy
from safeops._core.runtime import checkpoints, location, nesting, owners, pipeline, screening
from safeops._core.runtime.location import Line
from safeops._core.runtime.sites import SiteRow
from safeops._core.runtime.state import innermost, state

_OURS, _ENGINE, _COMPILED = 4, 8, 16
_routes: dict[bytes, CRoute] = {}  # the gate holds their addresses, so they are kept, each once
_files: dict[str, int] = {}


class _Kind(NamedTuple):
    """A kind of call, which `Context` in context.h packs into a number."""

    device: str
    inner: bool
    gradient: bool
    checks: bool
    in_loss: bool
    on_host: bool
    late: bool  # compiled code on a GPU makes it

    @classmethod
    def of(cls, number: int) -> _Kind:
        assert KEEPER.library is not None
        kind, index = KEEPER.library.device_type(number >> 14).decode(), number >> 6 & 0xFF
        return cls(kind if kind == "cpu" else f"{kind}:{index}", *(bool(number >> bit & 1) for bit in range(5, -1, -1)))

    def waits(self, policy: Policy) -> bool:
        return policy.mode.waits or (self.late and screening.is_late(policy))

    def plan(self, policy: Policy, guard: Guard, origin: str = "") -> pipeline.Plan:
        kind = self.device.partition(":")[0]
        devices = (kind, "cpu") if self.on_host and kind != "cpu" else (kind,)
        return pipeline.plan_for(policy, BACKEND, guard, devices, origin if self.gradient else None)


@internals.hidden_from_compiler
def _route(policy: Policy, guard: Guard, number: int) -> int:
    plans, kind = state.plans, _Kind.of(number)
    with nesting.unguarded():
        route = _plan_route(policy, guard, kind)
    address = ctypes.addressof(_routes.setdefault(bytes(route), route))
    if KEEPER.is_settled(kind.device):
        plans[policy, guard, number] = address
    return address


def _plan_route(policy: Policy, guard: Guard, kind: _Kind) -> CRoute:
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
    device = None if kind.device == "cpu" else KEEPER.address(kind.device)
    if kind.device != "cpu" and device is None:
        return CRoute(Action.TO_PYTHON)
    guard = plan.guard
    sign = guard.adapt.sign if guard.adapt else 0
    writes = guard.writes and kind.waits(policy) and kind.checks and not kind.gradient
    if writes and guard.op == "embedding":  # it always writes to a weight
        return CRoute(Action.TO_PYTHON)
    route = CRoute(_action(policy, guard, kind), True, kind.checks, sign, False, writes, device, NONE)
    if guard.point is not None:
        route.count, route.checks[0] = 1, _at_point(guard.point.rule)
    checks = guard.checks.checks if isinstance(guard.checks, Checks) else ()
    is_data = len(checks) <= MOST_CHECKS and not any(callable(check.negative) for check in checks)
    if isinstance(guard.checks, Checks) and is_data:
        route.warns, route.count = all(KINDS[check.kind].warns for check in checks), len(checks)
        route.checks[: len(checks)] = [_declared(guard.checks, check) for check in checks]
    return route


def _action(policy: Policy, guard: Guard, kind: _Kind) -> Action:
    if guard.only_in_loss and not kind.in_loss:
        return Action.PASS
    if kind.gradient or guard.backward:
        return Action.DISARM
    if not kind.checks:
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
    return CCheck(at(check.argument), measure, *places, *traits, limits)


def _at_point(rule: Rule) -> CCheck:
    """The arguments are those of `safeops::checked`."""
    places = (checked.HIGH, 0, NONE, NONE, NONE)
    return CCheck(0, Measure.NUMBER, *places, rule.low < 0, False, True, CRange.of(rule))


@internals.hidden_from_compiler
def _site(*key: Any) -> int:
    """The row in the table of sites for one bound of a call."""
    policy, guard, number, *bound, sized, user_file, user_line, library_file, library_line = key
    kind = _Kind.of(number)
    where = location.joined(user_file and Line(user_file, user_line), library_file and Line(library_file, library_line))
    if guard.point is None:
        site, rule = Site(guard.op, kind.device, where), _rule(kind.plan(policy, guard).guard.checks, sized, *bound)
    else:
        site, rule = guard.point.site(kind.device, where), guard.point.rule._replace(low=0)
    row = state.plans[key] = state.sites.number(SiteRow(site, policy.settings, rule, bool(sized)))
    return row


def _rule(checks: Any, sized: bool, *bound: int) -> Rule:
    position, part, slot, dim, ignored = bound
    check = checks.checks[position]
    return Rule(
        PARTS[part] if part else check.kind,
        check.argument if slot == NONE else f"indices[{slot}]",
        *FIXED_RANGES.get(check.kind, (0, 0 if sized else math.inf)),
        ignore=() if check.ignore is None else (ignored,),
        dim=dim if check.kind == "index" and dim != NONE else None,
        column=check.column,
    )


@internals.hidden_from_compiler
def _file_kind(frame: FrameType) -> int:
    file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    flags = _OURS * module.startswith("safeops.") | _ENGINE * (module in ENGINE_MODULES)
    _files[file] = location.origin(file) | flags | _COMPILED * location.is_compiled(file)
    return _files[file]


LINKS = SimpleNamespace(
    state=state,
    thread=nesting.thread,
    innermost=innermost.get,
    route=_route,
    site=_site,
    files=_files,
    file_kind=_file_kind,
    owners=owners.thread,
    running_loop=internals.running_loop,
    current_task=asyncio.current_task,
    ledger_in=checkpoints.ledger_in,
    optimizers=STEPS.optimizers,
)
