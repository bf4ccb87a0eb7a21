"""torchvision's NMS, and its roi ops, whose kernels trust their batch index."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor

from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.intercept import mechanism
from safeops._backends.torch.remedies.host import Launcher, device_types
from safeops._core.checks.bindings import bind
from safeops._core.checks.guards import Adaptation, Adapted, Guard, Sign
from safeops._core.runtime import pipeline
from safeops._core.runtime.installation import attempt

_HALVES = (torch.float16, torch.bfloat16)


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


def _rois_backward(op: str, between: str) -> Guard:
    return bind(op, f"grad boxes:rois {between} batch_size", backward=True)


_WIDEN = Adaptation(Sign.HALF_PRECISION, _in_float32)

GUARDS = {
    "torchvision::nms": bind("nms", "boxes scores", adapt=_WIDEN, host=_host_nms),
    "torchvision::roi_align": bind("roi_align", "images boxes:rois"),
    "torchvision::roi_pool": bind("roi_pool", "images boxes:rois"),
    "torchvision::ps_roi_align": bind("ps_roi_align", "images boxes:rois"),
    "torchvision::ps_roi_pool": bind("ps_roi_pool", "images boxes:rois"),
    "torchvision::_roi_align_backward": _rois_backward("roi_align", "scale height width"),
    "torchvision::_roi_pool_backward": _rois_backward("roi_pool", "argmax scale height width"),
    "torchvision::_ps_roi_align_backward": _rois_backward("ps_roi_align", "channels scale height width ratio"),
    "torchvision::_ps_roi_pool_backward": _rois_backward("ps_roi_pool", "channels scale height width"),
}
# `batched_nms` shifts each class's boxes before it calls `nms`, which overflows half precision. It looks these two up
# at each call (torchvision 0.9 and later), so patching them reaches earlier imports of it too.
_BATCHED = bind("batched_nms", "boxes scores", adapt=_WIDEN)
FUNCTIONS = dict.fromkeys(("_batched_nms_coordinate_trick", "_batched_nms_vanilla"), _BATCHED)


def _guard_batched(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    launch = Launcher.of_function(original)

    @functools.wraps(original)
    def batched(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
        args = (boxes, scores, idxs, iou_threshold)
        if BACKEND.is_tracing() or not all(BACKEND.is_tensor(x) and BACKEND.has_values(x) for x in args[:3]):
            return original(*args)
        return pipeline.run(BACKEND, _BATCHED, device_types(args), launch, args, {})

    return BACKEND.decorate(original, batched)


def install() -> None:
    from torchvision.ops import boxes

    mechanism.install(GUARDS)
    with attempt("torch", [_BATCHED.op]):
        for name in FUNCTIONS:
            setattr(boxes, name, _guard_batched(getattr(boxes, name)))
