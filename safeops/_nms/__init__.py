"""Non-maximum suppression on the host, with the results of torchvision's CPU kernel.

The C kernel is an optional extension; `sweep` gives the same answer without it.
"""

from __future__ import annotations

import numpy as np

from safeops._nms import sweep

try:
    import safeops._nms._kernel as _kernel
except ModuleNotFoundError:
    _why_no_kernel = "the C kernel was not built; reinstall safeops with a C compiler and Python's headers"
except ImportError as error:
    _why_no_kernel = f"the C kernel does not load: {' '.join(str(error).split())}"
else:
    _why_no_kernel = ""

_FLOAT32, _FLOAT64, _INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)


def keep(boxes: np.ndarray, scores: np.ndarray, iou_threshold: float, classes: np.ndarray | None = None) -> np.ndarray:
    """The int64 indices of the boxes that survive, by descending score.

    Takes boxes of shape (N, 4), and scores and integer classes of shape (N,); the caller checks that.
    """
    if boxes.dtype != _FLOAT32:
        is_narrow = boxes.dtype.kind == "f" and boxes.dtype.itemsize <= 4
        boxes = boxes.astype(_FLOAT32 if is_narrow else _FLOAT64, copy=False)
    scores, threshold = scores.astype(_FLOAT64), float(iou_threshold)
    # Below 0, boxes that do not even touch suppress each other, which the kernel's grid cannot find.
    if _why_no_kernel or threshold < 0:
        return sweep.keep(boxes, scores, threshold, classes)
    ids = b"" if classes is None else classes.astype(_INT64, copy=False).tobytes()
    return np.frombuffer(_kernel.keep(boxes.tobytes(), scores.tobytes(), threshold, ids), _INT64)


def implementation() -> str:
    """One line that says which code runs NMS."""
    return f"NumPy ({_why_no_kernel})" if _why_no_kernel else f"C kernel ({_kernel.SIMD})"
