"""The optimizers of the process, and their weights."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.training import passes
from safeops._core.identity import ByIdentity
from safeops._core.runtime import owners
from safeops._core.runtime.state import state

_MOST_BIAS = 4096  # elements; copying a longer vector costs more than the call that it saves


def weights_of(optimizer: Optimizer) -> Iterator[Tensor]:
    """But for the lazy ones that have no values yet."""
    weights = itertools.chain.from_iterable(group["params"] for group in getattr(optimizer, "param_groups", ()))
    return itertools.filterfalse(torch.nn.parameter.is_lazy, weights)


def _distinct(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    return list({id(optimizer): optimizer for optimizer in optimizers}.values())


def _local(tensor: Any) -> Tensor:
    """This rank's dense values."""
    if tensor.is_sparse:
        return internals.sparse_values(tensor)
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class Optimizers:
    """Every one that has been made or has stepped."""

    def __init__(self) -> None:
        self._users: ByIdentity[Optimizer, Callable[[], Any]] = ByIdentity()
        self._layouts: ByIdentity[Optimizer, object] = ByIdentity()
        self._addresses: set[int] | None = None

    def add(self, optimizer: Optimizer) -> None:
        self._users[optimizer] = weakref.ref(owners.running())
        if not state.waits:  # only a fault that waits calls for a look at its weights
            self._forget_addresses()
            return
        first = next(weights_of(optimizer), None)
        is_plain = first is not None and BACKEND.has_values(first)
        layout = (
            len(getattr(optimizer, "param_groups", ())),
            first.data_ptr() if first is not None and is_plain else 0,
        )
        if self._layouts.get(optimizer) != layout:  # it is new, or its model has moved
            self._layouts[optimizer] = layout
            self._forget_addresses()

    def _forget_addresses(self) -> None:
        if self._addresses is not None:
            self._addresses = None
            state.note_change()  # the native gate keeps a copy

    def all(self) -> list[Optimizer]:
        return list(self._users)

    def own(self) -> list[Optimizer]:
        """Those that the caller was the last to use."""
        owner = owners.running()
        return [optimizer for optimizer, user in list(self._users.items()) if user() is owner]

    def addresses(self) -> set[int]:
        """Those of their weights' memory."""
        found = self._addresses
        if found is None:
            weights = (_local(weight) for optimizer in self.all() for weight in weights_of(optimizer))
            found = self._addresses = set(map(internals.storage_address, filter(BACKEND.has_values, weights)))
        return found

    def have_weight_in(self, tensor: Tensor) -> bool:
        """Whether it shares a weight's memory, as `weight.data` does."""
        has_memory = BACKEND.has_values(tensor) and tensor.numel() > 0
        return has_memory and internals.storage_address(tensor) in self.addresses()

    def reached_by(self, backward: Sequence[passes.Pass]) -> tuple[list[Optimizer], list[Tensor]]:
        """The optimizers that these passes gave a gradient to, and every tensor whose gradient goes with theirs."""
        leaves = passes.leaves(backward)
        reached = [optimizer for optimizer in self.all() if any(id(each) in leaves for each in weights_of(optimizer))]
        if leaves.keys() - {id(weight) for optimizer in reached for weight in weights_of(optimizer)}:
            reached = _distinct(reached + self.own())  # FSDP moves gradients to other tensors, unseen
        weights = {id(weight): weight for optimizer in reached for weight in weights_of(optimizer)}
        return reached, list({**leaves, **weights}.values())


def gradients_of(optimizers: Iterable[Optimizer]) -> list[tuple[Tensor, Tensor]]:
    weights = {id(weight): weight for optimizer in optimizers for weight in weights_of(optimizer)}.values()
    pairs = [(weight, gradient) for weight in weights if (gradient := weight.grad) is not None]
    return [pair if type(pair[1]) is Tensor and not pair[1].is_sparse else (pair[0], _local(pair[1])) for pair in pairs]


def totals(gradients: Sequence[Tensor]) -> list[Tensor]:
    """One tensor for each device and type, in a few fused launches where the device has them."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for gradient in gradients:
        groups.setdefault((gradient.device, gradient.dtype), []).append(gradient)
    with torch.no_grad(), internals.without_autocast():
        return [torch.stack(_totals_of(group)) for group in groups.values()]


def _totals_of(group: list[Tensor]) -> Sequence[Tensor]:
    """The CPU fuses nothing and sums faster than it takes norms. Biases are many and small, so they share a sum."""
    if group[0].device.type != "cpu" or not group[0].is_floating_point():
        return internals.norms(group)
    biases: list[Tensor] = []
    others: list[Tensor] = []
    for gradient in group:
        (biases if gradient.ndim == 1 and gradient.numel() <= _MOST_BIAS else others).append(gradient)
    return list(map(torch.sum, [*others, torch.cat(biases)] if biases else others))
