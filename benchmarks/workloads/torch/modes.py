"""Dispatch modes: the checker that one would write without safeops, and a counter of calls."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def _check(values: Tensor, low: float, high: float) -> None:
    if values.numel():
        least, most = torch.aminmax(values)
        if not low <= least.item() <= most.item() <= high:
            raise IndexError(f"values from {least} to {most} are outside [{low}, {high}]")


def _subscripts(tensor: Tensor, indices: Sequence[Tensor | None], *_: Any) -> None:
    dim = 0
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            dim += index.dim()
            continue
        if index is not None:
            _check(index, -tensor.shape[dim], tensor.shape[dim] - 1)
        dim += 1


def _along(tensor: Tensor, dim: int, index: Tensor, *_: Any) -> None:
    _check(index, 0, tensor.shape[dim] - 1)


def _labels(scores: Tensor, target: Tensor, weight: Any, reduction: int, ignore: int) -> None:
    _check(target.masked_fill(target == ignore, 0), 0, scores.shape[1] - 1)


def _enough(tensor: Tensor, mask: Tensor, source: Tensor) -> None:
    _check(mask.sum(), 0, source.numel())


_RULES: dict[str, Callable[..., None]] = {
    "index index_put index_put_ _index_put_impl_": _subscripts,
    "gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ index_select": _along,
    "index_add index_add_ index_copy index_copy_ index_fill index_fill_": _along,
    "take put_": lambda tensor, index, *_: _check(index, -tensor.numel(), tensor.numel() - 1),
    "masked_scatter_": _enough,
    "embedding _embedding_bag _embedding_bag_forward_only": lambda table, ids, *_: _check(ids, 0, len(table) - 1),
    "nll_loss_forward nll_loss2d_forward": _labels,
    "binary_cross_entropy": lambda predicted, *_: _check(predicted, 0, 1),
    "multinomial": lambda weights, *_: _check(weights, 0, torch.finfo(weights.dtype).max),
    "_ctc_loss": lambda scores, targets, *_: _check(targets, 0, scores.shape[-1] - 1),
    "roi_align roi_pool ps_roi_align ps_roi_pool": lambda images, rois, *_: _check(rois[:, 0], 0, len(images) - 1),
    "nms": lambda boxes, *_: _check(boxes, -torch.inf, torch.inf),
}


class Checker(TorchDispatchMode):
    """It sees every op, and spends one lookup on those that it does not check."""

    def __init__(self) -> None:
        super().__init__()
        self.by_name = {name: rule for names, rule in _RULES.items() for name in names.split()}

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        rule = self.by_name.get(op.overloadpacket.__name__)
        if rule is not None:
            rule(*args)
        return op(*args, **(kwargs or {}))


class Counter(TorchDispatchMode):
    """Counts what the program and autograd call, not what those kernels call in turn."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: collections.Counter[str] = collections.Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if op.namespace != "prim":  # these are not in the dispatcher
            self.calls[op.name()] += 1
        return op(*args, **(kwargs or {}))
