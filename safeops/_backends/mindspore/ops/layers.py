"""Guards for embeddings and losses, which MindSpore builds from ops that accept more than they should."""

from __future__ import annotations

import sys
from typing import Any, Callable

import mindspore as ms
from mindspore import nn, ops

from safeops._backends.mindspore.adapter import INTEGERS
from safeops._backends.mindspore.intercept import eager
from safeops._core.checks import rules
from safeops._core.checks.guards import Guard
from safeops._core.checks.rules import Bound
from safeops._core.runtime.installation import attempt


def _ids(layer: Any, ids: Any) -> list[Bound]:
    # With `use_one_hot`, an id outside the table gives zeros by design.
    return [] if layer.use_one_hot or ids.dtype not in INTEGERS else [rules.table_id(ids, "ids", layer.vocab_size)]


def _mint_ids(_: Any, input: Any, weight: Any, *__: Any, **___: Any) -> list[Bound]:
    return [rules.table_id(input, "input", weight.shape[0])] if input.dtype in INTEGERS else []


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


def _labels(scores: Any, labels: Any, argument: str, ignore: int | None, class_dim: int = 1) -> list[Bound]:
    if labels.dtype not in INTEGERS:  # class probabilities
        return []
    classes = scores.shape[class_dim if len(scores.shape) > 1 else 0]
    return [rules.label(labels, argument, classes, () if ignore is None else (ignore,))]


def _targets(
    input: Any = None, target: Any = None, weight: Any = None, ignore_index: int = -100, *_: Any, **named: Any
) -> list[Bound]:
    return _labels(named.get("inputs", input), target, "target", ignore_index)


def _targets_along(inputs: Any, target: Any, dim: int, weight: Any, ignore: int, *_: Any, **__: Any) -> list[Bound]:
    return _labels(inputs, target, "target", ignore, dim)


def _sparse_labels(owner: Any, logits: Any, labels: Any) -> list[Bound]:
    return _labels(logits, labels, "labels", None, -1) if getattr(owner, "sparse", True) else []


def _nll_labels(primitive: Any, logits: Any, labels: Any, *_: Any, **__: Any) -> list[Bound]:
    return _labels(logits, labels, "labels", getattr(primitive, "ignore_index", None))


def _probabilities(_: Any, input: Any, target: Any, *__: Any, **___: Any) -> list[Bound]:
    # No kernel refuses a target outside [0, 1].
    return [rules.probability(input, "logits"), rules.soft_target(target, "labels")]


def _soft_targets(_: Any, input: Any, target: Any, *__: Any, **___: Any) -> list[Bound]:
    return [rules.soft_target(target, "target")]


def _with_int32(loss: Callable[..., Any]) -> Callable[..., Any]:
    """A `mint` loss on the host, through its counterpart in `ops`."""

    def host(input: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        return loss(input, target.astype(ms.int32) if target.dtype in INTEGERS else target, *args, **kwargs)

    return host


PRIMITIVES = {
    "Embedding": Guard("embedding", _mint_ids, host=_embedding_on_host),
    "NLLLoss": Guard("nll_loss", _nll_labels),
    "SparseSoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogitsV2": Guard("cross_entropy", _sparse_labels),
    "SoftmaxCrossEntropyWithLogits": Guard("cross_entropy"),
    "BinaryCrossEntropy": Guard("binary_cross_entropy", _probabilities),
    "BCEWithLogitsLoss": Guard("binary_cross_entropy_with_logits", _soft_targets, only_in_loss=True),
}
LAYERS = {
    nn.Embedding: Guard("embedding", _ids),
    nn.SoftmaxCrossEntropyWithLogits: Guard("cross_entropy", _sparse_labels),
}
_MINT_CROSS_ENTROPY = Guard("cross_entropy", _targets, host=_with_int32(ops.cross_entropy))
# A public function may have been imported by name before us, so the one that it calls is guarded too.
# In `nn_func`, only `cross_entropy` calls `nll_loss`.
FUNCTIONS = {
    ("ops.function.nn_func", "nll_loss"): Guard("cross_entropy", _targets),
    ("ops", "nll_loss"): Guard("nll_loss", _targets),
    ("ops.function.nn_func", "_nll_loss"): Guard("nll_loss", _targets_along),
    ("mint.nn.functional", "cross_entropy"): _MINT_CROSS_ENTROPY,
    ("mint.nn", "cross_entropy"): _MINT_CROSS_ENTROPY,
    ("ops.function.nn_func", "_cross_entropy_for_class_indices"): Guard("cross_entropy", _targets),
    ("ops.function.nn_func", "_nllloss_nd"): Guard("nll_loss", _targets, host=_with_int32(ops.nll_loss)),
}


def install() -> None:
    eager.guard_primitives(PRIMITIVES)
    for layer, guard in LAYERS.items():
        with attempt("mindspore", [guard.op]):
            eager.patch(layer, "construct", eager.guarding(guard))
    for (module, name), guard in FUNCTIONS.items():
        owner = sys.modules.get(f"mindspore.{module}")
        if hasattr(owner, name):
            with attempt("mindspore", [guard.op]):
                eager.patch(owner, name, eager.guarding(guard))
