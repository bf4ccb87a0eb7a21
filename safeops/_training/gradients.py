"""The last check of a step: that its gradients are finite."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable

from safeops._core.backend import Backend
from safeops._core.checks import rules, violations
from safeops._core.checks.messages import Site
from safeops._core.evidence import refusals
from safeops._core.policy.policy import Policy
from safeops._core.runtime import location, nesting, screening, sync_points
from safeops._core.runtime.sites import Fault
from safeops._core.runtime.state import Scope, state

OP = "step"
_TOLD = "a NaN reached a step"
Pairs = Sequence[tuple[Any, Any]]
"""Weights, each with its gradient."""


def check(backend: Backend, policy: Policy, pairs: Pairs, totals: Sequence[Any], name_of: Callable[[Any], str]) -> None:
    """Leave the answer in the caller's ledger, so that the vote reads it in the sync that it makes anyway.

    `totals` are sums over the gradients. A sum can overflow, so one that is not finite only calls for a closer look.
    """
    group = state.ledger_groups[policy.mode]
    ledger = sync_points.ledger_in(group, state.owner())
    look = functools.partial(_first_bad, backend, policy, pairs, name_of)
    if not policy.mode.votes and policy.settings.gradients != "finite":
        return _warn_once(backend, totals, look)
    with nesting.unguarded():
        for total in totals:
            bound, device = rules.gradient(total, "gradients"), backend.device(total)
            if device != "cpu" and backend.device_ops is not None:
                call = screening.Call(backend, Scope(policy, group), OP, ())
                (waiting,) = screening.leave_on_device(call, ledger, device, [bound])
                ledger.confirmations[waiting.order] = look
                ledger.inputs.pop(waiting.order, None)
            elif backend.suspects([bound]) and (fault := look()):
                error = refusals.record(fault.site, fault.violation, fault.settings, values=fault.values)
                assert error is not None
                return sync_points.hold(ledger, fault.order, error)
    return None


def _warn_once(backend: Backend, totals: Sequence[Any], look: Callable[[], Fault | None]) -> None:
    """Tracing refuses nothing, but it does say where a NaN was born. Once that is in the weights, all steps have it."""
    if _TOLD not in state.history.said:
        with nesting.unguarded():
            fault = backend.suspects([rules.gradient(total, "gradients") for total in totals]) and look()
        if fault:
            state.history.said.add(_TOLD)
            refusals.record(fault.site, fault.violation, fault.settings, values=fault.values, only_warn=True)


def _first_bad(backend: Backend, policy: Policy, pairs: Pairs, name_of: Callable[[Any], str]) -> Fault | None:
    for weight, gradient in pairs:
        violation = violations.examine(rules.gradient(None, "").rule, backend.to_numpy(gradient))
        if violation is not None:
            rule = violation.rule._replace(argument=f"{name_of(weight)}.grad")
            site = Site(OP, backend.device(gradient), location.locate())
            return Fault(next(state.clock), site, policy.settings, violation._replace(rule=rule), gradient)
    return None
