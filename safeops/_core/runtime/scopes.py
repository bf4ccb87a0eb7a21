"""Which policy is in force: the process's, a scope's, or only the remedies that scopes left on."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import Token
from typing import Any

from safeops._core import settings
from safeops._core.policy.policy import Policy
from safeops._core.runtime import nesting, owners, sync_points
from safeops._core.runtime.ledger import Ledger, LedgerGroup
from safeops._core.runtime.signals import ACTIVE, signals
from safeops._core.runtime.state import Scope, innermost, state

_lending = threading.Lock()


def _policy(base: settings.Settings, options: Mapping[str, Any]) -> Policy:
    policy = Policy(base if settings.switched_off() else dataclasses.replace(base, **options))
    if policy.mode.guards:
        for listener in state.on_new_policy:
            listener(policy)
    state.sites.hold(policy.settings)
    return policy


def _changed() -> None:
    active = [scope.policy for scope in (innermost.get(), state.process) if scope]
    policies = (*active, *state.lingering, *state.scope_policies())
    state.waits = bool(any(policy.stops_steps for policy in policies) or state.declared_skip or state.busy)
    state.waits |= state.late
    for training in state.training.values():
        training.follow_policy()
    _follow_tracing()


def _follow_tracing(opened: int = 0) -> None:
    nesting.thread.traced_scopes += opened
    for listener in state.on_trace_change:
        listener()


def expect_late_faults() -> None:
    """Put in the sync points of `async`, which compiled code and graphs on a GPU need in any mode."""
    if not state.late:
        for listener in state.on_new_policy:
            listener(Policy(settings.Settings(mode="async")))
        state.late = state.waits = True
        state.note_change()
    signals[ACTIVE] = True


def enable(options: Mapping[str, Any]) -> None:
    policy = _policy(settings.from_environment(), options)
    state.process = state.outside = Scope(policy, state.ledger_groups[policy.mode])
    state.lingering = [policy for policy in state.lingering if policy.outlasts_scope]
    state.policies.clear()
    state.kept = []
    state.drop_plans()
    signals[ACTIVE] = True
    _changed()


def disable() -> None:
    state.switch_off()
    _changed()


def policy_for(options: Mapping[str, Any]) -> Policy:
    """A scope's policy: its own options over those of the enclosing scope, the process or the environment."""
    outer = innermost.get() or state.process
    if outer is not None and not options:
        return outer.policy
    key = (outer.policy if outer else settings.variables(), *options.items())
    policy = state.policies.get(key)
    if policy is None:
        policy = state.policies[key] = _policy(outer.policy.settings if outer else settings.from_environment(), options)
        policy.is_passing = "report" in options or "dump" in options or (outer is not None and outer.policy.is_passing)
        if policy.is_passing:
            weakref.finalize(policy, state.sites.release, policy.settings).atexit = False
        else:
            state.kept.append(policy)
        if policy.mode.votes:  # a decorated loss first runs after the forward pass that it may have to undo
            state.declared_skip = policy
        _changed()
    return policy


def _linger(policy: Policy) -> None:
    """Backward runs after a scope has ended, and on other threads, so the scope's remedies stay on."""
    if not policy.mode.guards or policy in state.lingering or (state.process and state.process.policy is policy):
        return
    if policy.is_passing:  # its report gets later events only while something holds it
        state.latest[owners.running()] = policy
        if id(policy) in state.reporting:
            return
        state.reporting[id(policy)] = policy
        state.drop_plans()
        if any(known.settings == policy.lasting_settings for known in state.lingering):
            return
        policy = policy.lasting()
    state.lingering = [policy, *state.lingering]
    if state.process is None:
        state.outside = Scope(policy, state.ledger_groups[policy.mode], checks=False)
    state.drop_plans()


@contextmanager
def leaving_no_remedies() -> Iterator[None]:
    """For scopes that hold their own backward passes, so that nothing of theirs need stay on afterwards."""
    lingering = state.lingering
    try:
        yield
    finally:
        state.lingering = lingering
        if state.process is None and state.outside is not None and state.outside.policy not in lingering:
            earlier = (Scope(last, state.ledger_groups[last.mode], checks=False) for last in lingering)
            state.outside = next(earlier, None)
        state.drop_plans()


def _open(scope: Scope) -> Token[Scope | None]:
    state.open_scopes += 1
    signals[ACTIVE] = True
    token = innermost.set(scope)
    state.note_new_caller()
    return token


def _close(scope: Scope, token: Token[Scope | None]) -> None:
    state.open_scopes -= 1
    innermost.reset(token)
    state.note_new_caller()
    _keep_for_faults(scope)


@contextmanager
def entered(policy: Policy, *, loss: bool = False, training: bool = False) -> Iterator[Scope]:
    """Guard this thread or task. Leaving is a sync point, unless the enclosing scope waits in the same way."""
    _linger(policy)
    mode, outer = policy.mode, innermost.get() or state.process
    is_outermost = outer is None or outer.policy.mode is not mode or not mode.waits
    own = LedgerGroup(mode) if outer is None or is_outermost else outer.group
    group = state.ledger_groups[mode] if mode.votes else own
    if outer is not None:
        loss, training = loss or outer.in_loss, training or outer.training
    scope = Scope(policy, group, True, loss, training)
    token = _open(scope)
    if policy.traces:
        _follow_tracing(+1)
    try:
        yield scope
    except Exception as error:
        if is_outermost:  # the replacement for a bad argument may be what caused this error, and the fault came first
            sync_points.refuse(sync_points.first_fault(_finished(group)), error)
        raise
    finally:  # after any other way out, such as Ctrl-C, a fault stays with its owner for a later sync point
        _close(scope, token)
        if policy.traces:
            _follow_tracing(-1)
    if mode.guards and (is_outermost or mode.votes):
        sync_points.refuse(sync_points.take(_finished(group)))


@contextmanager
def borrowed(policy: Policy) -> Iterator[None]:
    """A decorator's scope, for one check in a compiled graph. Leaving is no sync point, so a fault outlives it."""
    _linger(policy)
    outer = innermost.get() or state.process
    group = outer.group if outer is not None and outer.policy.mode is policy.mode else state.ledger_groups[policy.mode]
    scope = Scope(policy, group, True, False, outer is not None and outer.training)
    token = _open(scope)
    try:
        yield
    finally:
        _close(scope, token)


def _keep_for_faults(scope: Scope) -> None:
    for ledger in list(state.busy) if scope.policy.is_passing else ():
        if ledger.group is scope.group:
            ledger.policies.add(scope.policy)


def _finished(group: LedgerGroup) -> list[Ledger]:
    """What a scope answers for as it ends. A task that it started, and that still runs, keeps its own."""
    ledgers = [ledger for ledger in list(state.busy) if ledger.group is group and not group.mode.votes]
    owner = state.owner() if ledgers else None
    return [ledger for ledger in ledgers if ledger.owner() is owner or ledger.is_orphaned()]


@contextmanager
def backward_pass(*, may_wait: bool) -> Iterator[None]:
    """Lend the caller's scope to the hooks and recomputation of its backward pass, which run on other threads."""
    scope = innermost.get()
    if scope is None and (state.busy or state.tainted):  # they may meet the bad input of a scope that has ended
        ended = (policy for policy in state.lingering if policy.mode.waits and state.process is None)
        policy = state.skip_policy() or next(ended, None)
        scope = Scope(policy, state.ledger_groups[policy.mode]) if policy else None
    passes, lent = state.passes, (scope, owners.running() if may_wait else None)
    passes.append(lent)
    _lend()
    try:
        yield
    finally:
        passes.remove(lent)
        _lend()


def _lend() -> None:
    """If two passes run at once, a call could belong to either. It then has no owner, and raises at once."""
    with _lending:
        scopes, callers = {scope for scope, _ in list(state.passes)}, {owner for _, owner in list(state.passes)}
        state.backward = next(iter(scopes)) if len(scopes) == 1 else None
        state.backward_owner = next(iter(callers)) if len(callers) == 1 else None
