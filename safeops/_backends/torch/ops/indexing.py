"""Guards for indexing: `t[i]`, `t[i] = v`, gather, scatter and their kin."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safeops._backends.torch.adapter import BACKEND, MASK_TYPES
from safeops._backends.torch.remedies import ascend, index_put, known_answers
from safeops._core.checks import ranges, rules
from safeops._core.checks.declarations import Check, Checks, along, elements, subscript
from safeops._core.checks.guards import Adaptation, Adapted, Guard, Launch, Sign
from safeops._core.checks.ranges import DeviceRange
from safeops._core.checks.rules import Bound


def _mask_fits(mask: Tensor, shape: Sequence[int], available: int) -> list[Bound]:
    spread = mask.expand(torch.broadcast_shapes(mask.shape, shape))
    if BACKEND.surely(spread.numel() <= available) or BACKEND.is_empty(mask) or mask.dtype not in MASK_TYPES:
        return []
    return [rules.mask_count(mask.sum() * (spread.numel() // mask.numel()), mask, "mask", available)]


def _masked_scatter(tensor: Tensor, mask: Tensor, source: Tensor, **_: Any) -> list[Bound]:
    return _mask_fits(mask, tensor.shape, source.numel())


def _masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: Sequence[int]) -> list[Bound]:
    return _mask_fits(mask, grad.shape, math.prod(sizes))


def _unpooled(tensor: Tensor, indices: Tensor, output_size: Sequence[int], *_: Any, **__: Any) -> list[Bound]:
    if not BACKEND.is_integer(indices):
        return []
    return [rules.index(indices, "indices", math.prod(output_size), negative=False)]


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


_SUBSCRIPT = Checks("self indices", Check("index", "indices", subscript("self"), negative=True))
_ALONG_DIM = Checks("self dim index", Check("index", "index", along("self", "dim")))
_ALONG_DIM_OR_FROM_END = Checks("self dim index", Check("index", "index", along("self", "dim"), negative=True))
_FLAT = Checks("self index", Check("index", "index", elements("self"), negative=True))
_TO_HOST = Adaptation(Sign.MIXED_DEVICES, _follow_host_tensor)
_WIDEN = Adaptation(Sign.STRIDED_INT32, _widen_expanded)
# Its gradient is a `scatter_add`, for which Ascend promises no such thing.
_GATHER_FROM_END = DeviceRange(
    "npu",
    ranges.changed("index", negative=lambda tensor: not (tensor.requires_grad and torch.is_grad_enabled())),
    "index/gather_elements_v2/docs/aclnnGather.md in github.com/hicann/ops-nn",
    chips=("Ascend*",),
)


def _index_put(rewrite: Launch) -> Guard:
    return Guard(
        "index_put",
        _SUBSCRIPT,
        adapt=_TO_HOST,
        rewrite=rewrite,
        trial=known_answers.trial,
        may_use_ai_cpu=ascend.may_use_ai_cpu,
    )


GUARDS = {
    "index_put_ _index_put_impl_": _index_put(index_put.index_put_),
    "index_put _index_put_impl _unsafe_index_put": _index_put(index_put.index_put),
    "index": Guard("index", _SUBSCRIPT, cpu_checks=True, adapt=_TO_HOST),
    "gather": Guard("gather", _ALONG_DIM, ranges=(_GATHER_FROM_END,), cpu_checks=True, adapt=_WIDEN),
    "_gather_sparse_backward": Guard("gather", _ALONG_DIM, backward=True),
    "scatter scatter_": Guard("scatter", _ALONG_DIM),
    "scatter_add scatter_add_": Guard("scatter_add", _ALONG_DIM),
    "scatter_reduce scatter_reduce_ index_reduce index_reduce_": Guard("scatter_reduce", _ALONG_DIM),
    "index_select": Guard("index_select", _ALONG_DIM, cpu_checks=True),
    "index_add index_add_": Guard("index_add", _ALONG_DIM),
    "index_copy index_copy_": Guard("index_copy", _ALONG_DIM),
    "index_fill index_fill_": Guard("index_fill", _ALONG_DIM_OR_FROM_END),
    "take": Guard("take", _FLAT, cpu_checks=True),
    "put put_": Guard("put", _FLAT),
    "masked_scatter masked_scatter_": Guard("masked_scatter", _masked_scatter),
    "masked_scatter_backward": Guard("masked_scatter", _masked_scatter_backward, backward=True),
    "max_unpool2d max_unpool3d": Guard("max_unpool", _unpooled, cpu_checks=True),
}

# These take no input that can be out of range, so they are intercepted only for a remedy or for debug mode.
ON_DEMAND = {"nonzero": Guard("nonzero"), "masked_select": Guard("masked_select")}
