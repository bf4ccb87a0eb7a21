"""The host's side of the checks inside a MindSpore graph or a Paddle static program.

Such a program cannot raise. It replaces each bad value, so that its kernels can run, and notes the fault in a record:
a flat tensor of integers. After each run the backend calls `after_run`, which reads the record when the mode says to.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from safeops._core import catalog
from safeops._core.backend import Backend
from safeops._core.checks import violations
from safeops._core.checks.guards import Guard
from safeops._core.checks.points import Point
from safeops._core.checks.violations import Violation
from safeops._core.evidence import console, refusals
from safeops._core.policy.policy import Policy
from safeops._core.runtime import iteration, location, nesting, pipeline, screening, sync_points
from safeops._core.runtime.records import Record
from safeops._core.runtime.sites import Fault
from safeops._core.runtime.state import Scope, state
from safeops._core.settings import Settings

if TYPE_CHECKING:
    from numpy.typing import NDArray


class FailedCheck(NamedTuple):
    """A check that failed."""

    point: Point
    violation: Violation
    values: Any = None  # all that it tested, if the program kept them


Reader = Callable[["NDArray[Any]"], Iterable[FailedCheck]]
"""From a record's numbers to its failed checks, in the program's order. It may read more, and clear the record."""

_MOST_UNREAD_RUNS = 256
_MOST_KEPT_VALUES = 2**26


# While a program is compiled.


def policy_in_force() -> Policy | None:
    """The policy for a program that is compiled or run now. None if it should be the framework's own, unchanged."""
    scope = state.current()
    is_wanted = scope is not None and scope.checks and not scope.policy.disables([catalog.COMPILED])
    return scope.policy if scope is not None and is_wanted else None


def cache_key(policy: Policy | None) -> str:
    """The same text for policies that put the same checks and remedies into a program. It is empty for no policy."""
    if policy is None:
        return ""
    settings = policy.settings
    return repr([sorted(names) for names in (settings.devices, settings.disable, settings.fallback, settings.patches)])


def plan(policy: Policy, backend: Backend, guard: Guard, device: str) -> pipeline.Plan | None:
    """What to do about one op: the plan's `guard` has the ranges of this type of device. None to leave the op alone."""
    found = pipeline.plan_for(policy, backend, guard, (device,))
    return found if found.guarded else None


def say_unchecked(framework: str, what: str, reason: str) -> None:
    """Say once that some compiled code runs without checks."""
    console.notice(
        (framework, catalog.COMPILED, what, reason),
        f"safeops: {what} runs without checks, because {reason}. SAFEOPS_DISABLE={catalog.COMPILED} hides this line.",
    )


# After it has run.


def examined(point: Point, values: NDArray[Any], limits: Iterable[int] = ()) -> list[FailedCheck]:
    """Test the values that a program kept, which gives eager code's very message. `limits` are a `sized` point's."""
    rule, ends = point.rule, iter(limits)
    if point.sized:
        rule = rule._replace(low=int(next(ends)), high=int(next(ends)))
    violation = violations.examine(rule, values)
    return [] if violation is None else [FailedCheck(point, violation, values)]


def after_run(
    backend: Backend,
    record: Any,
    reader: Reader,
    *,
    scope: Scope | None = None,
    why_at_once: str | None = None,
    is_queued: bool = False,
    sees_reads: bool = False,
    device: str | None = None,
    kept_values: int = 0,
) -> None:
    """Raise the run's fault now, or leave its record to be read later, as the mode asks.

    `scope` is that of a decorator inside the program, if its mode is to decide. `why_at_once` says why this program's
    fault cannot wait, and is empty if that needs no explaining. `is_queued` is for a run on the CPU that may not have
    ended: its record is read late too. `sees_reads` lets `async` wait although the backend's eager checks do not.
    `device` is the one that errors name, if the record has already left it. `kept_values` counts those that the
    reader holds on the device until then.
    """
    scope, owner = scope or state.current(), state.owner()
    ran_on, device = device, backend.device(record)
    settings = scope.policy.settings if scope is not None and scope.checks else None
    faults = functools.partial(_faults, reader, ran_on or device, location.locate(), settings, next(state.clock))
    if scope is None or not scope.checks or not scope.policy.mode.waits:
        return _raise_first(backend, record, faults)
    mode = scope.policy.mode
    reason = why_at_once
    if reason is None and mode.at_reads and sees_reads and owner is not None:
        reason = backend.why_not_wait(mode)
    elif reason is None:
        reason = screening.why_not_wait(screening.Call(backend, scope, catalog.COMPILED, None), owner)
    is_late = device != "cpu" or is_queued
    if reason is not None or (mode.is_prompt and not is_late):
        return _raise_first(backend, record, faults, lambda error: screening.say_why_at_once(error, mode, reason))
    ledger = sync_points.ledger_in(scope.group, owner)
    with ledger.lock:
        if (backend, device) not in ledger.records:
            ledger.records[backend, device] = Record(backend, state.sites)
        runs = ledger.records[backend, device].runs
        runs.setdefault(id(record), (record, faults))  # a record that all runs share keeps its first fault
        state.unread.add(ledger)
        state.busy.add(ledger)
    if not is_late or len(runs) > _MOST_UNREAD_RUNS or (len(runs) - 1) * kept_values > _MOST_KEPT_VALUES:
        sync_points.settle(ledger)


def _faults(
    reader: Reader, device: str, caller: location.Location, settings: Settings | None, order: int, numbers: NDArray[Any]
) -> Iterator[Fault]:
    for point, violation, values in reader(numbers):
        yield Fault(order, point.site(device, caller)._replace(compiled=False), settings, violation, values)


def _raise_first(
    backend: Backend,
    record: Any,
    faults: Callable[[NDArray[Any]], Iterable[Fault]],
    explain: Callable[[Any], None] | None = None,
) -> None:
    with nesting.at_level(nesting.REWRITING):
        found = list(faults(backend.to_numpy(record)))
    for fault in found:
        error = refusals.record(fault.site, fault.violation, fault.settings, order=fault.order, values=fault.values)
        if error is not None:
            if explain is not None:
                explain(error)
            raise iteration.unlike_end_of_data(error) from None
