"""A case is one call on one variant of its sample. Running it says how the result differs from the known answer."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

import numpy as np

from safeops._causes.kernels import agreement
from safeops._doctor.probe.kit import Kit, Row, Variant
from safeops._ops.samples import Array, OpSample, SampleDraw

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
    sample: OpSample

    def __str__(self) -> str:
        return f"{self.row.label} ({self.variant})"

    def dtypes(self) -> list[str]:
        others = ["bool" if array.dtype == bool else self.variant.indices for array in self.sample.inputs]
        return [self.variant.dtype if at in self.sample.values else other for at, other in enumerate(others)]

    def arrays(self) -> list[Array]:
        to_bool = self.sample.values if self.variant.dtype == "bool" else ()
        return [(array > 0) * 1.0 if at in to_bool else array for at, array in enumerate(self.sample.inputs)]

    def tensors(self, kit: Kit) -> list[Any]:
        return [_tensor(kit, array, dtype, self.variant.strided) for array, dtype in zip(self.arrays(), self.dtypes())]

    def spoiled(self) -> Case:
        return self._replace(sample=self.sample.spoiled())


def usual_case(row: Row, draw: SampleDraw) -> Case:
    """In the usual dtypes, and with a backward pass only if that is where bad input fails."""
    sample = row.drawn(draw)
    return Case(row, Variant(backward=sample.bad is not None and sample.bad.in_gradient), sample)


def cases_of(kit: Kit, row: Row) -> Iterator[Case]:
    """Each variant that makes sense for the row's sample, and gives input that no earlier one did."""
    seen = set()
    for variant in _VARIANTS:
        sample = row.drawn(SampleDraw(variant.shape))
        fits = any(kind in variant.dtype for kind in sample.dtypes)
        if not fits or (variant.backward and not sample.differentiable) or kit.avoids(row, variant):
            continue
        case = Case(row, variant, sample)
        content = hashlib.sha256(b"".join(array.tobytes() for array in sample.inputs)).digest()
        key = (content, *case.dtypes(), variant.strided, variant.backward)
        if key not in seen:
            seen.add(key)
            yield case


def prepared(kit: Kit, case: Case, tensors: Sequence[Any]) -> Callable[[], Any]:
    """The call on these tensors. A backward variant's gives the gradients."""
    sample = case.sample
    if not case.variant.backward:
        return functools.partial(case.row.call, *tensors, *sample.constants)

    def function(*variables: Any) -> Any:
        chosen = dict(zip(sample.differentiable, variables))
        return case.row.call(*[chosen.get(at, tensor) for at, tensor in enumerate(tensors)], *sample.constants)

    variables = [tensors[position] for position in sample.differentiable]
    return functools.partial(kit.gradients, function, variables, kit.tensor(_weights(sample), case.variant.dtype))


def run(kit: Kit, case: Case) -> str | None:
    """Make the call on the kit's device, and say what is wrong with its result, if anything."""
    sample, dtype = case.sample, case.variant.dtype
    found = prepared(kit, case, case.tensors(kit))()
    if not case.variant.backward:
        return _difference(kit.backend.to_numpy(found), np.asarray(sample.answer(*case.arrays())), dtype)
    for position, gradient in zip(sample.differentiable, found):
        difference = _difference(kit.backend.to_numpy(gradient), _gradient(sample, position), dtype)
        if difference is not None:
            return f"in the gradient of argument {position}, {difference}"
    return None


def _weights(sample: OpSample) -> Array:
    """What each element of the result is multiplied by, in the sum whose gradient is taken."""
    answer = np.asarray(sample.answer(*sample.inputs))
    return (1.0 + np.arange(answer.size) % 5).reshape(answer.shape)


def _tensor(kit: Kit, array: Array, dtype: str, strided: bool) -> Any:
    if not strided:
        return kit.tensor(array, dtype)
    # A kernel that ignores strides reads the neighbours, which are wrong yet valid.
    return kit.tensor(np.stack([array, array[::-1]], -1), dtype)[..., 0]


def _gradient(sample: OpSample, position: int) -> Array:
    """By central differences of the known answer, so that it owes nothing to any framework."""
    arrays, weights = list(sample.inputs), _weights(sample)
    centre = arrays[position]

    def total(place: tuple[int, ...], step: float) -> float:
        arrays[position] = centre.copy()
        arrays[position][place] += step
        return float((sample.answer(*arrays) * weights).sum())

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
