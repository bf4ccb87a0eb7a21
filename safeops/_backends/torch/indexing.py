"""Guards for indexing: `t[i]`, `t[i] = v`, gather, scatter and their kin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from safeops._backends.torch import rewrite
from safeops._core import rules, subscripts
from safeops._core.guards import Adapted, Guard
from safeops._core.rules import Bound

INDEX_TYPES = (torch.int64, torch.int32)


def _advanced(tensor: Tensor, indices: Sequence[Tensor | None], *_: Any, **__: Any) -> list[Bound]:
    if not tensor.numel():  # nothing is read or written; torch checks this case on the host
        return []
    placed, dim = [], 0
    for position, index in enumerate(indices):  # None is a whole dimension here, and there is no ellipsis
        if index is not None and index.dtype in INDEX_TYPES:
            placed.append((position, dim, index))
        dim += index.dim() if index is not None and index.dtype in rewrite.MASK_TYPES else 1
    return subscripts.bounds(tensor.shape, placed)


def _along_dim(*, negative: bool) -> Callable[..., list[Bound]]:
    def bounds(tensor: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> list[Bound]:
        size = tensor.shape[dim] if tensor.dim() else 1
        if index.dtype not in INDEX_TYPES or (size and not tensor.numel()):
            return []
        return [rules.index(index, "index", size, negative=negative, dim=dim % max(tensor.dim(), 1))]

    return bounds


def _flat(tensor: Tensor, index: Tensor, *_: Any, **__: Any) -> list[Bound]:
    return [rules.index(index, "index", tensor.numel(), negative=True)] if index.dtype in INDEX_TYPES else []


def _mask_fits(mask: Tensor, shape: Sequence[int], available: int) -> list[Bound]:
    spread = mask.expand(torch.broadcast_shapes(mask.shape, shape))
    if spread.numel() <= available or mask.dtype not in rewrite.MASK_TYPES:
        return []
    return [rules.mask_count(mask.sum() * (spread.numel() // mask.numel()), mask, "mask", available)]


def _masked_scatter(tensor: Tensor, mask: Tensor, source: Tensor, **_: Any) -> list[Bound]:
    return _mask_fits(mask, tensor.shape, source.numel())


def _masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: Sequence[int]) -> list[Bound]:
    return _mask_fits(mask, grad.shape, torch.Size(sizes).numel())


def _follow_host_tensor(tensor: Tensor, indices: Sequence[Tensor | None], *rest: Any, **_: Any) -> Adapted | None:
    if tensor.get_device() >= 0:  # the host is -1, and asking for that is several times cheaper than for `device`
        return None
    for index in indices:
        if index is not None and index.get_device() >= 0:
            break
    else:
        return None
    moved = [index if index is None else index.cpu() for index in indices]
    what = "a CPU tensor is indexed by a device tensor, so the index is copied to the host"
    return Adapted((tensor, moved, *rest), "fallback", what, on_host=True)


def _widen_expanded(tensor: Tensor, dim: int, index: Tensor, *rest: Any, **_: Any) -> Adapted | None:
    """The CPU kernel of torch 2.14 reads an expanded int32 index as int64, and so gathers the wrong rows."""
    if index.dtype != torch.int32 or tensor.device.type != "cpu" or 0 not in index.stride():
        return None
    return Adapted((tensor, dim, index.long(), *rest), "rewrite", "an expanded int32 index is widened to int64")


def _index_put(remedy: Callable[..., Any]) -> Guard:
    return Guard("index_put", _advanced, adapt=_follow_host_tensor, rewrite=remedy)


_from_zero = _along_dim(negative=False)

GUARDS = {
    "index_put_ _index_put_impl_": _index_put(rewrite.index_put_),
    "index_put _index_put_impl _unsafe_index_put": _index_put(rewrite.index_put),
    "index": Guard("index", _advanced, cpu_checks=True, adapt=_follow_host_tensor),
    "gather": Guard("gather", _from_zero, cpu_checks=True, adapt=_widen_expanded),
    "_gather_sparse_backward": Guard("gather", _from_zero, backward=True),
    "scatter scatter_": Guard("scatter", _from_zero),
    "scatter_add scatter_add_": Guard("scatter_add", _from_zero),
    "scatter_reduce scatter_reduce_ index_reduce index_reduce_": Guard("scatter_reduce", _from_zero),
    "index_select": Guard("index_select", _from_zero, cpu_checks=True),
    "index_add index_add_": Guard("index_add", _from_zero),
    "index_copy index_copy_": Guard("index_copy", _from_zero),
    "index_fill index_fill_": Guard("index_fill", _along_dim(negative=True)),
    "take": Guard("take", _flat, cpu_checks=True),
    "put put_": Guard("put", _flat),
    "masked_scatter masked_scatter_": Guard("masked_scatter", _masked_scatter),
    "masked_scatter_backward": Guard("masked_scatter", _masked_scatter_backward, backward=True),
}

# These take no input that can be out of range, so they are intercepted only for a remedy or for debug mode.
ON_DEMAND = {"nonzero": Guard("nonzero"), "masked_select": Guard("masked_select")}
