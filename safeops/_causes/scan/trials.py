"""Run the user's step on one batch, guarded, and see whether it fails."""

from __future__ import annotations

import numbers
from typing import Any, Callable

import numpy as np

from safeops._causes.scan.failures import Failure, failure
from safeops._causes.scan.scanners import SavedModels
from safeops._core import containers
from safeops._core.backend import Backend, NumpyBackend
from safeops._core.checks import rules
from safeops._core.errors import ConfigError
from safeops._core.runtime import nesting, scopes, screening, sync_points
from safeops._core.runtime.state import Rehearsal, Scope, state

OP = "scan"
_NUMPY = NumpyBackend()


class Trials:
    def __init__(self, backend: Backend, models: SavedModels, step: Callable[[Any], Any], backward: bool) -> None:
        self._backend, self._models, self._step, self._backward = backend, models, step, backward
        self._plain = scopes.policy_for({"mode": "raise", "trace": "off"})

    def run(self, batch: Any, *, explain: bool = False) -> Failure | None:
        """`explain` also traces the step, to find where a NaN is born."""
        if isinstance(batch, Failure):
            return batch
        policy = scopes.policy_for({"mode": "raise", "trace": "nan"}) if explain else self._plain
        outer, state.rehearsal = state.rehearsal, Rehearsal.EXPLAINED if explain else Rehearsal.SILENT
        try:
            with scopes.entered(policy) as scope:
                gradients = self._models.run(lambda: self._forward(scope, batch), self._backward)
                self._check(scope, self._backend, [rules.gradient(each, f"{name}.grad") for name, each in gradients])
        except ConfigError:
            raise
        except Exception as error:
            self._models.restore()  # a statistic that is now NaN would fail the rows that follow
            return failure(self._waiting_fault() or error, "step")
        finally:
            state.rehearsal = outer
        return None

    def _forward(self, scope: Scope, batch: Any) -> Any:
        result = self._step(batch)
        sync_points.refuse(self._waiting_fault())
        leaves = list(containers.leaves(result, "result"))
        backend, plain = self._backend, [(name, np.asarray(leaf)) for name, leaf in leaves if _is_number(leaf)]
        floats = [(name, leaf) for name, leaf in leaves if backend.is_tensor(leaf) and backend.is_floating(leaf)]
        self._check(scope, backend, [rules.loss(leaf, name) for name, leaf in floats if backend.has_values(leaf)])
        self._check(scope, _NUMPY, [rules.loss(leaf, name) for name, leaf in plain if _NUMPY.is_tensor(leaf)])
        if not self._backward:
            return result
        losses = [leaf for _, leaf in floats if all(size == 1 for size in leaf.shape)]
        if not losses:
            raise ConfigError("scan: with backward=True, step must return a loss: a tensor that holds one number.")
        return sum(losses[1:], losses[0])

    def _waiting_fault(self) -> Any:
        """A decorator inside the step may have asked for `skip`, whose faults wait past the end of a scope."""
        return sync_points.first_fault(sync_points.pending(votes=True)) if state.busy else None

    def _check(self, scope: Scope, backend: Backend, bounds: list[rules.Bound]) -> None:
        if bounds:
            with nesting.at_level(nesting.CHECKED):
                screening.apply(screening.Call(backend, scope, OP, ()), bounds)


def _is_number(value: Any) -> bool:
    return isinstance(value, (numbers.Real, np.ndarray))
