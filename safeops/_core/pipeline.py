"""The path of every guarded call: check the input, pick the kernel, run it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from safeops._core import checks, debug, events, location, nesting
from safeops._core.backend import Backend
from safeops._core.guards import Guard, Launch
from safeops._core.nesting import CHECKED, REWRITING, UNGUARDED, thread
from safeops._core.policy import Policy, Remedy, names_of
from safeops._core.rules import Bound
from safeops._core.scopes import Scope, innermost, state

Devices = tuple[str, ...]
"""The device types of a call's tensors, an accelerator first."""
_Args = tuple[Any, ...]
_Keywords = dict[str, Any]


def run(backend: Backend, guard: Guard, devices: Devices, launch: Launch, args: _Args, kwargs: _Keywords) -> Any:
    """Make a guarded call. `launch(*args, **kwargs)` is the framework's own kernel."""
    level = thread.level
    scope = innermost.get() or state.outside
    if scope is None or level == UNGUARDED:
        return launch(*args, **kwargs)
    plan = state.plans.get((scope.policy, guard, devices, None)) or _plan(scope.policy, backend, guard, devices, None)
    if level:  # inside another op, or one of our checks
        if plan.remedy is None or (level == REWRITING and plan.remedy.kind == "rewrite"):
            return launch(*args, **kwargs)
        return plan.remedied(plan.remedy, launch, args, kwargs)
    if backend.in_backward():
        scope = innermost.get() or state.backward or scope
        plan = _plan(scope.policy, backend, guard, devices, backend.backward_origin())
    # With remedies alone in force this op goes unchecked, so the ops inside it must count as outermost.
    if plan.disabled or (plan.guarded and (scope.checks or plan.remedy)):
        thread.level = CHECKED
    try:
        return plan.call(scope, launch, args, kwargs) if plan.guarded else launch(*args, **kwargs)
    finally:
        thread.level = level


def _plan(policy: Policy, backend: Backend, guard: Guard, devices: Devices, origin: str | None) -> _Plan:
    key, plans = (policy, guard, devices, origin), state.plans
    plan: _Plan | None = plans.get(key)
    if plan is None:
        plan = plans[key] = _Plan(policy, backend, guard, devices, origin)
    return plan


class _Plan:
    """What the policies in force say about one op on one set of devices, worked out once.

    `origin` is as `Backend.backward_origin` gives it.
    """

    def __init__(self, policy: Policy, backend: Backend, guard: Guard, devices: Devices, origin: str | None) -> None:
        self.backend, self.guard, self.device, self.origin = backend, guard, devices[0], origin
        self.gradient = origin is not None
        self.disabled = policy.disables(guard.names)
        self.remedy = None if self.disabled else self._find_remedy(policy)
        self.guarded = not self.disabled and (self.remedy is not None or any(map(policy.guards_device, devices)))
        # A scope's backward pass runs on other threads, and perhaps after the scope has ended.
        sources = (policy, *state.lingering) if self.gradient else (policy,)
        self.debugged = self.device != "cpu" and any(source.mode == "debug" for source in sources)

    def _find_remedy(self, policy: Policy) -> Remedy | None:
        for source in (policy, *state.lingering):
            remedy = source.remedy(self.backend.name, self.guard.names, self.device)
            if remedy is None and self.origin:  # an op's name covers the kernels that its gradient runs
                inherited = source.remedy(self.backend.name, names_of(self.origin), self.device)
                remedy = inherited if inherited and inherited.kind == "cpu" else None
            if remedy is not None:
                already_there = remedy.kind == "cpu" and self.device == "cpu" and self.guard.host is None
                return None if already_there else remedy
        return None

    def call(self, scope: Scope, launch: Launch, args: _Args, kwargs: _Keywords) -> Any:
        backend, guard, device, remedy = self.backend, self.guard, self.device, self.remedy
        watched = self.debugged and (scope.checks or self.gradient) and backend.may_sync(device)
        if watched:
            thread.level = CHECKED
            debug.settle(backend, guard.op, device)
        adapted = guard.adapt(*args, **kwargs) if guard.adapt else None
        if adapted is not None:
            self._record(adapted.kind, adapted.what, f"SAFEOPS_DISABLE={guard.op}", asked=self.gradient)
            args = adapted.args
            if adapted.on_host:
                device, remedy, launch, watched = "cpu", None, self._from_host(launch), False
        checked = remedy is not None or (scope.checks and not (device == "cpu" and guard.cpu_checks))
        if checked:
            args, kwargs = self._screened(scope, device, args, kwargs)
        try:
            if watched and (remedy is None or remedy.kind == "rewrite"):
                return self._watched(remedy, launch, args, kwargs)
            return launch(*args, **kwargs) if remedy is None else self.remedied(remedy, launch, args, kwargs)
        except Exception as error:
            missing = device != "cpu" and backend.is_missing_kernel(error)
            original = args
            if not checked and (missing or scope.checks or (self.gradient and state.deferring)):
                args, kwargs = self._screened(scope, device, args, kwargs)
            if not missing and args is original:
                raise
        if not missing:
            return launch(*args, **kwargs)
        with nesting.unguarded():
            result = backend.on_host(guard, launch, args, kwargs)
        what = f"{device} has no kernel for this call, so it runs on the host"
        self._record("fallback", what, f"SAFEOPS_FALLBACK={guard.op}", asked=self.gradient)
        return result

    def _from_host(self, launch: Launch) -> Launch:
        return lambda *args, **kwargs: self.backend.on_host(self.guard, launch, args, kwargs)

    def _watched(self, remedy: Remedy | None, launch: Launch, args: _Args, kwargs: _Keywords) -> Any:
        kernel = functools.partial(launch, *args, **kwargs)
        chosen = kernel if remedy is None else functools.partial(self.remedied, remedy, launch, args, kwargs)
        return debug.watch(self.backend, self.guard, self.device, self.origin, launch, args, kwargs, chosen)

    def _screened(self, scope: Scope, device: str, args: _Args, kwargs: _Keywords) -> tuple[_Args, _Keywords]:
        """Arguments that are safe to launch with: the same objects, unless a deferring mode replaced one."""
        backend, guard = self.backend, self.guard
        gradient = self.gradient or guard.backward
        if guard.bounds is None or (guard.only_in_loss and not scope.in_loss) or (gradient and not state.deferring):
            return args, kwargs
        if device != "cpu" and not backend.may_sync(device):
            return args, kwargs
        try:
            bounds: Sequence[Bound] = guard.bounds(*args, **kwargs)
        except Exception:  # a malformed call, which the framework refuses on the host in its own words
            return args, kwargs
        if not bounds:
            return args, kwargs
        if gradient:
            stand_ins = checks.disarm(backend, bounds)
        else:
            stand_ins = checks.apply(backend, scope, guard.op, bounds, (args, kwargs))
        if not stand_ins:
            return args, kwargs
        kept = args[:1] if guard.writes else ()
        return (*kept, *checks.substitute(stand_ins, args[len(kept) :])), checks.substitute(stand_ins, kwargs)

    def remedied(self, remedy: Remedy, launch: Launch, args: _Args, kwargs: _Keywords) -> Any:
        if remedy.kind == "rewrite" and self.guard.rewrite is not None:
            with nesting.at_level(REWRITING):
                result = self.guard.rewrite(*args, **kwargs)
                if result is NotImplemented:
                    return launch(*args, **kwargs)
            kind, what = "rewrite", f"built from sound ops on {self.device}"
        else:
            with nesting.unguarded():
                result = self.backend.on_host(self.guard, launch, args, kwargs)
            kind, what = "fallback", "runs on the host"
        self._record(kind, f"{what}, because of {remedy.cause}", remedy.undo, asked=True)
        return result

    def _record(self, kind: str, what: str, setting: str, asked: bool) -> None:
        op, line = self.guard.op, location.locate().user
        events.record(kind, op, line, lambda: f"{op}: {what} (at {line})", setting=setting, asked=asked)
