"""Guards for the ops that take counts, segments, or places in a result whose size is stated."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from paddle import Tensor

from safeops._backends.paddle.adapter import BACKEND
from safeops._backends.paddle.tensors import INDEX_TYPES
from safeops._core.checks import rules
from safeops._core.checks.guards import Guard
from safeops._core.checks.rules import Bound


def _holds_integers(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in INDEX_TYPES and 0 not in value.shape


def _array(value: Any) -> Any:
    """For rules that raise at once, and so would wait for the values anyway."""
    return BACKEND.to_numpy(value) if isinstance(value, Tensor) else np.asarray(value)


def _steps(values: Any) -> Any:
    return np.diff(values, prepend=values[..., :1])


def _counts(values: Tensor, argument: str, size: int | None) -> list[Bound]:
    """These decide shapes, or which image a box belongs to."""
    if not _holds_integers(values):
        return []
    found = rules.counts(_array(values).reshape(-1), argument, size)
    return rules.at_once(bound._replace(values=np.asarray(bound.values)) for bound in found)


def _repeats(x: Tensor, repeats: Tensor, axis: int, output_size: int = -1) -> list[Bound]:
    return _counts(repeats, "repeats", output_size if output_size > 0 else None)


def _boxes(x: Tensor, boxes: Tensor, boxes_num: Tensor, *_: Any) -> list[Bound]:
    return _counts(boxes_num, "boxes_num", boxes.shape[0]) if boxes.shape[0] else []


def _unpooled(x: Tensor, indices: Tensor, kernel: Any, stride: Any, padding: Any, size: Any, *_: Any) -> list[Bound]:
    plane = math.prod(int(length) for length in list(size)[2 - len(x.shape) :])
    return [rules.index(indices, "indices", plane, negative=False)] if _holds_integers(indices) else []


def _segments(data: Tensor, segment_ids: Tensor, *_: Any) -> list[Bound]:
    if not _holds_integers(segment_ids):
        return []
    ids = _array(segment_ids).reshape(-1)
    return rules.at_once(rules.boundaries(ids, _steps(ids), "segment_ids", math.inf))


def _coordinates(indices: Any, values: Any, shape: Any = None, *_: Any, **__: Any) -> list[Bound]:
    rows = _array(indices)
    if rows.ndim != 2 or rows.dtype.kind != "i":
        return []
    sizes = [math.inf] * len(rows) if shape is None else [int(size) for size in shape]
    return rules.at_once(
        rules.index(row, f"indices[{dim}]", size, negative=False, dim=dim)  # type: ignore[arg-type]
        for dim, (row, size) in enumerate(zip(rows, sizes))
    )


def _rows(crows: Any, cols: Any, values: Any, shape: Any = None, *_: Any, **__: Any) -> list[Bound]:
    pointers, columns = _array(crows), _array(cols)
    if shape is None or len(shape) not in (2, 3) or pointers.size != math.prod(shape[:-2]) * (shape[-2] + 1):
        return []
    found = [rules.index(columns, "cols", int(shape[-1]), negative=False)]
    if len(shape) == 2:
        found += rules.pointers(pointers, _steps(pointers), "crows", columns.size)
    else:  # the matrices of a batch follow one another, and each has its own count
        pointers = pointers.reshape(shape[0], -1)
        found += rules.pointers(pointers, _steps(pointers), "crows", columns.size)[:-1]
        found.append(rules.total(np.asarray(pointers[:, -1].sum()), crows, "the last crows", columns.size))
    return rules.at_once(found)


GUARDS = {
    "repeat_interleave_with_tensor_index": Guard("repeat_interleave", _repeats),
    "unpool unpool3d": Guard("max_unpool", _unpooled),
    "segment_pool": Guard("segment_reduce", _segments),
    "roi_align": Guard("roi_align", _boxes),
    "roi_pool": Guard("roi_pool", _boxes),
    "psroi_pool": Guard("ps_roi_pool", _boxes),
}
FUNCTIONS = {
    "sparse.sparse_coo_tensor": Guard("sparse_coo_tensor", _coordinates),
    "sparse.sparse_csr_tensor": Guard("sparse_compressed_tensor", _rows),
}
