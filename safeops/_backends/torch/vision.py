"""Guards for torchvision: NMS, and the roi ops, whose kernels trust their batch index."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor

from safeops._backends import attempt
from safeops._backends.torch import mechanism
from safeops._backends.torch.adapter import BACKEND, device_types
from safeops._backends.torch.host import Call
from safeops._core import pipeline, rules
from safeops._core.guards import Adapted, Guard
from safeops._core.rules import Bound

_HALVES = (torch.float16, torch.bfloat16)


def _rois(images: Tensor, rois: Tensor, *_: Any) -> list[Bound]:
    return [rules.batch_index(rois, "boxes", images.shape[0])] if rois.shape[1:] == (5,) else []


def _rois_backward(batch_size_at: int) -> Callable[..., list[Bound]]:
    return lambda *args: [rules.batch_index(args[1], "boxes", args[batch_size_at])]


def _detections(boxes: Tensor, scores: Tensor, *_: Any) -> list[Bound]:
    return [rules.box(boxes, "boxes"), rules.box(scores, "scores")]


def _in_float32(boxes: Tensor, scores: Tensor, *rest: Any) -> Adapted | None:
    """A half-precision area overflows at 256 by 256 pixels, and the CPU has no half kernel at all."""
    if boxes.dtype not in _HALVES and scores.dtype not in _HALVES:
        return None
    wide = torch.float64 if boxes.dtype == torch.float64 else torch.float32
    return Adapted((boxes.to(wide), scores.to(wide), *rest), "rewrite", "half precision is computed in float32")


def _host_nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    from safeops import _nms

    well_formed = scores.dim() == 1 and boxes.shape == (len(scores), 4) and boxes.dtype == scores.dtype
    if not well_formed or not boxes.is_floating_point():
        return torch.ops.torchvision.nms(boxes, scores, iou_threshold)  # for its own error
    return torch.from_numpy(_nms.keep(BACKEND.to_numpy(boxes), BACKEND.to_numpy(scores), iou_threshold))


GUARDS = {
    "torchvision::nms": Guard("nms", _detections, adapt=_in_float32, host=_host_nms),
    "torchvision::roi_align": Guard("roi_align", _rois),
    "torchvision::roi_pool": Guard("roi_pool", _rois),
    "torchvision::ps_roi_align": Guard("ps_roi_align", _rois),
    "torchvision::ps_roi_pool": Guard("ps_roi_pool", _rois),
    "torchvision::_roi_align_backward": Guard("roi_align", _rois_backward(5), backward=True),
    "torchvision::_roi_pool_backward": Guard("roi_pool", _rois_backward(6), backward=True),
    "torchvision::_ps_roi_align_backward": Guard("ps_roi_align", _rois_backward(7), backward=True),
    "torchvision::_ps_roi_pool_backward": Guard("ps_roi_pool", _rois_backward(6), backward=True),
}
_BATCHED = Guard("batched_nms", _detections, adapt=_in_float32)


def _guard_batched(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    launch = Call.of_function(original)

    @functools.wraps(original)
    def batched(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
        args = (boxes, scores, idxs, iou_threshold)
        if BACKEND.is_tracing() or not all(BACKEND.is_tensor(x) and BACKEND.has_values(x) for x in args[:3]):
            return original(*args)
        return pipeline.run(BACKEND, _BATCHED, device_types(args), launch, args, {})

    return BACKEND.decorate(original, batched, None)


def install() -> None:
    from torchvision.ops import boxes

    mechanism.install(GUARDS)
    with attempt("torch", [_BATCHED.op]):
        # `batched_nms` shifts each class's boxes before it calls `nms`, which overflows half precision. It looks
        # these two up at each call (torchvision 0.9 and later), so patching them reaches earlier imports of it too.
        for name in ("_batched_nms_coordinate_trick", "_batched_nms_vanilla"):
            setattr(boxes, name, _guard_batched(getattr(boxes, name)))
