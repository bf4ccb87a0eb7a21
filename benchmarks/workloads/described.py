"""A case for each op that has a check: the probe's first call of it, on its description's sample at each size."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.workloads import NMS_SIZES, SIZES, Case
from safeops._core import catalog
from safeops._doctor.probe import cases
from safeops._doctor.probe.kit import Kit, Row
from safeops._ops.samples import OpSample, SampleDraw


def _assertion(sample: OpSample, tensors: Sequence[Any]) -> Callable[[], object]:
    """What a careful user would assert of the argument that can be bad."""
    position = sample.bad.argument
    if position >= len(tensors):
        return lambda: sample.constants[position - len(tensors)] != sample.bad.value
    array, tensor = sample.inputs[position], tensors[position]
    if array.dtype == bool:
        return functools.partial(lambda most: tensor.sum() <= most, int(array.sum()))
    low, high = int(np.floor(array.min())), int(np.ceil(array.max()))
    return lambda: bool(tensor.min() >= low and tensor.max() <= high)


def _rows(kit: Kit, kind: str) -> list[Row]:
    first: dict[str, Row] = {}
    for row in kit.rows:
        if row.suits(kind) and row.drawn(SampleDraw()).bad is not None:
            first.setdefault(row.op, row)
    return list(first.values())


def guarded(kit: Kit, device: str, without: Sequence[str] = ()) -> Iterator[Case]:
    """`without` are the ops that this device has no kernel for."""
    kind, _, number = device.partition(":")
    kit.select(kind, int(number) if number else None)
    for sizes in zip(SIZES, NMS_SIZES):
        for row in _rows(kit, kind):
            if row.op not in without:
                size = sizes["nms" in catalog.names_of(row.op)]
                case = cases.usual_case(row, SampleDraw(size=size))
                tensors = case.tensors(kit)
                yield Case(row.op, cases.prepared(kit, case, tensors), _assertion(case.sample, tensors), size)
