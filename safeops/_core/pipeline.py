"""The path of every guarded call: check the input, pick the kernel, run it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from safeops._core import checks, debug, events, location, nesting
from safeops._core.backend import Backend
from safeops._core.guards import Guard, Launch
from safeops._core.nesting import CHECKED, REWRITING, UNGUARDED, thread
from safeops._core.policy import Policy, Remedy, names_of
from safeops._core.rules import Bound
from safeops._core.scopes import Scope, innermost, state

Devices = tuple[str, ...]
"""The device types of a call's tensors, an accelerator first."""


class Plan(NamedTuple):
    guarded: bool
    remedy: Remedy | None
    disabled: bool
    debugged: bool


def _plan(policy: Policy, backend: Backend, guard: Guard, devices: Devices, origin: str | None) -> Plan:
    if policy.disables(guard.names):
        return Plan(False, None, True, False)
    guarded, remedy = any(map(policy.guards_device, devices)), None
    for source in (policy, *state.lingering):
        remedy = source.remedy(backend.name, guard.names, devices[0])
        if remedy is None and origin:  # an op's name covers the kernels that its gradient runs
            inherited = source.remedy(backend.name, names_of(origin), devices[0])
            remedy = inherited if inherited and inherited.kind == "cpu" else None
        if remedy is not None:
            break
    if remedy is not None and remedy.kind == "cpu" and devices[0] == "cpu" and guard.host is None:
        remedy = None  # it is there already
    # A scope's backward pass runs on other threads, and perhaps after the scope has ended.
    sources = (policy,) if origin is None else (policy, *state.lingering)
    debugged = devices[0] != "cpu" and any(source.mode == "debug" for source in sources)
    return Plan(guarded or remedy is not None, remedy, False, debugged)


def run(
    backend: Backend,
    guard: Guard,
    devices: Devices,
    launch: Launch,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Make a guarded call. `launch(*args, **kwargs)` is the framework's own kernel."""
    level = thread.level
    own = innermost.get()
    scope = own or state.outside
    if scope is None or level == UNGUARDED:
        return launch(*args, **kwargs)
    origin = None
    if backend.in_backward():
        origin = backend.backward_origin()
        scope = own or state.backward or scope
    key, plans = (scope.policy, guard, devices, origin), state.plans
    plan = plans.get(key)
    if plan is None:
        plan = plans[key] = _plan(scope.policy, backend, guard, devices, origin)
    guarded, remedy, disabled, debugged = plan
    if level:
        if remedy is None or (level == REWRITING and remedy.kind == "rewrite"):
            return launch(*args, **kwargs)
        return _remedied(backend, guard, devices, remedy, launch, args, kwargs)
    if not guarded and not disabled:
        return launch(*args, **kwargs)
    # With remedies alone in force this op goes unchecked, so the ops inside it must count as outermost.
    thread.level = CHECKED if scope.checks or remedy or disabled else level
    try:
        if disabled:
            return launch(*args, **kwargs)
        if debugged and (scope.checks or origin is not None) and backend.may_sync(devices[0]):
            thread.level = CHECKED
            debug.settle(backend, guard.op, devices[0])
            watch = functools.partial(debug.watch, backend, guard, devices[0], origin)
            return _guarded(backend, guard, devices, scope, remedy, origin is not None, launch, args, kwargs, watch)
        return _guarded(backend, guard, devices, scope, remedy, origin is not None, launch, args, kwargs)
    finally:
        thread.level = level


def _guarded(
    backend: Backend,
    guard: Guard,
    devices: Devices,
    scope: Scope,
    remedy: Remedy | None,
    gradient: bool,
    launch: Launch,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    watch: Launch | None = None,
) -> Any:
    adapted = guard.adapt(*args, **kwargs) if guard.adapt else None
    if adapted is not None:
        _record(adapted.kind, guard.op, adapted.what, f"SAFEOPS_DISABLE={guard.op}", asked=gradient)
        args = adapted.args
        if adapted.on_host:
            devices, remedy, launch = ("cpu",), None, _host_launch(backend, guard, launch)
    on_cpu = devices[0] == "cpu"
    checked = remedy is not None or (scope.checks and not (on_cpu and guard.cpu_checks))
    if checked:
        args, kwargs = _screened(backend, guard, devices, scope, gradient, args, kwargs)
    try:
        if remedy is not None:
            if watch is not None and remedy.kind == "rewrite":
                rewritten = functools.partial(_remedied, backend, guard, devices, remedy, launch, args, kwargs)
                return watch(launch, args, kwargs, rewritten)
            return _remedied(backend, guard, devices, remedy, launch, args, kwargs)
        if watch is not None and not on_cpu:
            return watch(launch, args, kwargs, functools.partial(launch, *args, **kwargs))
        return launch(*args, **kwargs)
    except Exception as error:
        missing = not on_cpu and backend.is_missing_kernel(error)
        relaunch = False
        if not checked and (missing or scope.checks or (gradient and state.deferring)):
            original = args
            args, kwargs = _screened(backend, guard, devices, scope, gradient, args, kwargs)
            relaunch = args is not original
        if not missing and not relaunch:
            raise
    if not missing:
        return launch(*args, **kwargs)
    with nesting.unguarded():
        result = backend.on_host(guard, launch, args, kwargs)
    what = f"{devices[0]} has no kernel for this call, so it runs on the host"
    _record("fallback", guard.op, what, f"SAFEOPS_FALLBACK={guard.op}", asked=gradient)
    return result


def _host_launch(backend: Backend, guard: Guard, launch: Launch) -> Launch:
    return lambda *args, **kwargs: backend.on_host(guard, launch, args, kwargs)


def _screened(
    backend: Backend,
    guard: Guard,
    devices: Devices,
    scope: Scope,
    gradient: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments that are safe to launch with: the same objects, unless a deferring mode replaced one."""
    gradient = gradient or guard.backward
    if guard.bounds is None or (guard.only_in_loss and not scope.in_loss) or (gradient and not state.deferring):
        return args, kwargs
    if devices[0] != "cpu" and not backend.may_sync(devices[0]):
        return args, kwargs
    try:
        bounds: Sequence[Bound] = guard.bounds(*args, **kwargs)
    except Exception:  # a malformed call, which the framework refuses on the host in its own words
        return args, kwargs
    if not bounds:
        return args, kwargs
    stand_ins = (
        checks.disarm(backend, bounds) if gradient else checks.apply(backend, scope, guard.op, bounds, (args, kwargs))
    )
    if not stand_ins:
        return args, kwargs
    kept = args[:1] if guard.writes else ()
    return (*kept, *checks.substitute(stand_ins, args[len(kept) :])), checks.substitute(stand_ins, kwargs)


def _remedied(
    backend: Backend,
    guard: Guard,
    devices: Devices,
    remedy: Remedy,
    launch: Launch,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if remedy.kind == "rewrite" and guard.rewrite is not None:
        with nesting.at_level(REWRITING):
            result = guard.rewrite(*args, **kwargs)
            if result is NotImplemented:
                return launch(*args, **kwargs)
        kind, what = "rewrite", f"built from sound ops on {devices[0]}"
    else:
        with nesting.unguarded():
            result = backend.on_host(guard, launch, args, kwargs)
        kind, what = "fallback", "runs on the host"
    _record(kind, guard.op, f"{what}, because of {remedy.cause}", remedy.undo, asked=True)
    return result


def _record(kind: str, op: str, what: str, setting: str, asked: bool) -> None:
    line = location.locate().user
    events.record(kind, op, line, lambda: f"{op}: {what} (at {line})", setting=setting, asked=asked)
