"""Embeddings and losses, which MindSpore builds from ops that accept more than they should."""

from __future__ import annotations

from typing import Any, Callable

import mindspore as ms
from mindspore import ops

from safeops._backends.mindspore.adapter import INTEGERS
from safeops._core.checks.bindings import bind


def _embedding_on_host(
    primitive: Any,
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
) -> Any:
    if max_norm is not None or scale_grad_by_freq:
        raise NotImplementedError("MindSpore has no CPU embedding with max_norm or scale_grad_by_freq.")
    rows = ops.gather(weight, input, 0)
    if padding_idx is None:
        return rows
    padding = (input == padding_idx % weight.shape[0]).expand_dims(-1).broadcast_to(rows.shape)
    return ops.select(padding, ops.stop_gradient(rows), rows)


def _cross_entropy_loss_on_host(
    primitive: Any,
    input: Any,
    target: Any,
    weight: Any = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
    return_zloss: bool = False,
) -> Any:
    """The loss, the log of each probability, and two results that are empty without a z-loss."""
    if label_smoothing or lse_square_scale_for_zloss or return_zloss:
        raise NotImplementedError("MindSpore has no CPU CrossEntropyLoss with label smoothing or a z-loss.")
    scores, empty = input.astype(ms.float32), ops.zeros((0,), input.dtype)
    loss = ops.cross_entropy(scores, target.astype(ms.int32), weight, ignore_index, reduction).reshape(-1)
    return loss.astype(input.dtype), ops.log_softmax(scores, 1).astype(input.dtype), empty, empty


def _with_int32(loss: Callable[..., Any]) -> Callable[..., Any]:
    """A `mint` loss on the host, through its counterpart in `ops`."""

    def host(input: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        return loss(input, target.astype(ms.int32) if target.dtype in INTEGERS else target, *args, **kwargs)

    return host


_TARGETS = "input|inputs:scores target:labels weight ignore_index:ignore=-100"
_SPARSE_LABELS = bind(
    "cross_entropy",
    "self logits:scores labels",
    supply={"dim": -1},
    when=lambda given: getattr(given["self"], "sparse", True),
)

PRIMITIVES = {
    "Embedding": bind("embedding", "self input:ids weight:table", host=_embedding_on_host),
    "NLLLoss": bind(
        "nll_loss",
        "self logits:scores labels",
        supply={"ignore": lambda given: getattr(given["self"], "ignore_index", None)},
    ),
    "SparseSoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogitsV2": _SPARSE_LABELS,
    "SoftmaxCrossEntropyWithLogits": bind("cross_entropy"),
    "CrossEntropyLoss": bind(
        "cross_entropy",
        "self input:scores target:labels weight reduction ignore_index:ignore=-100",
        host=_cross_entropy_loss_on_host,
    ),
    "BinaryCrossEntropy": bind("binary_cross_entropy", "self logits|input:chances labels|target:soft_target"),
    "BCEWithLogitsLoss": bind("binary_cross_entropy_with_logits", "self input target:soft_target"),
}
# A public function may have been imported by name before safeops, so the one that it calls is guarded too.
FUNCTIONS = {
    # With `use_one_hot`, an id outside the table gives zeros by design.
    "nn:Embedding.construct": bind(
        "embedding",
        "self ids",
        supply={"rows": lambda given: given["self"].vocab_size},
        when=lambda given: not given["self"].use_one_hot,
    ),
    "nn:SoftmaxCrossEntropyWithLogits.construct": _SPARSE_LABELS,
    "ops.function.nn_func:nll_loss": bind("cross_entropy", _TARGETS),  # only `cross_entropy` calls it by this name
    "ops:nll_loss": bind("nll_loss", _TARGETS),
    "ops.function.nn_func:_nll_loss": bind("nll_loss", "inputs:scores target:labels dim weight ignore"),
    "mint.nn.functional:cross_entropy mint.nn:cross_entropy": bind(
        "cross_entropy", _TARGETS, host=_with_int32(ops.cross_entropy)
    ),
    "ops.function.nn_func:_cross_entropy_for_class_indices": bind("cross_entropy", _TARGETS),
    "ops.function.nn_func:_nllloss_nd": bind("nll_loss", _TARGETS, host=_with_int32(ops.nll_loss)),
}
