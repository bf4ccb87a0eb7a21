"""Making sparse tensors. Their kernels trust the indices, so those are checked when a tensor is made.

A sparse tensor shares the memory of its indices and may be kept for good, so no mode may replace them and wait.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from safeops._core.catalog import describe
from safeops._core.checks import rules
from safeops._core.checks.declarations import Check, number
from safeops._core.checks.rules import Bound
from safeops._core.checks.tensors import Tensors
from safeops._ops.indexing import coordinates_in_shape
from safeops._ops.samples import CLASSES, Array, Bad, OpSample, SampleDraw, np


def _rows_of_indices(tensors: Tensors, argument: str, indices: Any, shape: Any) -> list[Bound]:
    """Row `k` selects along dimension `k`. With no shape, the framework finds one that fits."""
    if len(indices.shape) != 2 or not tensors.is_integer(indices) or tensors.is_empty(indices):
        return []
    sizes = [math.inf] * indices.shape[0] if shape is None else [tensors.whole(size) for size in shape]
    return [
        rules.index(indices[dim], f"{argument}[{dim}]", size, negative=False, dim=dim)
        for dim, size in zip(range(indices.shape[0]), sizes)
    ]


def _pointers(tensors: Tensors, argument: str, pointers: Any, indices: Any) -> list[Bound]:
    values = tensors.operand(pointers)
    return rules.pointers(values, tensors.steps(values), argument, indices.shape[-1])


def _entries(compressed: bool, draw: SampleDraw) -> OpSample:
    """The entries of a matrix: their rows or the pointers to those, their columns and their values. Then its shape."""
    shape = (4 * draw.copies, CLASSES)
    rows, columns = np.nonzero(draw.random.rand(*shape) < 0.5)

    def answer(_: Array, __: Array, values: Array) -> Array:
        dense = np.zeros(shape)
        dense[rows, columns] = values
        return dense

    first = np.searchsorted(rows, np.arange(shape[0] + 1)) if compressed else rows
    inputs = (first.astype(np.int64), columns.astype(np.int64), draw.values(len(rows), odd=True))
    return OpSample(inputs, answer, Bad(1, CLASSES), (2,), (), constants=(shape,))


describe(
    "sparse_coo_tensor",
    _rows_of_indices,
    coordinates_in_shape,
    hint="Indices count from 0 within the stated size. After slicing, subtract where the slice starts.",
    samples={"coordinates": functools.partial(_entries, False)},
)
describe(
    "sparse_compressed_tensor",
    _pointers,
    Check("index", "indices", number("columns")),
    hint="Pointers rise from 0 to the number of values, and indices stay within the size.",
    samples={"rows": functools.partial(_entries, True)},
)
