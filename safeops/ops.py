"""Ops that run on the host, whatever the framework and the device of their input."""

import math as _math
import typing as _typing

import numpy as _np

from safeops import _backends, _nms
from safeops._core import catalog as _catalog
from safeops._core import errors as _errors
from safeops._core.checks import messages as _messages
from safeops._core.checks import rules as _rules
from safeops._core.checks import violations as _violations
from safeops._core.evidence import refusals as _refusals
from safeops._core.runtime import ending as _ending
from safeops._core.runtime import location as _location
from safeops._core.runtime.state import state as _state
from safeops._nms import shortcut as _shortcut

__all__ = ["batched_nms", "nms"]


def nms(boxes: _typing.Any, scores: _typing.Any, iou_threshold: float) -> _typing.Any:
    """Non-maximum suppression, with the results of torchvision's CPU kernel.

    Going from the highest score down, a box is kept unless its IoU with a kept one is above `iou_threshold`.
    `boxes` holds N rows of x1, y1, x2, y2, and `scores` N values; each may be a NumPy array, a list, or a
    PyTorch, MindSpore or Paddle tensor. NaN in either gives a `SafeOpsWarning`.

    Returns the int64 indices of the kept boxes by descending score, as the same kind of tensor as `boxes` and
    on its device. A list gives a NumPy array.
    """
    kept = _shortcut.keep(boxes, scores, _shortcut.ONE_CLASS, iou_threshold)
    return _suppress("nms", boxes, scores, None, iou_threshold) if kept is None else kept


def batched_nms(boxes: _typing.Any, scores: _typing.Any, idxs: _typing.Any, iou_threshold: float) -> _typing.Any:
    """Like `nms`, but a box suppresses only those of its own class. `idxs` holds N whole-number class ids."""
    kept = _shortcut.keep(boxes, scores, idxs, iou_threshold)
    return _suppress("batched_nms", boxes, scores, idxs, iou_threshold) if kept is None else kept


def _suppress(op: str, boxes: _typing.Any, scores: _typing.Any, idxs: _typing.Any, iou_threshold: float) -> _typing.Any:
    backend = _backends.backend_of(boxes)
    corners = backend.to_numpy(boxes) if backend else _from_sequence(op, "boxes", boxes)
    if corners.shape == (0,):  # an empty list of boxes has no second dimension
        corners = corners.reshape(0, 4)
    if corners.ndim != 2 or corners.shape[1] != 4:
        hint = "; call it once for each image" if corners.ndim == 3 and corners.shape[2] == 4 else ""
        raise _refusal(op, "boxes", f"must have shape (N, 4), not {corners.shape}{hint}")
    ranks = _one_per_box(op, "scores", scores, len(corners))
    classes = _class_ids(op, _one_per_box(op, "idxs", idxs, len(corners))) if op == "batched_nms" else None
    try:
        threshold = float(iou_threshold)
    except (TypeError, ValueError, RuntimeError):
        raise _refusal(op, "iou_threshold", f"must be a number, not {iou_threshold!r}") from None

    for argument, given, values in ("boxes", boxes, corners), ("scores", scores, ranks):
        # argmax finds a NaN if there is one, and costs a fraction of isnan(...).any() on small arrays.
        if values.size and _math.isnan(values.item(values.argmax())):
            _warn_of_nan(op, given, _rules.box(values, argument))
    kept = _nms.keep(corners, ranks, threshold, classes)
    return backend.from_numpy(kept, boxes) if backend else kept


def _from_sequence(op: str, argument: str, given: _typing.Any) -> _np.ndarray:
    try:
        values = _np.asarray(given)
    except ValueError:
        raise _refusal(op, argument, "has rows of different lengths") from None
    if values.dtype.kind not in "biuf":
        found = values.dtype if values.ndim else type(given).__name__
        raise _refusal(op, argument, f"must hold real numbers, not {found}")
    return values


def _one_per_box(op: str, argument: str, given: _typing.Any, count: int) -> _np.ndarray:
    backend = _backends.backend_of(given)
    values = backend.to_numpy(given) if backend else _from_sequence(op, argument, given)
    if values.shape != (count,):
        raise _refusal(op, argument, f"must have shape ({count},), one value for each box, not {values.shape}")
    return values


def _class_ids(op: str, ids: _np.ndarray) -> _np.ndarray:
    """Detectors often keep the class in a column of floats, beside the box."""
    if ids.dtype.kind != "f":
        return ids
    whole = (ids == _np.floor(ids)) & (_np.abs(ids) < _np.float32(2**63))
    if not whole.all():
        first = whole.argmin()
        raise _refusal(op, "idxs", f"must hold whole-number class ids, but idxs[{first}] is {ids[first]!s}")
    return ids.astype(_np.int64)


def _refusal(op: str, argument: str, problem: str) -> _errors.BadValueError:
    where = str(_location.locate().user)
    return _errors.BadValueError(f"{op}: {argument} {problem}", op=op, argument=argument, where=where)


def _warn_of_nan(op: str, given: _typing.Any, bound: _rules.Bound) -> None:
    scope = _state.current()
    if scope is not None and scope.policy.disables(_catalog.names_of(op)):
        return
    backend, violation = _backends.backend_of(given), _violations.find(bound.rule, bound.values)
    if violation is not None:
        device = backend.device(given) if backend else "cpu"
        _ending.watch()  # nothing else may have enabled safeops
        _refusals.record(_messages.Site(op, device, _location.locate()), violation)
