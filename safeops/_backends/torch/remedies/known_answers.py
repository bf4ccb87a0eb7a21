"""The trial of the `index_put` rewrite: a few small writes whose results are known."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops._backends.torch.remedies import ascend, index_put
from safeops._core.checks.guards import Trial

_TABLE = [[0, 1], [2, 0], [4, 5]]
_PLACES = [[6, 9], [12, 15], [0, 3]]
_MASK = [[True, False], [False, True], [False, True]]


class _Write(NamedTuple):
    name: str
    indices: list[Any]
    values: Any
    answer: list[list[int]]


# No index is its own inverse, so a kernel that reads through it where it should write gives another answer.
_ASSIGNMENTS = [
    _Write("elements", [[1, -1, 0], [1, 0, 0]], [7, 0, 9], [[9, 1], [2, 7], [0, 5]]),
    _Write("rows", [[1, 2, 0]], [[6, 7], [0, 8], [9, 0]], [[9, 0], [6, 7], [0, 8]]),
    _Write("a column", [None, [1]], [[0], [8], [9]], [[0, 0], [2, 8], [4, 9]]),
    _Write("a number by mask", [_MASK], 7, [[7, 1], [2, 7], [4, 7]]),
    _Write("a row by mask", [[True, False, True]], [7, 0], [[7, 0], [2, 0], [7, 0]]),
]
_ADDITIONS = [
    _Write("repeated elements", [[1, -1, 1], [1, 0, 1]], [7, 8, 9], [[0, 1], [2, 16], [12, 5]]),
    _Write("repeated rows", [[2, 0, 2]], [[6, 7], [3, 8], [9, 0]], [[3, 9], [2, 0], [19, 12]]),
    _Write("a row by mask", [[True, False, True]], [7, 0], [[7, 1], [2, 0], [11, 5]]),
]


def trial(tensor: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *_: Any, **__: Any) -> Trial:
    """Each thing that picks other kernels gets a trial of its own."""
    device, dtype = tensor.device, tensor.dtype
    subject = f"on {device}, {'adding' if accumulate else 'assigning'} {dtype}"
    if device.type == "npu" and not ascend.compiles_kernels():
        subject += " without JIT compiling"
    if torch.are_deterministic_algorithms_enabled():
        subject += " deterministically"
    return Trial(subject, functools.partial(_first_mistake, device, dtype, accumulate))


def _first_mistake(device: torch.device, dtype: torch.dtype, accumulate: bool) -> str | None:
    def on_host(numbers: Any) -> Tensor:
        return torch.tensor(numbers, device="cpu").to(dtype)

    def moved(indices: Any) -> Tensor:
        return torch.tensor(indices, device="cpu").to(device)

    # First by itself, because a write to a wrong address would fault the device.
    places = index_put.spread_along(index_put.offsets(moved([1, -1, 0]), 3, 6), 2, 3).tolist()
    if places != _PLACES:
        return f"working out addresses gave {places} for {_PLACES}"
    results, answers = [], []
    for write in _ADDITIONS if accumulate else _ASSIGNMENTS:
        values = on_host(write.values)
        indices = [index and moved(index) for index in write.indices]
        table = on_host(_TABLE).to(device)
        index_put.index_put_(table, indices, values.to(device) if values.dim() else values, accumulate)
        results.append(table)
        answers.append((f"writing {write.name}", write.answer))
    if not accumulate and dtype.is_floating_point and _is_above_autograd():
        results.append(on_host(_TABLE).to(device).take(moved([[5, 2], [0, 4], [4, 1]])))
        answers.append(("take, which its gradient runs,", [[5, 2], [0, 4], [4, 1]]))
    for found, (what, answer) in zip(torch.stack(results).cpu().tolist(), answers):
        if found != on_host(answer).tolist():
            return f"{what} gave {found} for {on_host(answer).tolist()}"
    return None


def _is_above_autograd() -> bool:
    """As on an old torch, where the rewrite's own steps are differentiated."""
    with torch.enable_grad():
        return torch.ones(1, device="cpu", requires_grad=True).clone().grad_fn is not None
