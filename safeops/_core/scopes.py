"""Which policy is in force: the process's, a scope's, or only the remedies that scopes left on."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Callable, NamedTuple

from safeops._core import pending, settings
from safeops._core.pending import Ledger
from safeops._core.policy import Policy


class Scope(NamedTuple):
    policy: Policy
    ledger: Ledger  # where `defer` records
    checks: bool = True
    in_loss: bool = False
    training: bool = False  # inside a loss that feeds an optimizer, even where it turns gradients off


class _State:
    def __init__(self) -> None:
        self.process: Scope | None = None
        self.outside: Scope | None = None  # for code in no scope: the process's, else remedies alone
        self.backward: Scope | None = None  # for the backward pass of a scope that deferred its checks
        self.lingering: list[Policy] = []  # every scope's policy so far, latest first
        self.policies: dict[Any, Policy] = {}
        self.plans: dict[Any, Any] = {}
        self.deferring = False  # an argument has been replaced, or may have been
        self.waits = False  # a fault may be pending at an optimizer step
        self.declared_skip: Policy | None = None  # of a scope, which need not have been entered yet


state = _State()
innermost: ContextVar[Scope | None] = ContextVar("safeops_scope", default=None)
on_new_policy: list[Callable[[Policy], None]] = []
"""Called with each policy, other than `off`, before it comes into force."""
on_change: list[Callable[[], None]] = []
"""Called whenever `state.waits` or the answer of `skip_policy` may have changed."""
on_deferred_fault: list[Callable[[], None]] = []
"""Called before a checkpoint raises, to discard the gradients that a bad batch may have left."""


def current() -> Scope | None:
    return innermost.get() or state.outside


def _policy(base: settings.Settings, options: Mapping[str, Any]) -> Policy:
    policy = Policy(base if settings.switched_off() else dataclasses.replace(base, **options))
    if policy.mode != "off":
        for listener in on_new_policy:
            listener(policy)
    return policy


def _notify(listeners: list[Callable[[], None]]) -> None:
    for listener in listeners:
        listener()


def _changed() -> None:
    active = [scope.policy for scope in (innermost.get(), state.process) if scope]
    modes = {policy.mode for policy in (*active, *state.lingering, *state.policies.values())}
    state.waits = bool(modes & {"defer", "skip"} or state.declared_skip or pending.deferred or pending.votes)
    _notify(on_change)


def enable(options: Mapping[str, Any]) -> None:
    state.process = state.outside = Scope(_policy(settings.from_environment(), options), pending.deferred)
    state.policies, state.plans = {}, {}
    _changed()


def disable() -> None:
    state.process = state.outside = state.backward = state.declared_skip = None
    state.lingering, state.policies, state.plans = [], {}, {}
    _changed()


def policy_for(options: Mapping[str, Any]) -> Policy:
    """A scope's policy: its own options over those of the enclosing scope, the process or the environment."""
    outer = innermost.get() or state.process
    if outer is not None and not options:
        return outer.policy
    key = (outer.policy if outer else settings.variables(), *options.items())
    if key not in state.policies:
        policy = state.policies[key] = _policy(outer.policy.settings if outer else settings.from_environment(), options)
        if policy.mode == "skip":  # a decorated loss first runs after the forward pass that it may have to undo
            state.declared_skip = policy
        _changed()
    return state.policies[key]


def _linger(policy: Policy) -> None:
    """Backward runs after a scope has ended, and on other threads, so the scope's remedies stay on."""
    if policy.mode == "off" or policy in state.lingering or (state.process and state.process.policy is policy):
        return
    state.lingering = [policy, *state.lingering]
    state.plans = {}
    if state.process is None:
        state.outside = Scope(policy, pending.deferred, checks=False)
    if policy.mode in ("defer", "skip"):
        state.backward = Scope(policy, pending.deferred)


@contextmanager
def entered(policy: Policy, *, loss: bool = False, training: bool = False) -> Iterator[Scope]:
    """Guard this thread or task. Leaving is a checkpoint, unless the enclosing scope defers too."""
    _linger(policy)
    outer = innermost.get() or state.process
    inherits = outer is not None and outer.policy.mode == "defer"
    ledger = outer.ledger if outer is not None and inherits else Ledger()
    if outer is not None:
        loss, training = loss or outer.in_loss, training or outer.training
    scope = Scope(policy, ledger, True, loss, training)
    token = innermost.set(scope)
    try:
        yield scope
    except Exception as error:
        # The stand-in for a bad argument may be what caused this error, and the fault came first.
        fault = None if inherits else ledger.take()
        if fault is not None:
            _notify(on_deferred_fault)
            raise fault from error
        raise
    finally:
        innermost.reset(token)
    if not inherits and policy.mode != "off":
        _raise(pending.take(ledger))


def check() -> None:
    """A checkpoint. What `skip` recorded is left for the optimizer's vote."""
    scope = innermost.get()
    _raise(pending.take(pending.deferred, *([scope.ledger] if scope else [])))


def check_before_step() -> None:
    """An optimizer's checkpoint. With `skip` switched off, nothing else would read what it recorded."""
    check()
    if pending.votes and skip_policy() is None:
        _raise(pending.votes.take())


def _raise(fault: Exception | None) -> None:
    if fault is not None:
        _notify(on_deferred_fault)
        raise fault


def skip_policy() -> Policy | None:
    """The `skip` policy that optimizer steps obey, which may be that of a scope that has ended, or not yet begun."""
    for scope in (innermost.get(), state.process):
        if scope is not None and scope.policy.mode == "skip":
            return scope.policy
    return next((policy for policy in state.lingering if policy.mode == "skip"), state.declared_skip)
