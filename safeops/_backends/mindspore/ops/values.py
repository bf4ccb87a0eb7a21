"""Guards for the ops whose input is more than an index: chances, counts, boxes, segments and sparse tensors.

Every check is read on the host, so what a rule derives is worked out there too.
"""

from __future__ import annotations

import math
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from safeops._backends.mindspore.adapter import BACKEND, FLOATS, INTEGERS
from safeops._backends.mindspore.intercept import eager
from safeops._core.checks import rules
from safeops._core.checks.guards import Guard
from safeops._core.checks.rules import Bound
from safeops._core.runtime.installation import attempt

_array = BACKEND.to_numpy


def _holds(value: Any, dtypes: frozenset[Any]) -> bool:
    return isinstance(value, Tensor) and value.dtype in dtypes and 0 not in value.shape


def _steps(values: Any) -> Any:
    return np.diff(values, prepend=values[..., :1])


def _of(source: Any, bounds: list[Bound]) -> list[Bound]:
    """Bounds that were found on a copy of `source`."""
    return [bound._replace(source=source) for bound in bounds]


def _one(rule: Callable[[Any, str], Bound], position: int, argument: str) -> Callable[..., list[Bound]]:
    def bounds(_: Any, *args: Any, **named: Any) -> list[Bound]:
        value = args[position] if position < len(args) else named[argument]
        return [rule(value, argument)] if _holds(value, FLOATS | INTEGERS) else []

    return bounds


def _weights(input: Any, *_: Any, **__: Any) -> list[Bound]:
    return _of(input, rules.weights(_array(input), "input")) if _holds(input, FLOATS) and input.shape else []


def _masked_scatter(input: Any, mask: Any, source: Any) -> list[Bound]:
    shape = np.broadcast_shapes(input.shape, mask.shape)
    if math.prod(shape) <= source.size or mask.dtype != ms.bool_:
        return []
    return [rules.mask_count(np.broadcast_to(_array(mask), shape).sum(), mask, "mask", source.size)]


def _repeats(input: Any, repeats: Any, dim: Any = None, output_size: Any = None) -> list[Bound]:
    if not _holds(repeats, INTEGERS):
        return []
    counts = _array(repeats).reshape(-1)
    if counts.size == 1:  # it stands for all
        counts = np.broadcast_to(counts, input.size if dim is None else input.shape[dim])
    return rules.at_once(rules.counts(counts, "repeats", output_size))


def _last(value: Any, dims: int) -> tuple[int, ...]:
    """A pool's setting, which may be one number for all dimensions, or begin with the batch's and the channels'."""
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * dims if len(values) == 1 else values[-dims:]


def _unpooled(x: Any, indices: Any, kernel: Any, stride: Any, padding: Any, size: Any) -> list[Bound]:
    dims = 3 if len(x.shape) == 5 else 2
    kernel, stride, padding = (_last(value, dims) for value in (kernel, stride or kernel, padding))
    stride = stride if any(stride) else kernel
    usual = [(n - 1) * s - 2 * p + k for n, k, s, p in zip(x.shape[-dims:], kernel, stride, padding)]
    plane = math.prod(_last(size, dims) if size else usual)
    return [rules.index(indices, "indices", plane, negative=False)] if _holds(indices, INTEGERS) else []


def _unpooled_by_attributes(primitive: Any, x: Any, indices: Any) -> list[Bound]:
    if primitive.init_attrs.get("data_format", "NC").endswith("DHWC" if len(x.shape) == 5 else "HWC"):
        return []
    return _unpooled(x, indices, primitive.ksize, primitive.strides, primitive.pads, primitive.output_shape)


def _unpooled_by_arguments(
    _: Any, input: Any, indices: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, output_size: Any = None
) -> list[Bound]:
    return _unpooled(input, indices, kernel_size, stride, padding, output_size)


def _margins(_: Any, x: Any, target: Any, *__: Any, **___: Any) -> list[Bound]:
    return [rules.label(target, "target", x.shape[-1])] if _holds(target, INTEGERS) else []


def _label_lists(_: Any, x: Any, target: Any) -> list[Bound]:
    return [rules.label_lists(target, "target", x.shape[-1])] if _holds(target, INTEGERS) else []


def _transcripts(_: Any, log_probs: Any, targets: Any, frames: Any, lengths: Any) -> list[Bound]:
    if not _holds(targets, INTEGERS) or len(targets.shape) != 2:
        return []
    ends = _array(lengths) if isinstance(lengths, Tensor) else np.asarray(lengths)
    used = _array(targets) * (np.arange(targets.shape[1]) < ends[:, None])  # padding is never read
    return [rules.label(used, "targets", log_probs.shape[-1], source=targets)]


def _rois(_: Any, features: Any, rois: Any) -> list[Bound]:
    return [rules.batch_index(_array(rois)[:, 0], rois, "rois", features.shape[0])]


def _stacked_rois(_: Any, features: Any, rois: Any) -> list[Bound]:
    """These have the shape (batch, 5, boxes)."""
    return rules.at_once([rules.batch_index(_array(rois)[:, :1], rois, "rois", features.shape[0], None)])


def _segments(_: Any, data: Any, segment_ids: Any) -> list[Bound]:
    if not _holds(segment_ids, INTEGERS):
        return []
    ids = _array(segment_ids).reshape(-1)
    return rules.at_once(rules.boundaries(ids, _steps(ids), "segment_ids", math.inf))


def _coordinates(_: Any, indices: Any = None, values: Any = None, shape: Any = None, *__: Any, **___: Any) -> Any:
    return rules.at_once(rules.coordinates(_array(indices), "indices", tuple(shape), negative=False))


def _rows(
    _: Any, indptr: Any = None, indices: Any = None, values: Any = None, shape: Any = None, *__: Any, **___: Any
) -> list[Bound]:
    pointers = _array(indptr)
    found = rules.pointers(pointers, _steps(pointers), "indptr", indices.size)
    return rules.at_once([*found, rules.index(indices, "indices", shape[1], negative=False)])


def _is_made_of_values(_: Any, *args: Any, **named: Any) -> bool:
    """A sparse tensor can also be a copy of another, or a placeholder."""
    first = args[0] if args else named.get("indptr", named.get("indices"))
    shaped = len(args) > 2 or "shape" in named
    return shaped and _holds(first, INTEGERS) and BACKEND.has_values(first)


def _primitive(op: str, bounds: Callable[..., list[Bound]]) -> Guard:
    return Guard(op, lambda _, *args, **kwargs: bounds(*args, **kwargs))


PRIMITIVES = {
    "Multinomial MultinomialExt": _primitive("multinomial", _weights),
    "Bernoulli InplaceBernoulliTensor": Guard("bernoulli", _one(rules.probability, 1, "p")),
    "BernoulliExt": Guard("bernoulli", _one(rules.probability, 0, "input")),
    "RandomPoisson Poisson": Guard("poisson", _one(rules.magnitude, 1, "rate")),
    "NormalFloatTensor NormalTensorTensor": Guard("normal", _one(rules.magnitude, 1, "std")),
    "MaskedScatter InplaceMaskedScatter": _primitive("masked_scatter", _masked_scatter),
    "RepeatInterleaveTensor": _primitive("repeat_interleave", _repeats),
    "MaxUnpool2D MaxUnpool3D": Guard("max_unpool", _unpooled_by_attributes),
    "MaxUnpool2DExt": Guard("max_unpool", _unpooled_by_arguments),
    "MultiMarginLoss": Guard("multi_margin_loss", _margins),
    "MultilabelMarginLoss": Guard("multilabel_margin_loss", _label_lists),
    "CTCLossV2": Guard("ctc_loss", _transcripts),
    "ROIAlign": Guard("roi_align", _rois),
    "PSROIPooling": Guard("ps_roi_pool", _stacked_rois),
    "SegmentSum SegmentMean SegmentMax SegmentMin SegmentProd": Guard("segment_reduce", _segments),
}
# Recent releases write these in C++, where they launch with no Python primitive.
METHODS = {
    "masked_scatter masked_scatter_": Guard("masked_scatter", _masked_scatter),
    "repeat_interleave": Guard("repeat_interleave", _repeats),
}
SPARSE = {
    ms.COOTensor: Guard("sparse_coo_tensor", _coordinates),
    ms.CSRTensor: Guard("sparse_compressed_tensor", _rows),
}


def install() -> None:
    eager.guard_primitives(PRIMITIVES)
    for names, guard in METHODS.items():
        for name in names.split():
            if hasattr(Tensor.__base__, name):
                with attempt("mindspore", [guard.op]):
                    eager.patch(Tensor, name, eager.guarding(guard))
    if hasattr(getattr(ms, "mint", None), "repeat_interleave"):
        with attempt("mindspore", ["repeat_interleave"]):
            eager.patch(ms.mint, "repeat_interleave", eager.guarding(METHODS["repeat_interleave"]))
    with attempt("mindspore", ["multinomial"]):  # without replacement, it is built from other ops
        eager.patch(ops, "multinomial", eager.guarding(Guard("multinomial", _weights)))
    for kind, guard in SPARSE.items():
        with attempt("mindspore", [guard.op]):
            eager.patch(kind, "__init__", eager.guarding(guard, _is_made_of_values))
