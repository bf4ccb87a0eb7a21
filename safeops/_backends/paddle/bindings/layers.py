"""Table lookups, losses, sampling and NMS."""

from __future__ import annotations

from typing import Any

from paddle import Tensor, _C_ops

from safeops._backends.paddle.adapter import BACKEND
from safeops._backends.paddle.intercept import kernels
from safeops._core.checks import rules
from safeops._core.checks.bindings import bind
from safeops._core.checks.rules import Bound


def _dense_embedding(x: Tensor, weight: Tensor, padding_idx: int = -1, sparse: bool = False) -> Tensor:
    """Copying a sparse gradient to a device crashes Paddle, so the host makes a dense one."""
    return _C_ops.embedding(x, weight, padding_idx, False)


def _dense_lookup_table(*args: Any) -> Tensor:
    inputs, attributes = kernels.split_legacy(args)
    legacy, _ = kernels.modules()[-1]
    return legacy.lookup_table_v2(*inputs, "padding_idx", attributes.get("padding_idx", -1))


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
    if soft_label or not BACKEND.is_integer(label) or 0 in label.shape:
        return []
    # Paddle adds a class dimension to the labels before we see them; report the position that the user knows.
    given = label.squeeze(axis) if len(label.shape) > 1 else label
    return [rules.label(given, "label", logits.shape[axis], (ignore_index,), source=label)]


GUARDS = {
    "embedding": bind("embedding", "x:ids weight:table", host=_dense_embedding),
    "embedding_with_scaled_gradient": bind("embedding", "x:ids weight:table"),
    "lookup_table_v2": bind("embedding", "weight:table x:ids", host=_dense_lookup_table),
    "one_hot one_hot_v2": bind(
        "one_hot", "x:labels depth:classes", when=lambda given: not given.get("allow_out_of_range"), cpu_checks=True
    ),
    "cross_entropy_with_softmax softmax_with_cross_entropy": bind("cross_entropy", _cross_entropy, cpu_checks=True),
    "nll_loss": bind("nll_loss", "scores label:labels weight ignore_index:ignore=-100", cpu_checks=True),
    "bce_loss": bind("binary_cross_entropy", "input:chances label:soft_target"),
    "sigmoid_cross_entropy_with_logits": bind("binary_cross_entropy_with_logits", "logits label:soft_target"),
    "warpctc": bind("ctc_loss", "logits:scores labels frames lengths"),
    "multinomial": bind("multinomial", "x:weights"),
    "bernoulli": bind("bernoulli", "x:chances"),
    "poisson": bind("poisson", "x:rates"),
    # The `cpu` remedy of these is Paddle's own CPU kernel, so ties and outputs stay Paddle's.
    "nms": bind("nms", "boxes iou_threshold scores=None"),
    "multiclass_nms multiclass_nms2 multiclass_nms3": bind("multiclass_nms", "bboxes:boxes scores"),
    "matrix_nms": bind("matrix_nms", "bboxes:boxes scores"),
}
