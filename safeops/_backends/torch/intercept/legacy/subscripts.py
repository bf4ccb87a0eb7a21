"""`t[key] = value` as the `index_put_` call that torch makes of it, for a torch that shows us only the former.

`t[key]` has no such wrapper. Assigning `Tensor.__getitem__` makes every tensor a sequence to C code, and
`torch.tensor([t0, t1])` then fails on scalar tensors for the rest of the process.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable, Optional

import numpy as np
import torch
from torch import Tensor
from torch.overrides import has_torch_function

from safeops._backends.torch.adapter import BACKEND, MASK_TYPES
from safeops._backends.torch.remedies import host
from safeops._core.checks.guards import Guard
from safeops._core.runtime import pipeline
from safeops._core.runtime.state import state

_ALL = slice(None)
_BASIC = frozenset({int, slice, type(None), type(...)})
_Indices = Sequence[Optional[Tensor]]


def guarded(original: Callable[..., None], guard: Guard) -> Callable[..., None]:
    def put(view: Tensor, indices: _Indices, values: Tensor) -> None:
        original(view, tuple(_ALL if index is None else index for index in indices), values)

    def setitem(tensor: Tensor, key: Any, value: Any) -> None:
        if type(key) in _BASIC or type(key) is bool or state.current() is None or BACKEND.is_tracing():
            return original(tensor, key, value)
        try:
            lowered = _lower(tensor, key, value)
        except Exception:  # a malformed call, which torch refuses in its own words
            lowered = None
        devices = host.readable_devices([tensor, *lowered[1], value]) if lowered else ()
        if lowered is None or not devices:
            return original(tensor, key, value)

        def launch(*args: Any) -> None:
            if all(given is ours for given, ours in zip(args, lowered)):
                return original(tensor, key, value)
            return put(*args)

        pipeline.run(BACKEND, guard, devices, host.Launcher.of_function(launch, [(0, "self")]), lowered, {})

    return setitem


def _lower(tensor: Tensor, key: Any, value: Any) -> tuple[Tensor, _Indices, Tensor] | None:
    """The arguments of `index_put_`, or None if torch would not call it now."""
    parts = tuple(key) if _is_tuple(key) else (key,)
    if _BASIC.issuperset(map(type, parts)) or has_torch_function((tensor, value, *parts)):
        return None
    view, indices = _split(tensor, [_as_tensor(part) if _is_sequence(part) else part for part in parts])
    if not indices:
        return None
    if isinstance(value, Tensor):
        ones = next((dim for dim, size in enumerate(value.shape) if size != 1), value.dim())
        return view, indices, value.view(value.shape[ones:]) if ones else value
    if isinstance(value, (int, float, complex, np.integer)):
        return view, indices, torch.scalar_tensor(value, dtype=tensor.dtype, device="cpu")
    return None


@functools.cache
def _splits_arrays() -> bool:
    """Whether a two-dimensional NumPy array is read as a list of its rows would be, as in torch 1.11."""
    return bool(torch.empty(1, 1, device="cpu")[np.zeros((2, 1), np.int64)].dim() == 1)


@functools.cache
def _steps_over_masks() -> bool:
    """Whether a slice after a mask applies past all of the mask's dimensions. In older releases it is past one."""
    cube = torch.empty(1, 1, 2, device="cpu")
    return bool(cube[torch.ones(1, 1, dtype=torch.bool, device="cpu"), :1].numel() == 1)


def _is_sequence(part: Any) -> bool:
    return not isinstance(part, (Tensor, dict)) and hasattr(part, "__len__") and hasattr(part, "__getitem__")


def _is_tuple(key: Any) -> bool:
    """As NumPy once did, torch reads a short list such as `[[0, 1], [2, 3]]` as one index for each dimension."""
    if isinstance(key, tuple):
        return True
    if isinstance(key, np.ndarray) and (key.ndim < 2 or not _splits_arrays()):
        return False
    if not _is_sequence(key) or len(key) >= 32:
        return False
    return any(item is None or item is ... or isinstance(item, (Tensor, slice)) or _is_sequence(item) for item in key)


def _as_tensor(sequence: Any) -> Tensor:
    """On the host, where checking it costs no sync."""
    index = torch.tensor(sequence, device="cpu")
    return index if index.dtype in MASK_TYPES else index.long()


def _span(part: Any) -> int:
    """How many of the tensor's dimensions a part of the key stands for."""
    if isinstance(part, Tensor) and part.dtype in MASK_TYPES:
        return int(part.dim())
    return 0 if part is None or part is ... or isinstance(part, bool) else 1


def _split(tensor: Tensor, parts: Sequence[Any]) -> tuple[Tensor, _Indices]:
    """The view that the key's numbers and slices select, and the key's tensors, with None for a whole dimension."""
    basic: list[Any] = []
    indices: list[Tensor | None] = []
    unnamed = tensor.dim() - sum(map(_span, parts))
    if unnamed < 0:
        return tensor, []
    for part in parts:
        span = _span(part)
        if isinstance(part, bool) or (isinstance(part, Tensor) and not span):  # one flag selects all or nothing
            basic.append(None)
            indices.append(torch.tensor([part], device="cpu") if isinstance(part, bool) else part.reshape(1))
        elif isinstance(part, Tensor) and part.dim():
            basic += [_ALL] * (span if span > 1 and _steps_over_masks() else 1)
            indices.append(part)
        elif part is ...:
            basic += [_ALL] * unnamed
            indices += [None] * unnamed
        else:
            basic.append(part)
            if part is None or isinstance(part, slice):
                indices.append(None)
    while indices and indices[-1] is None:
        indices.pop()
    is_whole = len(basic) <= tensor.dim() and all(part is _ALL for part in basic)
    return tensor if is_whole or not indices else tensor[tuple(basic)], indices
