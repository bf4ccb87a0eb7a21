"""Guards for the ops that Paddle builds in Python, so that errors and settings use the name that the user called."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor

from safeops._backends.paddle.ops import negatives
from safeops._backends.paddle.tensors import INDEX_TYPES
from safeops._core.checks import rules
from safeops._core.checks.declarations import Check, Checks, along
from safeops._core.checks.guards import Guard
from safeops._core.checks.rules import Bound


def _take(x: Tensor, index: Tensor, mode: str = "raise", name: Any = None) -> list[Bound]:
    """The other modes bring every index into range."""
    if mode != "raise" or index.dtype not in INDEX_TYPES:
        return []
    return [rules.index(index, "index", math.prod(x.shape), negative=True)]


def _masked_scatter(x: Tensor, mask: Tensor, value: Tensor, name: Any = None) -> list[Bound]:
    spread, available = math.prod(paddle.broadcast_shape(x.shape, mask.shape)), math.prod(value.shape)
    if spread <= available or mask.dtype != paddle.bool:
        return []
    return [rules.mask_count(mask.astype("int64").sum() * (spread // math.prod(mask.shape)), mask, "mask", available)]


def _label_lists(input: Tensor, label: Tensor, *_: Any, **__: Any) -> list[Bound]:
    return [rules.label_lists(label, "label", input.shape[-1])] if label.dtype in INDEX_TYPES else []


_FILL = Checks("x index axis", Check("index", "index", along("x", "axis"), negative=True))
_REDUCE = Checks(
    "input dim index",
    Check("index", "index", along("input", "dim"), negative=lambda x: negatives.wraps("put_along_axis", x)),
)
_MARGINS = Checks("input label", Check("label", "label", along("input", 1)))

FUNCTIONS = {
    "take": Guard("take", _take),
    "index_fill index_fill_": Guard("index_fill", _FILL),
    "masked_scatter masked_scatter_": Guard("masked_scatter", _masked_scatter),
    "scatter_reduce": Guard("scatter_reduce", _REDUCE),
    "nn.functional.multi_margin_loss": Guard("multi_margin_loss", _MARGINS),
    "nn.functional.multi_label_margin_loss": Guard("multilabel_margin_loss", _label_lists),
}
