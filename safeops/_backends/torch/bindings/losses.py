"""Losses."""

from __future__ import annotations

import torch
from torch import Tensor

from safeops._core.checks.bindings import Arguments, bind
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


def _labels_read(given: Arguments) -> Tensor:
    """A negative label ends its row. Only the CPU looks at what follows, and refuses less than -1."""
    target = given["target"]
    return target if target.device.type == "cpu" else target.masked_fill((target < 0).cumsum(-1) > 0, -1)


_CLASSES = "scores target:labels weight reduction ignore_index:ignore=-100"
_BINARY = "input:chances target:strict_target" if _refuses_bad_targets() else "input:chances"
_MARGINS = "input:scores target:labels"
_TRANSCRIPTS = "log_probs:scores targets:labels input_lengths target_lengths:lengths"
_READ = {"read": _labels_read}

GUARDS = {
    "cross_entropy_loss": bind("cross_entropy", _CLASSES, cpu_checks=True),
    "nll_loss_nd nll_loss_forward nll_loss2d_forward": bind("nll_loss", _CLASSES, cpu_checks=True),
    "nll_loss_backward nll_loss2d_backward": bind("nll_loss", f"grad {_CLASSES}", backward=True),
    "binary_cross_entropy": bind("binary_cross_entropy", _BINARY, cpu_checks=True),
    "binary_cross_entropy_backward": bind("binary_cross_entropy", f"grad {_BINARY}", backward=True),
    "binary_cross_entropy_with_logits": bind("binary_cross_entropy_with_logits", "input target:soft_target"),
    "multi_margin_loss": bind("multi_margin_loss", _MARGINS, cpu_checks=True),
    "multi_margin_loss_backward": bind("multi_margin_loss", f"grad {_MARGINS}", backward=True),
    "multilabel_margin_loss_forward": bind("multilabel_margin_loss", _MARGINS, supply=_READ, cpu_checks=True),
    "multilabel_margin_loss_backward": bind("multilabel_margin_loss", f"grad {_MARGINS}", supply=_READ, backward=True),
    "_ctc_loss _cudnn_ctc_loss miopen_ctc_loss": bind("ctc_loss", _TRANSCRIPTS),
    "_ctc_loss_backward": bind("ctc_loss", f"grad {_TRANSCRIPTS}", backward=True),
}
