"""Copy many small tensors, with one kernel for each device and type. Every step pays for this, and few read it."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._core.runtime import nesting

# Integer and bool tensors this large are masks and quantised weights, which would not fit in memory twice.
_CONSTANT_FROM = 2**20

_kind_of = operator.attrgetter("device", "dtype", "layout", *(["is_nested"] if hasattr(Tensor, "is_nested") else []))


class Copies:
    """False if none of the tensors could be copied."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        kinds: dict[object, list[Tensor]] = collections.defaultdict(list)
        for tensor in tensors:
            if type(tensor) is Tensor:  # a buffer of any other type is unset, lazy, fake or sharded
                kinds[_kind_of(tensor)].append(tensor)
        groups = filter(None, map(_worth_copying, kinds.values()))
        with torch.no_grad(), internals.without_autocast(), nesting.at_level(nesting.CHECKED):
            self._blocks = [(group, [tensor.shape for tensor in group], _flattened(group)) for group in groups]

    def __bool__(self) -> bool:
        return bool(self._blocks)

    @functools.cached_property
    def values(self) -> dict[int, Tensor]:
        """By the `id` of each tensor that was copied."""
        return {
            id(tensor): values.view(shape)
            for group, shapes, flat in self._blocks
            for tensor, shape, values in zip(group, shapes, flat.split([shape.numel() for shape in shapes]))
        }


def _worth_copying(kind: list[Tensor]) -> list[Tensor]:
    group = list(itertools.filterfalse(internals.is_transformed, kind))
    if not group or not BACKEND.may_sync(group[0].device.type):  # a captured copy would hold nothing yet
        return []
    if group[0].is_complex():
        return [] if group[0].is_meta else group
    if not BACKEND.has_values(group[0]):
        return []
    return group if group[0].is_floating_point() else [tensor for tensor in group if tensor.numel() < _CONSTANT_FROM]


def _flattened(group: list[Tensor]) -> Tensor:
    if all(tensor.ndim == 1 for tensor in group):  # as statistics are; this spares a view of each
        return torch.cat(group)
    return internals.flattened(group) if len(group) > 1 else group[0].flatten().clone()
