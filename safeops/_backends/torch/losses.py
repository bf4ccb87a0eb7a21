"""Guards for losses and for sampling."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from safeops._core import nesting, rules
from safeops._core.guards import Guard
from safeops._core.rules import Bound

_LABEL_TYPES = (torch.int64, torch.int32, torch.uint8)


def _class_labels(
    scores: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignore_index: int = -100, *_: Any, **__: Any
) -> list[Bound]:
    if target.dtype not in _LABEL_TYPES:  # class probabilities
        return []
    return [rules.label(target, "target", scores.shape[1 if scores.dim() > 1 else 0], (ignore_index,))]


@functools.cache
def _refuses_bad_targets() -> bool:
    """Before 2.1, torch computes a loss for any target, so there such a program is valid."""
    values = torch.tensor([0.5, 2.0], device="cpu")
    try:
        with nesting.unguarded():
            torch.nn.functional.binary_cross_entropy(values[0], values[1])
    except RuntimeError:
        return True
    return False


def _probabilities(predicted: Tensor, target: Tensor, *_: Any, **__: Any) -> list[Bound]:
    bounds = [rules.probability(predicted, "input")]
    return [*bounds, rules.probability(target, "target")] if _refuses_bad_targets() else bounds


def _soft_targets(logits: Tensor, target: Tensor, *_: Any, **__: Any) -> list[Bound]:
    return [rules.soft_target(target, "target")]


def _weights(weights: Tensor, *_: Any, **__: Any) -> list[Bound]:
    return rules.weights(weights, "input") if weights.is_floating_point() and weights.numel() else []


def _transcripts(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, lengths: Sequence[int] | Tensor, *_: Any, **__: Any
) -> list[Bound]:
    if targets.dtype not in _LABEL_TYPES:
        return []
    used = targets
    if targets.dim() == 2:  # a row's padding is never read, and may be anything
        ends = torch.as_tensor(lengths).to(targets.device, non_blocking=targets.device.type != "cpu")
        used = targets.masked_fill(torch.arange(targets.shape[1], device=targets.device) >= ends[:, None], 0)
    return [rules.label(used, "targets", log_probs.shape[-1], source=targets)]


def _gradient(op: str, bounds: Callable[..., list[Bound]]) -> Guard:
    """The guard of a backward kernel that takes the gradient and then the forward op's arguments."""
    return Guard(op, lambda grad, *forward, **_: bounds(*forward), backward=True)


GUARDS = {
    "cross_entropy_loss": Guard("cross_entropy", _class_labels, cpu_checks=True),
    "nll_loss_nd nll_loss_forward nll_loss2d_forward": Guard("nll_loss", _class_labels, cpu_checks=True),
    "nll_loss_backward nll_loss2d_backward": _gradient("nll_loss", _class_labels),
    "binary_cross_entropy": Guard("binary_cross_entropy", _probabilities, cpu_checks=True),
    "binary_cross_entropy_backward": _gradient("binary_cross_entropy", _probabilities),
    "binary_cross_entropy_with_logits": Guard("binary_cross_entropy_with_logits", _soft_targets, only_in_loss=True),
    "multinomial": Guard("multinomial", _weights, cpu_checks=True),
    "_ctc_loss _cudnn_ctc_loss": Guard("ctc_loss", _transcripts),
    "_ctc_loss_backward": _gradient("ctc_loss", _transcripts),
}
