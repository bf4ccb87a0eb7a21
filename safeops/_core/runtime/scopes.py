"""Which policy is in force: the process's, a scope's, or only the remedies that scopes left on."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from safeops._core import settings
from safeops._core.policy.policy import Policy
from safeops._core.runtime import checkpoints
from safeops._core.runtime.ledger import Ledger
from safeops._core.runtime.state import Scope, innermost, state


def _policy(base: settings.Settings, options: Mapping[str, Any]) -> Policy:
    policy = Policy(base if settings.switched_off() else dataclasses.replace(base, **options))
    if policy.mode.guards:
        for listener in state.on_new_policy:
            listener(policy)
    return policy


def _changed() -> None:
    active = [scope.policy for scope in (innermost.get(), state.process) if scope]
    policies = (*active, *state.lingering, *state.policies.values())
    state.waits = bool(any(policy.mode.waits for policy in policies) or state.declared_skip or state.busy)
    for training in state.training.values():
        training.follow_policy()


def enable(options: Mapping[str, Any]) -> None:
    state.process = state.outside = Scope(_policy(settings.from_environment(), options), state.deferred)
    state.lingering = [policy for policy in state.lingering if policy.outlasts_scope]
    state.policies, state.plans = {}, {}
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
    if key not in state.policies:
        policy = state.policies[key] = _policy(outer.policy.settings if outer else settings.from_environment(), options)
        if policy.mode.votes:  # a decorated loss first runs after the forward pass that it may have to undo
            state.declared_skip = policy
        _changed()
    return state.policies[key]


def _linger(policy: Policy) -> None:
    """Backward runs after a scope has ended, and on other threads, so the scope's remedies stay on."""
    if not policy.mode.guards or policy in state.lingering or (state.process and state.process.policy is policy):
        return
    state.lingering = [policy, *state.lingering]
    state.plans = {}
    if state.process is None:
        state.outside = Scope(policy, state.deferred, checks=False)


@contextmanager
def entered(policy: Policy, *, loss: bool = False, training: bool = False) -> Iterator[Scope]:
    """Guard this thread or task. Leaving is a checkpoint, unless the enclosing scope defers too."""
    _linger(policy)
    outer = innermost.get() or state.process
    inherits = outer is not None and outer.policy.mode.waits and not outer.policy.mode.votes
    ledger = outer.ledger if outer is not None and inherits else Ledger()
    if outer is not None:
        loss, training = loss or outer.in_loss, training or outer.training
    scope = Scope(policy, ledger, True, loss, training)
    token = innermost.set(scope)
    try:
        yield scope
    except Exception as error:
        if not inherits:  # the stand-in for a bad argument may be what caused this error, and the fault came first
            checkpoints.refuse(checkpoints.first_fault(ledger), error)
        raise
    finally:
        innermost.reset(token)
    if not inherits and policy.mode.guards:
        checkpoints.refuse(checkpoints.take(ledger))


@contextmanager
def backward_pass() -> Iterator[None]:
    """Lend the caller's scope to the hooks and recomputation of its backward pass, which run on other threads."""
    scope = innermost.get()
    if scope is None and (state.busy or state.tainted):  # they may meet the bad input of a scope that has ended
        ended = (policy for policy in state.lingering if policy.mode.waits and state.process is None)
        policy = state.skip_policy() or next(ended, None)
        scope = Scope(policy, state.deferred) if policy else None
    passes = state.passes
    passes.append(scope)
    state.backward = scope if passes.count(scope) == len(passes) else None  # nothing tells two passes apart
    try:
        yield
    finally:
        passes.remove(scope)
        state.backward = passes[0] if len(set(passes)) == 1 else None
