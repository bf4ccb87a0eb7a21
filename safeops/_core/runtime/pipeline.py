"""The path of every guarded call: check the input, pick the kernel, run it."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from safeops._core.backend import Backend
from safeops._core.catalog import names_of
from safeops._core.checks.guards import Guard, Launch
from safeops._core.checks.rules import KINDS
from safeops._core.evidence import console, events
from safeops._core.policy import chips
from safeops._core.policy.policy import Policy, Remedy
from safeops._core.runtime import hardware, location, nesting, proofs, screening
from safeops._core.runtime.nesting import CHECKED, REWRITING, UNGUARDED, thread
from safeops._core.runtime.state import Scope, innermost, state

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
    plan = state.plans.get((scope.policy, guard, devices, None)) or plan_for(scope.policy, backend, guard, devices)
    if level:  # inside another op, or one of our checks
        if plan.remedy is None or (level == REWRITING and plan.remedy.kind == "rewrite"):
            return launch(*args, **kwargs)
        return plan.remedied(plan.remedy, launch, args, kwargs)
    if backend.in_backward():
        origin = backend.backward_origin()
        if origin is None or guard.stricter:  # a hook, a second forward pass, or a gradient with checks of its own
            scope = innermost.get() or state.backward or scope
        plan = plan_for(scope.policy, backend, guard, devices, origin)
    # With remedies alone in force this op goes unchecked, so the ops inside it must count as outermost.
    if plan.disabled or (plan.guarded and (scope.checks or plan.remedy)):
        thread.level = CHECKED
    try:
        return plan.call(scope, launch, args, kwargs) if plan.guarded else launch(*args, **kwargs)
    finally:
        thread.level = level


def screen(
    backend: Backend, guard: Guard, devices: Devices, args: _Args, kwargs: _Keywords
) -> tuple[_Args, _Keywords, str | None]:
    """The checks of `run` alone, for code that the caller runs itself, and in which other ops stay guarded.

    Returns the arguments to go on with, and what went wrong if the rule could not be applied.
    """
    scope = innermost.get() or state.outside
    if scope is not None and backend.in_backward():
        scope = innermost.get() or state.backward or scope
    if scope is None or not scope.checks or thread.level:
        return args, kwargs, None
    plan = plan_for(scope.policy, backend, guard, devices)
    if not plan.guarded:
        return args, kwargs, None
    thread.level = CHECKED
    try:
        return plan._screened(scope, plan.device, tuple, args, kwargs)[1:]
    finally:
        thread.level = nesting.OUTSIDE


def plan_for(policy: Policy, backend: Backend, guard: Guard, devices: Devices, origin: str | None = None) -> Plan:
    key, plans = (policy, guard, devices, origin), state.plans
    plan: Plan | None = plans.get(key)
    if plan is None:
        plan = plans[key] = Plan(policy, backend, guard, devices, origin)
    return plan


def as_on(backend: Backend, guard: Guard, device: str) -> Guard:
    """The guard with the ranges of this type of device."""
    for exception in guard.ranges:
        if exception.device == device and (
            not exception.chips or chips.all_match(hardware.chips_of(backend, device), exception.chips)
        ):
            guard = dataclasses.replace(guard, checks=exception.change(guard.checks), ranges=())
    return guard


def _up_to_target(backend: Backend, args: _Args) -> _Args:
    """The arguments of a write, as far as the first tensor, which is the one that it changes."""
    return next((args[: count + 1] for count, argument in enumerate(args) if backend.is_tensor(argument)), ())


@dataclasses.dataclass
class _RefusedWrite:
    """Takes the place of the kernel, for a write whose index is known to be bad."""

    backend: Backend
    launch: Launch
    target: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.backend.without_writing(self.target, functools.partial(self.launch, *args, **kwargs))


class Plan:
    """What the policies in force say about one op on one set of devices, worked out once.

    `origin` is as `Backend.backward_origin` gives it. `guard.checks` are those of the device that runs the op.
    """

    def __init__(self, policy: Policy, backend: Backend, guard: Guard, devices: Devices, origin: str | None) -> None:
        self.backend, self.guard, self.device, self.origin = backend, guard, devices[0], origin
        self.gradient = origin is not None
        self.disabled = policy.disables(guard.names)
        self.remedy = None if self.disabled or guard.point else self._find_remedy(policy)
        self.guard = as_on(backend, guard, "cpu" if self.remedy and self.remedy.kind == "cpu" else self.device)
        self.guarded = not self.disabled and (self.remedy is not None or any(map(policy.guards_device, devices)))
        # A scope's backward pass runs on other threads, and perhaps after the scope has ended.
        sources = (policy, *state.lingering) if self.gradient else (policy,)
        self.debugged = self.device != "cpu" and not guard.point and any(source.mode.watches for source in sources)

    def _find_remedy(self, policy: Policy) -> Remedy | None:
        find_chips = functools.partial(hardware.chips_of, self.backend, self.device)
        for source in (policy, *state.lingering):
            remedy = source.remedy(self.backend.name, self.guard.names, self.device, find_chips)
            if remedy is None and self.origin:  # an op's name covers the kernels that its gradient runs
                inherited = source.remedy(self.backend.name, names_of(self.origin), self.device, find_chips)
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
            state.debugger.settle(backend, guard.op, device)
        adapted = guard.adapt.apply(*args, **kwargs) if guard.adapt else None
        if adapted is not None:
            self._record(adapted.kind, adapted.what, f"SAFEOPS_DISABLE={guard.op}", asked=self.gradient)
            args = adapted.args
            if adapted.on_host:
                device, remedy, launch, watched = "cpu", None, self._from_host(launch), False
        wanted = scope.checks or self.gradient or guard.stricter
        checked = remedy is not None or (wanted and not (device == "cpu" and guard.cpu_checks))
        failure = None
        if checked:
            launch, args, kwargs, failure = self._screened(scope, device, launch, args, kwargs)
            if type(launch) is _RefusedWrite:
                return launch(*args, **kwargs)
        try:
            if watched and (remedy is None or remedy.kind == "rewrite"):
                result = self._watched(remedy, launch, args, kwargs)
            else:
                result = launch(*args, **kwargs) if remedy is None else self.remedied(remedy, launch, args, kwargs)
        except Exception as error:
            missing = device != "cpu" and backend.is_missing_kernel(error)
            original = args
            if not checked and (missing or wanted):
                launch, args, kwargs, _ = self._screened(scope, device, launch, args, kwargs)
            if not missing and args is original:
                raise
        else:
            if failure is not None:
                self._say_rule_failed(failure)
            if state.busy:
                screening.note_result(result)
            return result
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
        return state.debugger.watch(self.backend, self.guard, self.device, self.origin, launch, args, kwargs, chosen)

    def _screened(
        self, scope: Scope, device: str, launch: Launch, args: _Args, kwargs: _Keywords
    ) -> tuple[Launch, _Args, _Keywords, str | None]:
        """A call that is safe to launch: the same objects, unless a waiting mode replaced one.

        The last item is what went wrong, if the op's rule could not be applied.
        """
        backend, guard = self.backend, self.guard
        gradient = (self.gradient or guard.backward) and not guard.stricter
        if guard.checks is None or (guard.only_in_loss and not scope.in_loss):
            return launch, args, kwargs, None
        captured = device != "cpu" and not backend.may_sync(device)
        if captured and not screening.is_carried(backend, scope, device):
            return launch, args, kwargs, None
        if gradient and not (captured or state.busy or state.tainted):
            return launch, args, kwargs, None
        try:
            bounds = guard.bounds(backend, args, kwargs)
        except Exception as error:  # most likely a malformed call, which the framework refuses in its own words
            return launch, args, kwargs, repr(error)
        if not bounds:
            return launch, args, kwargs, None
        kept = _up_to_target(backend, args) if guard.writes else ()
        cancel = guard.cancel or (backend.canceller(kept[-1]) if kept else None)
        # A replaced index points at a place that the call was not aimed at.
        may_spoil = bool(kept) and cancel is None and any(KINDS[each.rule.kind].is_index for each in bounds)
        if gradient:
            replacements = screening.disarm(backend, bounds)
        else:
            inputs, written = (args[:1], {}) if guard.point else (args, kwargs), kept[-1] if kept else None
            place = guard.stricter(*args, **kwargs) if guard.stricter else None
            call = screening.Call(backend, scope, guard.op, inputs, None, written, guard.point, place, may_spoil)
            replacements = (screening.capture if captured else screening.apply)(call, bounds)
        if not replacements:
            return launch, args, kwargs, None
        rest, kwargs = screening.substitute(replacements, (args[len(kept) :], kwargs))
        if may_spoil and not (gradient or captured):
            return _RefusedWrite(backend, launch, kept[-1]), (*kept, *rest), kwargs, None
        if gradient or not kept or cancel is None:
            return launch, (*kept, *rest), kwargs, None
        given = {id(bound.source): bound.source for bound in bounds}
        pairs = [(backend.stored(given[key]), backend.stored(new)) for key, new in replacements.items()]
        with nesting.at_level(REWRITING):
            return (*cancel(pairs, launch, (*kept, *rest), kwargs), None)

    def _say_rule_failed(self, failure: str) -> None:
        """The framework took a call that our rule failed on, so it was not malformed."""
        op = self.guard.op
        console.notice(
            ("rule", self.backend.name, op),
            f"safeops: {op} ran unchecked at {location.locate().user}, because its rule failed with {failure}. "
            "This is a bug in safeops; please report it.",
        )

    def remedied(self, remedy: Remedy, launch: Launch, args: _Args, kwargs: _Keywords) -> Any:
        backend, guard = self.backend, self.guard
        if remedy.when and guard.may_use_ai_cpu and not guard.may_use_ai_cpu(*args, **kwargs):
            with nesting.at_level(REWRITING):
                return launch(*args, **kwargs)
        cause, setting = remedy.cause, remedy.undo
        if remedy.kind == "rewrite" and guard.rewrite is not None:
            with nesting.at_level(REWRITING):
                sound = not guard.trial or proofs.verdict(backend, guard.op, self.device, guard.trial(*args, **kwargs))
                result = guard.rewrite(*args, **kwargs) if sound else NotImplemented
                if result is NotImplemented and sound is not False:
                    return launch(*args, **kwargs)
            if sound:
                self._record("rewrite", f"built from sound ops on {self.device}, because of {cause}", setting, True)
                return result
            cause, setting = f"a failed trial of the rewrite that {cause} asks for", f"SAFEOPS_FALLBACK={guard.op}"
        with nesting.unguarded():
            result = backend.on_host(guard, launch, args, kwargs)
        self._record("fallback", f"runs on the host, because of {cause}", setting, asked=True)
        return result

    def _record(self, kind: str, what: str, setting: str, asked: bool) -> None:
        op, line = self.guard.op, location.locate().user
        events.record(kind, op, line, lambda: f"{op}: {what} (at {line})", setting=setting, asked=asked)
