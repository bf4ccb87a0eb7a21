"""Guards for table lookups and one-hot encoding."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from safeops._backends.torch.indexing import INDEX_TYPES
from safeops._core import rules
from safeops._core.guards import Guard
from safeops._core.rules import Bound

_FEW_BAGS = 1024


def _ids(ids: Tensor, rows: int) -> list[Bound]:
    return [rules.table_id(ids, "input", rows)] if ids.dtype in INDEX_TYPES else []


def _embedding(weight: Tensor, ids: Tensor, *_: Any, **__: Any) -> list[Bound]:
    return _ids(ids, weight.shape[0]) if weight.dim() == 2 and weight.shape[1] else []


def _embedding_backward(grad: Tensor, ids: Tensor, rows: int, *_: Any, **__: Any) -> list[Bound]:
    return _ids(ids, rows)


def _bags(ids: Tensor, offsets: Tensor, rows: int) -> list[Bound]:
    bounds = _ids(ids, rows)
    whole = ids._base
    if bounds and whole is not None and whole.dim() == 2 and _is_flattened(whole, ids, offsets):
        # torch flattens a two-dimensional input before we see it; report the position that the user knows.
        bounds[0] = bounds[0]._replace(values=whole)
    few_on_host = offsets.get_device() < 0 and offsets.numel() <= _FEW_BAGS
    if few_on_host and rules.offsets_hold(offsets.tolist(), ids.numel()):
        return bounds
    return bounds + rules.offsets(offsets, "offsets", ids.numel())


def _is_flattened(whole: Tensor, ids: Tensor, offsets: Tensor) -> bool:
    return bool(whole.is_contiguous() and whole.numel() == ids.numel() and len(whole) == len(offsets))


def _embedding_bag(weight: Tensor, ids: Tensor, offsets: Tensor, *_: Any, **__: Any) -> list[Bound]:
    return _bags(ids, offsets, weight.shape[0])


def _embedding_bag_backward(grad: Tensor, ids: Tensor, offsets: Tensor, *rest: Any, **_: Any) -> list[Bound]:
    return _bags(ids, offsets, rest[3])  # after offset2bag, bag_size and maximum_indices


def _bag_weights_backward(
    grad: Tensor, weight: Tensor, ids: Tensor, offsets: Tensor, *_: Any, **__: Any
) -> list[Bound]:
    return _bags(ids, offsets, weight.shape[0])


def _one_hot(labels: Tensor, num_classes: int = -1) -> list[Bound]:
    if labels.dtype not in INDEX_TYPES:
        return []
    return [rules.label(labels, "input", math.inf if num_classes == -1 else num_classes)]


GUARDS = {
    "embedding": Guard("embedding", _embedding, cpu_checks=True),
    "embedding_renorm_": Guard("embedding", _embedding),
    "embedding_dense_backward embedding_sparse_backward": Guard("embedding", _embedding_backward, backward=True),
    "_embedding_bag _embedding_bag_forward_only": Guard("embedding_bag", _embedding_bag),
    "_embedding_bag_backward": Guard("embedding_bag", _embedding_bag_backward, backward=True),
    "_embedding_bag_per_sample_weights_backward": Guard("embedding_bag", _bag_weights_backward, backward=True),
    "one_hot": Guard("one_hot", _one_hot, cpu_checks=True),
}
