"""The state that a recurrent layer returned in a dropped step must not start a later one.

A loop keeps it in a plain variable, which cannot be put back. It is known by its memory, which `detach` keeps.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator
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
from safeops._training.steps import undroppable

_returned: ByIdentity[Any, Any] = ByIdentity()  # for each block of memory since the last vote, its owner, held weakly
_spoilt: ByIdentity[Any, SafeOpsError] = ByIdentity()


def _tensors(values: Any) -> Iterator[Tensor]:
    plain = (leaf for _, leaf in containers.leaves(values) if type(leaf) is Tensor)
    return (tensor for tensor in plain if tensor.is_floating_point() and BACKEND.has_values(tensor))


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


def forget() -> None:
    _returned.clear()
    _spoilt.clear()
