"""Guards for losses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safeops._backends.torch.adapter import BACKEND
from safeops._core.checks import rules
from safeops._core.checks.declarations import Check, Checks, along, classes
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


def _label_lists(scores: Tensor, target: Tensor, *_: Any, **__: Any) -> list[Bound]:
    if not BACKEND.is_integer(target):
        return []
    # A negative label ends its row. Only the CPU looks at what follows, and refuses less than -1.
    used = target if target.device.type == "cpu" else target.masked_fill((target < 0).cumsum(-1) > 0, -1)
    return [rules.label_lists(used, "target", (scores.shape or (1,))[-1], target)]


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
_MARGIN_LABELS = Check("label", "target", along("input", -1))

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
    "multi_margin_loss": Guard("multi_margin_loss", Checks("input target", _MARGIN_LABELS), cpu_checks=True),
    "multi_margin_loss_backward": Guard(
        "multi_margin_loss", Checks("grad input target", _MARGIN_LABELS), backward=True
    ),
    "multilabel_margin_loss_forward": Guard("multilabel_margin_loss", _label_lists, cpu_checks=True),
    "multilabel_margin_loss_backward": Guard(
        "multilabel_margin_loss", lambda grad, *forward, **_: _label_lists(*forward), backward=True
    ),
    "_ctc_loss _cudnn_ctc_loss": Guard("ctc_loss", _transcripts),
    "_ctc_loss_backward": Guard("ctc_loss", lambda grad, *forward, **_: _transcripts(*forward), backward=True),
}
