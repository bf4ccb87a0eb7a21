"""Copies of the state that a forward pass moves, to put back after a bad step."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from mindspore import ops

from safeops._backends.mindspore.adapter import BACKEND, device_types


def statistics_of(layer: Any) -> list[Any]:
    """What a layer itself keeps, other than its weights."""
    kept = [value for value in layer.get_parameters(expand=False) if not value.requires_grad]
    return kept + [value for value in vars(layer).get("_buffers", {}).values() if BACKEND.is_tensor(value)]


class Snapshot:
    """Like tensors are copied end to end, in one op, since an op costs far more than the bytes that it copies."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        groups: dict[Any, list[Any]] = {}
        for tensor in tensors:
            groups.setdefault((tensor.dtype, len(tensor.shape), tensor.shape[1:]), []).append(tensor)
        self._groups = [(group, ops.concat if dims else ops.stack) for (_, dims, _), group in groups.items()]
        self._copies: list[Any] = []
        self.renew()

    def renew(self, condition: Any = None) -> None:
        """Copy the tensors again. `condition` is a flag on the device, so asking it costs no wait."""
        copies = [join(group) if len(group) > 1 or not group[0].shape else group[0] * 1 for group, join in self._groups]
        if condition is not None:
            pairs = zip(copies, self._copies)
            copies = [ops.select(ops.broadcast_to(condition, new.shape), new, old) for new, old in pairs]
        self._copies = copies

    def restore(self) -> None:
        for (group, _), joined in zip(self._groups, self._copies):
            ends = list(itertools.accumulate((tensor.shape or (1,))[0] for tensor in group))
            for tensor, start, end in zip(group, [0, *ends], ends):
                ops.assign(tensor, joined[start:end].reshape(tensor.shape))
        BACKEND.synchronize(*device_types())  # an error may follow, and MindSpore then discards its queue
