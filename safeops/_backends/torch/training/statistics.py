"""A norm layer that runs while checks wait may see made-up values. If one fails, it gets its statistics back.

This is for the modes that raise. `skip` puts back every buffer of a dropped step.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Callable

from torch import Tensor
from torch.nn import Module

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.training.skip.copies import Copies
from safeops._core.errors import SafeOpsError
from safeops._core.runtime import nesting, sync_points
from safeops._core.runtime.forgiveness import forgiven
from safeops._core.runtime.ledger import Ledger
from safeops._core.runtime.state import state


@internals.hidden_from_compiler
@forgiven("norm layer")
def save(layer: Module, inputs: Any) -> None:
    """For a layer in eager code, which is about to run."""
    if not (layer.training and state.busy) or BACKEND.is_tracing():
        return
    buffers = [buffer for buffer in internals.buffers_of(layer).values() if buffer is not None]
    ledgers = [ledger for ledger in sync_points.pending(step=True) if buffers and id(buffers[0]) not in ledger.undos]
    if ledgers:
        _leave_with(ledgers, buffers, Copies(buffers))


def may_need_undoing() -> bool:
    """False under `skip`, unless a fault of another mode is waiting."""
    scope = state.current()
    return scope is None or not scope.policy.mode.votes or bool(sync_points.pending(step=True))


@contextlib.contextmanager
def undone_after_a_fault(buffers: list[Tensor]) -> Iterator[None]:
    """Around a compiled graph that updates these. It makes its own checks, so the copy comes before any is waiting."""
    copies, older = _copy(buffers), [(ledger, dict(ledger.undos)) for ledger in sync_points.pending(step=True)]
    try:
        yield
    except SafeOpsError:  # the graph ran in part. If a read in it raised, older copies were put back, and they win.
        with nesting.unguarded():
            for buffer in buffers if copies else ():
                _put_back(buffer, copies)
            for undo in (undo for ledger, undos in older if not ledger.undos for undo in reversed(undos.values())):
                undo()
        raise
    finally:
        if copies and state.busy:
            _leave_with(sync_points.pending(step=True), buffers, copies)


_copy: Callable[[list[Tensor]], Any] = forgiven("norm layer")(Copies)


def _leave_with(ledgers: list[Ledger], buffers: list[Tensor], copies: Copies) -> None:
    for ledger in ledgers if copies else ():
        with ledger.lock:
            for buffer in buffers:
                ledger.undos.setdefault(id(buffer), functools.partial(_put_back, buffer, copies))


def _put_back(buffer: Tensor, copies: Copies) -> None:
    if id(buffer) in copies.values:
        buffer.data.copy_(copies.values[id(buffer)])


def reloaded(model: Module) -> None:
    """The user has loaded other values, which a fault must not undo."""
    for ledger in list(state.busy):
        for module in model.modules() if ledger.undos else ():
            for buffer in internals.buffers_of(module).values():
                ledger.undos.pop(id(buffer), None)
