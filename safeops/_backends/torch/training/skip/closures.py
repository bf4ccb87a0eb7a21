"""A step that is given a closure, which runs the forward and backward passes: Lightning's, L-BFGS's and SAM's."""

from __future__ import annotations

import copy
from typing import Any, Callable

import torch
from torch.optim import Optimizer

from safeops._backends.torch import internals
from safeops._backends.torch.training import steps
from safeops._backends.torch.training.weights import weights_of
from safeops._core.errors import ConfigError
from safeops._core.identity import ByIdentity
from safeops._core.runtime.state import state

Closure = Callable[[], Any]
Step = Callable[[Closure], Any]
"""An optimizer's own step, given the closure to use."""
Admit = Callable[..., bool]
"""The sync point and the vote, given how to undo what the step has done, as `Steps.admit`. False drops the step."""

_single_pass: ByIdentity[type, bool] = ByIdentity()
"""Whether a class's step calls its closure once, before it changes anything, as far as its steps have shown."""


class _Dropped(BaseException):
    """Leaves an optimizer's step from within its closure."""


def _is_single_pass(optimizer: Optimizer) -> bool | None:
    if isinstance(optimizer, torch.optim.LBFGS):
        return False
    return type(optimizer).__module__.startswith("torch.optim.") or _single_pass.get(type(optimizer))


def run(optimizer: Optimizer, step: Step, closure: Closure, admit: Admit) -> Any:
    single_pass = _is_single_pass(optimizer)
    if not single_pass:  # it may use the gradients that are there already
        steps.STEPS.wait(optimizer)
    if single_pass is False and state.skip_policy() is not None:
        return _run_and_roll_back(optimizer, step, closure, admit)
    versions = None if single_pass is not None else _versions(optimizer)
    calls, loss, moved = 0, None, False

    def checked() -> Any:
        nonlocal calls, loss, moved
        calls += 1
        moved = calls > 1 or (versions is not None and versions != _versions(optimizer))
        loss = closure()
        if not admit(optimizer, _refuse if moved else None):
            raise _Dropped
        return loss

    try:
        result = step(checked)
    except _Dropped:
        return loss
    if not calls:
        admit(optimizer, _refuse)
    _single_pass[type(optimizer)] = calls == 1 and not moved and single_pass is not False
    return result


def _versions(optimizer: Optimizer) -> list[int]:
    return [internals.version_of(weight) for weight in weights_of(optimizer)]


def _refuse() -> None:
    raise ConfigError(
        "skip mode cannot drop this bad step: the optimizer changed the weights before its closure had shown "
        "the fault, and had not done so in an earlier step, so no copy of them was made."
    )


def _run_and_roll_back(optimizer: Optimizer, step: Step, closure: Closure, admit: Admit) -> Any:
    """The weights move between the passes, so copy them, and vote once, at the end."""
    weights = list(weights_of(optimizer))
    values = [weight.detach().clone() for weight in weights]
    states = {weight: copy.deepcopy(kept) for weight, kept in optimizer.state.items()}
    groups = [dict(group) for group in optimizer.param_groups]

    def undo() -> None:
        with torch.no_grad():
            for weight, value in zip(weights, values):
                weight.copy_(value)
        optimizer.state.clear()
        optimizer.state.update(states)
        for group, before in zip(optimizer.param_groups, groups):
            group.clear()
            group.update(before)

    result = step(closure)
    admit(optimizer, undo, False)  # the last gradients may be those of a point that a line search turned down
    return result
