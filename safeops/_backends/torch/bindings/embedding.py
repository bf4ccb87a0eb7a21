"""Table lookups and one-hot encoding."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._core.checks import ranges
from safeops._core.checks.bindings import bind
from safeops._core.checks.guards import Guard
from safeops._core.checks.ranges import DeviceRange
from safeops._core.checks.rules import Bound

_MAX = 2  # among the modes of `embedding_bag`
_ANY_FIRST_OFFSET = DeviceRange(
    "cuda",
    ranges.changed("offsets", any_start=True),
    "aten/src/ATen/native/cuda/EmbeddingBag.cu in github.com/pytorch/pytorch, which starts the first bag at 0",
)
_RENORM_FROM_END = DeviceRange("cuda", ranges.changed("input", negative=True), "github.com/pytorch/pytorch/pull/183998")
_RENORM_WRAPS = internals.RELEASE >= (2, 14)  # before that change, the kernel writes in front of the table
_ZEROS_FOR_ANY_LABEL = DeviceRange(
    "npu", ranges.unchecked, "math/one_hot/docs/aclnnOneHot.md in github.com/hicann/ops-math", chips=("Ascend*",)
)


def _bags(parameters: str, backward: bool = False) -> Guard:
    narrow = None if backward else _without_padded_tail
    return bind("embedding_bag", parameters, ranges=(_ANY_FIRST_OFFSET,), backward=backward, narrow=narrow)


def _without_padded_tail(
    bounds: Sequence[Bound],
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Sequence[Bound]:
    """The CPU's fast kernel stops at the last offset. Its other kernels, its gradient and CUDA's read every id."""
    if not (include_last_offset and weight.device.type == "cpu" and BACKEND.has_values(offsets) and len(offsets)):
        return bounds
    factors = [] if per_sample_weights is None else [per_sample_weights]
    is_dense = all(tensor.stride(-1) == 1 for tensor in (weight, *factors))
    is_fast = is_dense and mode != _MAX and weight.dtype != torch.float64 and padding_idx in (None, -1)
    if not is_fast or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (weight, *factors))):
        return bounds
    end = int(offsets[-1])
    has_tail = 0 <= end < len(ids)
    return [bound._replace(values=ids[:end]) if has_tail and bound.rule.kind == "id" else bound for bound in bounds]


GUARDS = {
    "embedding": bind("embedding", "weight:table input:ids", cpu_checks=True),
    "embedding_renorm_": bind(
        "embedding", "weight:table input:ids", ranges=(_RENORM_FROM_END,) if _RENORM_WRAPS else ()
    ),
    "embedding_dense_backward embedding_sparse_backward": bind("embedding", "grad input:ids rows", backward=True),
    "_embedding_bag _embedding_bag_forward_only": _bags("weight:table input:ids offsets"),
    "_embedding_bag_backward": _bags("grad input:ids offsets bags sizes maxima rows", backward=True),
    "_embedding_bag_per_sample_weights_backward": _bags("grad weight:table input:ids offsets", backward=True),
    "one_hot": bind("one_hot", "input:labels classes=-1", ranges=(_ZEROS_FOR_ANY_LABEL,), cpu_checks=True),
}
