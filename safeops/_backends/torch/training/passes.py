"""The backward passes that no sync point has cleared yet, and the weights whose gradients they wrote.

Walking a graph is slow, so only its roots are kept, and it is walked after a fault. A graph keeps its inputs alive,
so once a program is seen to take gradients of inputs, each of its graphs is walked and released.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from safeops._backends.torch import internals
from safeops._core import containers
from safeops._core.errors import SafeOpsError


class Pass:
    def __init__(self, outputs: Any, counts: dict[Any, int | None]) -> None:
        self.roots: list[Any] = []
        self.released: list[weakref.ref[Tensor]] = []  # the leaves of the roots that it no longer keeps
        self.released_nodes = range(0)  # their numbers lie within this
        self.counts = counts
        """Each process group's collectives when it began."""
        self.final_counts: dict[Any, int | None] | None = None
        """And when the next forward or backward pass did."""
        self.has_exchanged = False
        """One of those collectives was inside the pass, and so surely carried its gradients."""
        self.reused: SafeOpsError | None = None
        """An earlier fault, whose forward pass this one goes through."""
        self.add(outputs)

    def add(self, outputs: Any) -> None:
        """A reentrant checkpoint runs a backward pass of its own within this one."""
        for _, output in containers.leaves(outputs):
            root = getattr(output, "grad_fn", None) or getattr(output, "node", output)
            # In torch 2.11 and earlier, a custom function's Python object does not keep its node alive. A view's does.
            if internals.is_custom(root) and isinstance(output, Tensor) and output.layout == torch.strided:
                with torch.enable_grad():
                    root = output.view_as(output).grad_fn
            self.roots.append(root)

    def release(self) -> None:
        """Let go of the graph, which keeps its inputs alive, and remember only its leaves."""
        if self.roots:
            numbers = self._node_numbers()
            self.released_nodes = range(min(numbers, default=0), max(numbers, default=-1) + 1)
            self.released, self.roots = list(map(weakref.ref, leaves([self]).values())), []

    def holds_inputs(self) -> bool:
        return not all(isinstance(leaf, torch.nn.Parameter) for leaf in leaves([self]).values())

    def went_through(self, numbers: range) -> bool:
        """Whether it may have run a node with one of these numbers."""
        overlaps = max(numbers.start, self.released_nodes.start) < min(numbers.stop, self.released_nodes.stop)
        return overlaps or any(number in numbers for number in self._node_numbers())

    def _node_numbers(self) -> list[int]:
        computing = (node for node in nodes([self]) if not hasattr(node, "variable"))
        return list(map(internals.node_number, computing)) if internals.next_node_number else []


def nodes(passes: Iterable[Pass]) -> Iterator[Any]:
    return behind(root for each in passes for root in each.roots)


def behind(roots: Iterable[Any]) -> Iterator[Any]:
    """These nodes, and all that a gradient reaches from them."""
    waiting, seen = [root for root in roots if not isinstance(root, Tensor)], set()
    while waiting:
        node = waiting.pop()
        if node not in seen and hasattr(node, "next_functions"):
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]


def leaves(passes: Iterable[Pass]) -> dict[int, Tensor]:
    """By their `id`."""
    passes = list(passes)
    found = [node.variable for node in nodes(passes) if hasattr(node, "variable")]
    found += [root for each in passes for root in each.roots if isinstance(root, Tensor)]
    found += [leaf for each in passes for reference in each.released if (leaf := reference()) is not None]
    return {id(leaf): leaf for leaf in found}
