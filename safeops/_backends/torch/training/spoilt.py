"""A forward pass that may hold a made-up value spoils every later step whose gradients flow through it.

When a fault is found, each autograd node that is alive gets a mark, unless it is known to be older than the fault.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from safeops._backends.torch import internals
from safeops._backends.torch.training import passes
from safeops._backends.torch.training.skip import carried
from safeops._core import heap
from safeops._core.errors import SafeOpsError
from safeops._core.runtime import sync_points
from safeops._core.runtime.forgiveness import forgiven
from safeops._core.runtime.state import state
from safeops._training import reuse


class _Mark:
    """A key in the `metadata` of nodes, so it lives as long as the last of them."""

    def __init__(self, fault: SafeOpsError) -> None:
        self.fault = reuse.again(fault)
        # A thread that steps another optimizer answers for itself.
        self.spared = weakref.WeakSet(each for each in sync_points.trainers() if each is not state.caller())


class _Thread(threading.local):
    first_suspect = 0  # each thread numbers its own nodes


_thread = _Thread()
_marks: weakref.WeakSet[_Mark] = weakref.WeakSet()


def trust() -> None:
    """Every check so far has been read, so no fault to come concerns the nodes that this thread has made."""
    if internals.next_node_number:
        _thread.first_suspect = internals.next_node_number()


@forgiven("fault")
def mark(fault: SafeOpsError, backward: Sequence[passes.Pass]) -> None:
    """`backward` are the passes of the bad step, whose results the loop may have let go."""
    if not reuse.spoils(fault):
        return
    # A node does not say which thread made it, so its number means nothing once another thread has fed a step.
    first = _thread.first_suspect if state.feeding_threads <= {threading.get_ident()} else 0
    with internals.no_subclasses():
        results = list(_results(heap.instances(Tensor)))
        # A view of a weight has no values of its own, and a model may keep one for good.
        views = [node for each, node in results if (base := internals.base_of(each)) is not None and base.is_leaf]
    roots = [*(node for _, node in results), *(root for each in backward for root in each.roots)]
    marked = {node for node in passes.behind(roots) if _is_suspect(node, first)} - set(passes.behind(views))
    new = _Mark(fault)
    for node in marked:
        node.metadata[new] = None
    _marks.add(new)
    if state.skip_policy() is not None:
        spoilt = [each for each, node in results if node in marked]
        carried.note_results(fault, new.spared, spoilt, [each for each, node in results if not _marks_on(node)])


def _marks_on(node: Any) -> list[_Mark]:
    return [key for key in list(node.metadata) if isinstance(key, _Mark)]


def _is_suspect(node: Any, first: int) -> bool:
    return not hasattr(node, "variable") and (not first or internals.node_number(node) >= first)


def _results(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Any]]:
    """Those that autograd has recorded, each with its node."""
    for tensor in tensors:
        with suppress(RuntimeError):  # a view that autograd can no longer use
            if tensor.grad_fn is not None:
                yield tensor, tensor.grad_fn


def fault_behind(roots: Sequence[Any]) -> SafeOpsError | None:
    """The fault that a pass from these nodes would bring back. They are walked only while a marked node is alive."""
    for node in passes.behind(roots) if _marks else ():
        for each in _marks_on(node):
            if state.caller() not in each.spared:
                return reuse.again(each.fault)
    return None
