"""The ops whose input is more than an index: chances, counts, boxes, segments and sparse tensors."""

from __future__ import annotations

import math
from typing import Any

from safeops._backends.mindspore.adapter import BACKEND
from safeops._core.checks.bindings import Arguments, bind


def _last(value: Any, dims: int) -> tuple[int, ...]:
    """A pool's setting, which may be one number for all dimensions, or begin with the batch's and the channels'."""
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * dims if len(values) == 1 else values[-dims:]


def _plane(x: Any, kernel: Any, stride: Any, padding: Any, size: Any) -> int:
    """How many elements one plane of an unpooled result has."""
    dims = 3 if len(x.shape) == 5 else 2
    kernel, stride, padding = (_last(value, dims) for value in (kernel, stride or kernel, padding))
    stride = stride if any(stride) else kernel
    usual = [(n - 1) * s - 2 * p + k for n, k, s, p in zip(x.shape[-dims:], kernel, stride, padding)]
    return math.prod(_last(size, dims) if size else usual)


def _plane_by_attributes(given: Arguments) -> int:
    pool = given["self"]
    return _plane(given["x"], pool.ksize, pool.strides, pool.pads, pool.output_shape)


def _plane_by_arguments(given: Arguments) -> int:
    return _plane(*(given[name] for name in ("input", "kernel_size", "stride", "padding", "output_size")))


def _has_channels_first(given: Arguments) -> bool:
    return not given["self"].init_attrs.get("data_format", "NC").endswith("HWC")


def is_made_of_values(_: Any, *args: Any, **named: Any) -> bool:
    """A sparse tensor can also be a copy of another, or a placeholder."""
    first = args[0] if args else named.get("indptr", named.get("indices"))
    shaped = len(args) > 2 or "shape" in named
    return shaped and BACKEND.holds_integers(first) and BACKEND.has_values(first)


_MASKED = "input:target mask source"
_AVAILABLE = {"available": lambda given: given["source"].size}
_REPEATS = "input:source repeats dim=None output_size:size=None"

PRIMITIVES = {
    "Multinomial MultinomialExt": bind("multinomial", "self input:weights"),
    "Bernoulli InplaceBernoulliTensor": bind("bernoulli", "self input p:chances"),
    "BernoulliExt": bind("bernoulli", "self input:chances"),
    "RandomPoisson Poisson": bind("poisson", "self shape rate:rates"),
    "NormalFloatTensor NormalTensorTensor": bind("normal", "self mean std"),
    "MaskedScatter": bind("masked_scatter", f"self {_MASKED}", supply=_AVAILABLE),
    "InplaceMaskedScatter": bind("masked_scatter", f"self {_MASKED}", supply=_AVAILABLE, writes=True),
    "RepeatInterleaveTensor": bind("repeat_interleave", f"self {_REPEATS}", at_once=True),
    "MaxUnpool2D MaxUnpool3D": bind(
        "max_unpool", "self x indices", supply={"plane": _plane_by_attributes}, when=_has_channels_first
    ),
    "MaxUnpool2DExt": bind(
        "max_unpool",
        "self input indices kernel_size stride=None padding=0 output_size=None",
        supply={"plane": _plane_by_arguments},
    ),
    "MultiMarginLoss": bind("multi_margin_loss", "self x:scores target:labels"),
    "MultilabelMarginLoss": bind("multilabel_margin_loss", "self x:scores target:labels"),
    "CTCLossV2": bind("ctc_loss", "self log_probs:scores targets:labels frames lengths"),
    "ROIAlign": bind("roi_align", "self features:images rois"),
    "PSROIPooling": bind("ps_roi_pool", "self features:images rois:stacked_rois"),
    "SegmentSum SegmentMean SegmentMax SegmentMin SegmentProd": bind("segment_reduce", "self x segment_ids"),
}
METHODS = {
    "masked_scatter": bind("masked_scatter", _MASKED, supply=_AVAILABLE),
    "masked_scatter_": bind("masked_scatter", _MASKED, supply=_AVAILABLE, writes=True),
    "repeat_interleave": bind("repeat_interleave", _REPEATS, at_once=True),
}
FUNCTIONS = {
    "mint:repeat_interleave": METHODS["repeat_interleave"],
    "ops:multinomial": bind("multinomial", "input:weights"),  # without replacement, it is built from other ops
}
SPARSE = {
    "common:COOTensor.__init__": bind("sparse_coo_tensor", "self indices:coordinates values shape", at_once=True),
    "common:CSRTensor.__init__": bind(
        "sparse_compressed_tensor",
        "self indptr:pointers indices values shape",
        supply={"columns": lambda given: given["shape"][1]},
        at_once=True,
    ),
}
