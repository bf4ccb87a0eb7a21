"""A norm layer that runs while checks wait may see made-up values. If one fails, it gets its statistics back.

This is for the modes that raise. `skip` puts back every buffer of a dropped step.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from torch.nn import Module

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.training.skip.copies import Copies
from safeops._core.runtime import checkpoints
from safeops._core.runtime.forgiveness import forgiven
from safeops._core.runtime.state import state


@internals.hidden_from_compiler
@forgiven("norm layer")
def save(layer: Module, inputs: Any) -> None:
    if not (layer.training and state.busy) or BACKEND.is_tracing():
        return
    ledgers = [ledger for ledger in checkpoints.pending(step=True) if id(layer) not in ledger.undos]
    buffers = list(internals.buffers_of(layer).values()) if ledgers else []
    if copies := Copies(buffers):
        for ledger in ledgers:
            ledger.undos[id(layer)] = functools.partial(_put_back, buffers, copies)


def _put_back(buffers: list[Tensor], copies: Copies) -> None:
    for buffer in buffers:
        if id(buffer) in copies.values:
            buffer.data.copy_(copies.values[id(buffer)])


def reloaded(model: Module) -> None:
    """The user has loaded other values, which a fault must not undo."""
    for ledger in list(state.busy):
        for module in model.modules() if ledger.undos else ():
            ledger.undos.pop(id(module), None)
