"""A case is one call on one variant of its problem. Running it says how the result differs from the known answer."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from safeops._core.debug import agreement
from safeops._doctor.probe.kit import Kit, Row, Variant
from safeops._doctor.probe.problems import PROBLEMS, Array, Draw, Problem

_STEP = 2.0**-10  # of finite differences, in float64
_VARIANTS = (
    *map(Variant, ("plain", "duplicates", "empty", "large")),
    Variant(strided=True),
    *(Variant("duplicates", dtype) for dtype in ("float16", "bfloat16", "float64", "int64", "bool")),
    Variant("duplicates", indices="int32"),
    Variant(backward=True),
    Variant("duplicates", backward=True),
    Variant(dtype="float16", backward=True),
)


class Case(NamedTuple):
    row: Row
    variant: Variant
    problem: Problem

    def __str__(self) -> str:
        return f"{self.row.label} ({self.variant})"

    def dtypes(self) -> list[str]:
        others = ["bool" if array.dtype == bool else self.variant.indices for array in self.problem.inputs]
        return [self.variant.dtype if at in self.problem.values else other for at, other in enumerate(others)]


def cases_of(kit: Kit, row: Row) -> Iterator[Case]:
    """Each variant that makes sense for the row's problem, and gives input that no earlier one did."""
    seen = set()
    for variant in _VARIANTS:
        problem = PROBLEMS[row.problem](Draw(variant.shape))
        fits = any(kind in variant.dtype for kind in problem.dtypes)
        if not fits or (variant.backward and not problem.differentiable) or kit.avoids(row, variant):
            continue
        case = Case(row, variant, problem)
        content = hashlib.sha256(b"".join(array.tobytes() for array in problem.inputs)).digest()
        key = (content, *case.dtypes(), variant.strided, variant.backward)
        if key not in seen:
            seen.add(key)
            yield case


def run(kit: Kit, case: Case) -> str | None:
    """Make the call on the kit's device, and say what is wrong with its result, if anything."""
    problem, variant = case.problem, case.variant
    arrays = list(problem.inputs)
    if variant.dtype == "bool":
        for position in problem.values:
            arrays[position] = (arrays[position] > 0).astype(np.float64)
    tensors = [_tensor(kit, array, dtype, variant.strided) for array, dtype in zip(arrays, case.dtypes())]
    answer = np.asarray(problem.answer(*arrays))
    if not variant.backward:
        return _difference(kit.backend.to_numpy(case.row.call(*tensors)), answer, variant.dtype)

    def function(*variables: Any) -> Any:
        chosen = dict(zip(problem.differentiable, variables))
        return case.row.call(*[chosen.get(position, tensor) for position, tensor in enumerate(tensors)])

    weights = (1.0 + np.arange(answer.size) % 5).reshape(answer.shape)
    variables = [tensors[position] for position in problem.differentiable]
    gradients = kit.gradients(function, variables, kit.tensor(weights, variant.dtype))
    for position, gradient in zip(problem.differentiable, gradients):
        expected = _gradient(problem, position, weights)
        difference = _difference(kit.backend.to_numpy(gradient), expected, variant.dtype)
        if difference is not None:
            return f"in the gradient of argument {position}, {difference}"
    return None


def _tensor(kit: Kit, array: Array, dtype: str, strided: bool) -> Any:
    if not strided:
        return kit.tensor(array, dtype)
    # A kernel that ignores strides reads the neighbours, which are wrong yet valid.
    return kit.tensor(np.stack([array, array[::-1]], -1), dtype)[..., 0]


def _gradient(problem: Problem, position: int, weights: Array) -> Array:
    """By central differences of the known answer, so that it owes nothing to any framework."""
    arrays = list(problem.inputs)
    centre = arrays[position]

    def total(place: tuple[int, ...], step: float) -> float:
        arrays[position] = centre.copy()
        arrays[position][place] += step
        return float((problem.answer(*arrays) * weights).sum())

    slopes = [(total(place, _STEP) - total(place, -_STEP)) / (2 * _STEP) for place in np.ndindex(centre.shape)]
    return np.reshape(slopes, centre.shape)


def _difference(found: Array, expected: Array, dtype: str) -> str | None:
    if found.shape != expected.shape:
        # Frameworks disagree on the shape of nothing.
        return agreement.describe(found, expected) if found.size or expected.size else None
    if found.dtype.kind == "f":
        tolerance = max(2e-3, 8 * agreement.epsilon(dtype))
        differs = ~np.isclose(found.astype(np.float64), expected, tolerance, tolerance)
    else:
        differs = found != expected.astype(found.dtype)
    return agreement.describe(found, expected.astype(found.dtype), differs) if differs.any() else None
