"""Guards for losses and for sampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safeops._backends.torch.adapter import BACKEND
from safeops._core.checks import rules
from safeops._core.checks.declarations import Check, Checks, classes
from safeops._core.checks.guards import Guard
from safeops._core.checks.rules import Bound
from safeops._core.runtime import nesting


def _refuses_bad_targets() -> bool:
    """Before 2.1, torch computes a loss for any target, so there such a program is valid."""
    values = torch.tensor([0.5, 2.0], device="cpu")
    try:
        with nesting.unguarded():
            torch.nn.functional.binary_cross_entropy(values[0], values[1])
    except RuntimeError:
        return True
    return False


def _weights(weights: Tensor, *_: Any, **__: Any) -> list[Bound]:
    return rules.weights(weights, "input") if weights.is_floating_point() and weights.numel() else []


def _transcripts(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, lengths: Sequence[int] | Tensor, *_: Any, **__: Any
) -> list[Bound]:
    if not BACKEND.is_integer(targets):
        return []
    used = targets
    if targets.dim() == 2:  # a row's padding is never read, and may be anything
        ends = torch.as_tensor(lengths).to(targets.device, non_blocking=targets.device.type != "cpu")
        used = targets.masked_fill(torch.arange(targets.shape[1], device=targets.device) >= ends[:, None], 0)
    return [rules.label(used, "targets", log_probs.shape[-1], source=targets)]


def _class_labels(leading: str = "") -> Checks:
    labels = Check("label", "target", classes("scores"), ignore="ignore_index")
    return Checks(f"{leading} scores target weight reduction ignore_index", labels, ignore_index=-100)


_PROBABILITIES = [Check("probability", name) for name in ("input", "target")[: 1 + _refuses_bad_targets()]]

GUARDS = {
    "cross_entropy_loss": Guard("cross_entropy", _class_labels(), cpu_checks=True),
    "nll_loss_nd nll_loss_forward nll_loss2d_forward": Guard("nll_loss", _class_labels(), cpu_checks=True),
    "nll_loss_backward nll_loss2d_backward": Guard("nll_loss", _class_labels("grad"), backward=True),
    "binary_cross_entropy": Guard("binary_cross_entropy", Checks("input target", *_PROBABILITIES), cpu_checks=True),
    "binary_cross_entropy_backward": Guard(
        "binary_cross_entropy", Checks("grad input target", *_PROBABILITIES), backward=True
    ),
    "binary_cross_entropy_with_logits": Guard(
        "binary_cross_entropy_with_logits", Checks("input target", Check("soft_target", "target")), only_in_loss=True
    ),
    "multinomial": Guard("multinomial", _weights, cpu_checks=True),
    "_ctc_loss _cudnn_ctc_loss": Guard("ctc_loss", _transcripts),
    "_ctc_loss_backward": Guard("ctc_loss", lambda grad, *forward, **_: _transcripts(*forward), backward=True),
}
