"""The usual call, straight to the kernel: torch's float32 tensors on the host, well formed and free of NaN.

On a hundred boxes the general path in `safeops.ops` spends longer on conversions and checks than the kernel takes.
Whatever that path would convert, refuse or warn of is left to it.
"""

from __future__ import annotations

import sys
from typing import Any

from safeops import _nms

ONE_CLASS = object()
"""The `idxs` of plain NMS. None would not do, since a user may pass it by mistake."""


def keep(boxes: Any, scores: Any, idxs: Any, threshold: Any) -> Any:
    """The kept indices as a tensor, or None if this is not the usual call."""
    torch: Any = sys.modules.get("torch")
    tensor = getattr(torch, "Tensor", None)
    if type(boxes) is not tensor or type(scores) is not tensor or type(threshold) is not float:
        return None
    if boxes.dtype is not torch.float32 or scores.dtype is not torch.float32 or threshold < 0 or _nms._why_no_kernel:
        return None
    # The host is device -1. Asking costs far less than the error that `numpy` would raise.
    if boxes.get_device() >= 0 or boxes.requires_grad:
        return None
    if idxs is not ONE_CLASS and (type(idxs) is not tensor or idxs.dtype is not torch.int64):
        return None
    try:
        corners, ranks, classes = boxes.numpy(), scores.numpy(), None if idxs is ONE_CLASS else idxs.numpy()
    except (RuntimeError, TypeError):  # such as a sparse tensor, or scores that are on a device
        return None
    count = ranks.size
    if not count or corners.shape != (count, 4) or ranks.ndim != 1:
        return None
    if classes is not None and classes.shape != (count,):
        return None
    ids = b"" if classes is None else classes.tobytes()
    kept = _nms._kernel.keep_floats(corners.tobytes(), ranks.tobytes(), threshold, ids)
    return None if kept is None else torch.frombuffer(kept, dtype=torch.int64)
