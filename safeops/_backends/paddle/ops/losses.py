"""Guards for table lookups, losses and sampling."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, _C_ops

from safeops._backends.paddle.intercept import kernels
from safeops._backends.paddle.tensors import FLOATS, INDEX_TYPES
from safeops._core.checks import rules
from safeops._core.checks.guards import Guard
from safeops._core.checks.rules import Bound

_INTEGERS = (*INDEX_TYPES, paddle.int16, paddle.int8, paddle.uint8)


def _embedding(x: Tensor, weight: Tensor, *_: Any, **__: Any) -> list[Bound]:
    rows, width = weight.shape
    return [rules.table_id(x, "x", rows)] if width and x.dtype in _INTEGERS else []


def _lookup_table(weight: Tensor, x: Tensor, **_: Any) -> list[Bound]:
    return _embedding(x, weight)


def _dense_embedding(x: Tensor, weight: Tensor, padding_idx: int = -1, sparse: bool = False) -> Tensor:
    """Copying a sparse gradient to a device crashes Paddle, so the host makes a dense one."""
    return _C_ops.embedding(x, weight, padding_idx, False)


def _dense_lookup_table(*args: Any) -> Tensor:
    inputs, attributes = kernels.split_legacy(args)
    legacy, _ = kernels.modules()[-1]
    return legacy.lookup_table_v2(*inputs, "padding_idx", attributes.get("padding_idx", -1))


def _one_hot(x: Tensor, depth: Any, allow_out_of_range: bool = False, **_: Any) -> list[Bound]:
    return [rules.label(x, "x", int(depth))] if x.dtype in INDEX_TYPES and not allow_out_of_range else []


def _cross_entropy(
    logits: Tensor,
    label: Tensor,
    soft_label: bool = False,
    use_softmax: bool = True,
    numeric_stable_mode: bool = True,
    ignore_index: int = -100,
    axis: int = -1,
    **_: Any,
) -> list[Bound]:
    if soft_label or label.dtype not in _INTEGERS or 0 in label.shape:
        return []
    # Paddle adds a class dimension to the labels before we see them; report the position that the user knows.
    given = label.squeeze(axis) if len(label.shape) > 1 else label
    return [rules.label(given, "label", logits.shape[axis], (ignore_index,), source=label)]


def _nll_loss(
    scores: Tensor, label: Tensor, weight: Any = None, ignore_index: int = -100, *_: Any, **__: Any
) -> list[Bound]:
    return [rules.label(label, "label", scores.shape[1], (ignore_index,))] if label.dtype in INDEX_TYPES else []


def _probabilities(predicted: Tensor, label: Tensor, **_: Any) -> list[Bound]:
    # Unlike torch's, Paddle's kernels accept any label.
    return [rules.probability(predicted, "input"), rules.soft_target(label, "label")]


def _soft_targets(logits: Tensor, label: Tensor, *_: Any, **__: Any) -> list[Bound]:
    return [rules.soft_target(label, "label")]


def _transcripts(logits: Tensor, labels: Tensor, frames: Tensor, lengths: Tensor, *_: Any, **__: Any) -> list[Bound]:
    if labels.dtype not in INDEX_TYPES or 0 in labels.shape:
        return []
    # A row's padding is never read, and may be anything.
    used = paddle.ones_like(labels, "int64").cumsum(1) <= lengths.astype("int64").reshape([-1, 1])
    return [rules.label(labels * used.astype(labels.dtype), "labels", logits.shape[-1], source=labels)]


def _weights(x: Tensor, *_: Any, **__: Any) -> list[Bound]:
    return rules.weights(x, "x") if x.dtype in FLOATS and 0 not in x.shape else []


def _chances(x: Tensor, *_: Any, **__: Any) -> list[Bound]:
    return [rules.probability(x, "x")]


def _rates(x: Tensor, *_: Any, **__: Any) -> list[Bound]:
    return [rules.magnitude(x, "x")]


GUARDS = {
    "embedding": Guard("embedding", _embedding, host=_dense_embedding),
    "embedding_with_scaled_gradient": Guard("embedding", _embedding),
    "lookup_table_v2": Guard("embedding", _lookup_table, host=_dense_lookup_table),
    "one_hot one_hot_v2": Guard("one_hot", _one_hot, cpu_checks=True),
    "cross_entropy_with_softmax softmax_with_cross_entropy": Guard("cross_entropy", _cross_entropy, cpu_checks=True),
    "nll_loss": Guard("nll_loss", _nll_loss, cpu_checks=True),
    "bce_loss": Guard("binary_cross_entropy", _probabilities),
    "sigmoid_cross_entropy_with_logits": Guard("binary_cross_entropy_with_logits", _soft_targets, only_in_loss=True),
    "warpctc": Guard("ctc_loss", _transcripts),
    "multinomial": Guard("multinomial", _weights),
    "bernoulli": Guard("bernoulli", _chances),
    "poisson": Guard("poisson", _rates),
}
