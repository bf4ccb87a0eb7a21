"""Indexing: `t[i]`, `t[i] = v`, gather, scatter and their kin."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from safeops._backends.torch.remedies import ascend, index_put, known_answers
from safeops._core.checks import ranges
from safeops._core.checks.bindings import Arguments, bind
from safeops._core.checks.guards import Adaptation, Adapted, Guard, Launch, Sign
from safeops._core.checks.ranges import DeviceRange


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


_ALONG = "self:source dim index"
_TO_HOST = Adaptation(Sign.MIXED_DEVICES, _follow_host_tensor)
_WIDEN = Adaptation(Sign.STRIDED_INT32, _widen_expanded)
# On Ascend `gather` counts from the end. Its gradient is a `scatter_add`, which is not documented to.
_GATHER_FROM_END = DeviceRange(
    "npu",
    ranges.changed("index", negative=lambda tensor: not (tensor.requires_grad and torch.is_grad_enabled())),
    "index/gather_elements_v2/docs/aclnnGather.md in github.com/hicann/ops-nn",
    chips=("Ascend*",),
)


def _index_put(rewrite: Launch) -> Guard:
    return bind(
        "index_put",
        "self:source indices",
        adapt=_TO_HOST,
        rewrite=rewrite,
        trial=known_answers.trial,
        may_use_ai_cpu=ascend.may_use_ai_cpu,
    )


def _masked_scatter(parameters: str, available: Callable[[Arguments], int], backward: bool = False) -> Guard:
    return bind("masked_scatter", parameters, supply={"available": available}, backward=backward)


GUARDS = {
    "index_put_ _index_put_impl_": _index_put(index_put.index_put_),
    "index_put _index_put_impl _unsafe_index_put": _index_put(index_put.index_put),
    "index": bind("index", "self:source indices", cpu_checks=True, adapt=_TO_HOST),
    "gather": bind("gather", _ALONG, ranges=(_GATHER_FROM_END,), cpu_checks=True, adapt=_WIDEN),
    "_gather_sparse_backward": bind("gather", _ALONG, backward=True),
    "scatter scatter_": bind("scatter", _ALONG),
    "scatter_add scatter_add_": bind("scatter_add", _ALONG),
    "scatter_reduce scatter_reduce_ index_reduce index_reduce_": bind("scatter_reduce", _ALONG),
    "index_select": bind("index_select", _ALONG, cpu_checks=True),
    "index_add index_add_": bind("index_add", _ALONG),
    "index_copy index_copy_": bind("index_copy", _ALONG),
    "index_fill index_fill_": bind("index_fill", _ALONG),
    "take": bind("take", "self:source index", cpu_checks=True),
    "put put_": bind("put", "self:source index"),
    "masked_scatter masked_scatter_": _masked_scatter("self:target mask source", lambda given: given["source"].numel()),
    "masked_scatter_backward": _masked_scatter("grad:target mask sizes", lambda given: math.prod(given["sizes"]), True),
    "max_unpool2d max_unpool3d": bind(
        "max_unpool", "self indices size", supply={"plane": lambda given: math.prod(given["size"])}, cpu_checks=True
    ),
}

# These take no input that can be out of range, so they are intercepted only for a remedy or for debug mode.
ON_DEMAND = {"nonzero": bind("nonzero"), "masked_select": bind("masked_select")}
