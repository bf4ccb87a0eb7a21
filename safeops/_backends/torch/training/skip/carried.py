"""A dropped step's results must not start a later one: a recurrent state, or the samples that a critic trains on again.

A loop keeps them in plain variables, which cannot be put back. They are known by their memory, which `detach` keeps.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._core import containers
from safeops._core.errors import SafeOpsError
from safeops._core.identity import ByIdentity
from safeops._core.runtime import sync_points
from safeops._core.runtime.forgiveness import forgiven
from safeops._core.runtime.state import state
from safeops._training import reuse
from safeops._training.steps import undroppable

_returned: ByIdentity[Any, Any] = ByIdentity()  # for each block of memory since the last vote, its owner, held weakly
_spoilt: ByIdentity[Any, SafeOpsError] = ByIdentity()
_results: ByIdentity[Any, tuple[SafeOpsError, int, Container[Any]]] = ByIdentity()
"""The memory of a dropped step's other results: the fault, its version then, and the owners who are spared."""
_used: list[tuple[Any, SafeOpsError]] = []  # who has passed one to a model since the last vote, held weakly


def _tensors(values: Any) -> Iterator[Tensor]:
    plain = (leaf for _, leaf in containers.leaves(values) if type(leaf) is Tensor)
    real = (tensor for tensor in plain if tensor.is_floating_point() and BACKEND.has_values(tensor))
    return filter(internals.has_lasting_storage, real)


@internals.hidden_from_compiler
@forgiven("recurrent layer")
def note_result(result: Any) -> None:
    if torch.is_grad_enabled() and state.skip_policy() is not None and not BACKEND.is_tracing():
        for tensor in _tensors(result):
            _returned[tensor.untyped_storage()] = weakref.ref(state.caller())


def note_vote(fault: SafeOpsError | None) -> None:
    for memory in _returned:
        if sync_points.step_answers_for(_returned.get(memory, type(None))()):
            _returned.pop(memory, None)
            if fault is not None:
                _spoilt[memory] = fault


@internals.hidden_from_compiler
def refuse_spoilt(layer: Module, inputs: Any) -> None:
    """A state that the loop has reset in place is all zeros."""
    for tensor in _tensors(inputs) if _spoilt else ():
        fault = _spoilt.get(tensor.untyped_storage())
        if fault is not None and tensor.any():
            reason = f"its state was carried into a later call of {type(layer).__name__}"
            raise undroppable(copy.copy(fault), f"{reason}. Reset that state when safeops.step_was_dropped()")


def note_results(
    fault: SafeOpsError, spared: Container[Any], spoilt: Sequence[Tensor], sound: Sequence[Tensor]
) -> None:
    """Memory that a sound tensor has too is one that each step fills anew, such as a CUDA graph's output."""
    fault = reuse.again(fault, reuse.GIVEN)
    for tensor in _tensors(spoilt):
        _results[tensor.untyped_storage()] = fault, internals.version_of(tensor), spared
    for tensor in _tensors(sound):
        _results.pop(tensor.untyped_storage(), None)


@forgiven("model")
def note_inputs(inputs: Any) -> None:
    """Those of a model that is training. One that the loop has overwritten has a later version, or is all zeros."""
    for tensor in _tensors(inputs) if _results else ():
        fault, version, spared = _results.get(tensor.untyped_storage(), (None, 0, ()))
        if fault is None or tensor.grad_fn is not None or state.caller() in spared:
            continue
        if internals.version_of(tensor) <= version and tensor.any():
            _used.append((weakref.ref(state.caller()), fault))


def take_fault() -> SafeOpsError | None:
    """That of a result which has fed the caller's step."""
    own = [entry for entry in list(_used) if sync_points.step_answers_for(entry[0]())]
    for entry in own:
        _used.remove(entry)
    return copy.copy(own[0][1]) if own else None


def forget() -> None:
    _results.clear()
    _used.clear()
    _returned.clear()
    _spoilt.clear()
