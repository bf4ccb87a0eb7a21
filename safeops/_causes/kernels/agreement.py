"""Whether a device's result agrees with the CPU's, allowing for all that an op leaves open."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from safeops._core import catalog
from safeops._core.checks.descriptions import Results
from safeops._core.checks.guards import Guard

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SINGLE = 2.0**-23
# Devices may compute in less than single precision, whatever the dtype.
_RELATIVE = 1e-3


def is_repeatable(guard: Guard) -> bool:
    """Whether the CPU should give the same answer, and can be asked without harm to the program."""
    op = catalog.description(guard.op)
    if guard.backward and op.results in (Results.BAG_SUMS, Results.PATH_SUMS):
        return False  # these take the forward kernel's notes, which each device writes in its own way
    return op.is_repeatable and "::" not in guard.op


def draws_categories(guard: Guard) -> bool:
    return catalog.description(guard.op).results is Results.CATEGORIES


def impossible_draw(drawn: NDArray[Any], categories: int) -> str | None:
    outside = drawn[(drawn < 0) | (drawn >= categories)]
    return f"it drew {outside[0]} from {categories} categories" if outside.size else None


def disagreement(
    guard: Guard,
    dtypes: Sequence[str],
    inputs: Sequence[Any],
    indices: Sequence[NDArray[Any]],
    found: Sequence[NDArray[Any]],
    expected: Sequence[NDArray[Any]],
) -> str | None:
    """How the results differ, or None. `inputs` are the call's leaves, and `dtypes` its floating types by name."""
    op = catalog.description(guard.op)
    for ours, theirs in list(zip(found, expected))[: op.outputs]:
        if op.results is Results.KEPT_BOXES:
            return _nms_disagreement(inputs, ours, theirs)
        if ours.shape != theirs.shape:
            return describe(ours, theirs)
        if np.array_equal(ours, theirs):
            continue
        differs = ~_is_close(guard, max(map(epsilon, dtypes), default=_SINGLE), inputs, indices, ours, theirs)
        if differs.any() and not (
            op.results is Results.OVERWRITES and _is_race(inputs, indices, ours[differs], theirs[differs])
        ):
            return describe(ours, theirs, differs)
    return None


def describe(found: NDArray[Any], expected: NDArray[Any], differs: NDArray[Any] | None = None) -> str:
    """The first of the places that `differs` marks; without it, the shapes."""
    if differs is None:
        return f"the shape is {found.shape}, not {expected.shape}"
    first = tuple(map(int, np.argwhere(differs)[0]))
    place = f"at {list(first)} " if first else ""
    return f"{place}it gave {found[first]!s}, not {expected[first]!s} ({differs.sum()} of {differs.size} values differ)"


def epsilon(dtype: str) -> float:
    """The spacing of a floating type, named as any framework does, and no finer than single precision."""
    name = dtype.lower()
    return 0.25 if "float8" in name else 2.0**-7 if "bf" in name else 2.0**-10 if "16" in name else _SINGLE


def _arrays(inputs: Sequence[Any]) -> list[NDArray[Any]]:
    return [value for value in inputs if isinstance(value, np.ndarray)]


def _largest(array: NDArray[Any]) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _most_repeats(indices: Sequence[NDArray[Any]]) -> int:
    """No fewer than the most times that one place is addressed."""
    if not indices or not indices[0].size:
        return 1
    places = np.stack([index.ravel() for index in np.broadcast_arrays(*indices)])
    return int(np.unique(places, axis=1, return_counts=True)[1].max(initial=1))


def _is_close(
    guard: Guard,
    spacing: float,
    inputs: Sequence[Any],
    indices: Sequence[NDArray[Any]],
    found: NDArray[Any],
    expected: NDArray[Any],
) -> NDArray[Any]:
    if found.dtype.kind != "f":
        return np.asarray(found == expected)
    results = catalog.description(guard.op).results
    if spacing > _SINGLE and results is Results.PIXELS:
        return np.ones(found.shape, bool)
    noise, overflows = 0.0, False
    if guard.backward or results is not Results.COPIES:
        # A sum is rounded at each term, in an order that the device picks.
        if results is Results.BAG_SUMS:
            terms = indices[0].size if indices else 1
        elif results is Results.PATH_SUMS:
            terms = len(_arrays(inputs)[0])
        else:
            terms = 1 if results is Results.LOSSES else _most_repeats(indices)
        floats = [array for array in _arrays(inputs) if array.dtype.kind == "f"]
        scale = max([_largest(expected), *(_largest(array) * terms**0.5 for array in floats)])
        noise = _RELATIVE * _largest(expected) + spacing * (4 + terms) * scale
        overflows = found.dtype == np.float16 and sum(np.abs(array).sum() for array in floats) > 65504
    with np.errstate(all="ignore"):
        rounded = expected.astype(found.dtype).astype(np.float64)
        close = np.isclose(found.astype(np.float64), rounded, _RELATIVE + 4 * spacing, noise + 1e-7, equal_nan=True)
    return np.asarray(close | (overflows & ~np.isfinite(found)))


def _is_race(
    inputs: Sequence[Any], indices: Sequence[NDArray[Any]], found: NDArray[Any], expected: NDArray[Any]
) -> bool:
    """Whether each side kept one of several writes to a place. A sum of them, as the CPU's, is not one of them."""
    if _most_repeats(indices) == 1:
        return False
    others = _arrays(inputs)[1:]
    written = [array for array in others if array.dtype.kind == found.dtype.kind]
    if found.dtype.kind != "f":  # the indices come before the values, and may share their dtype
        written = written[-1:]
    written = written or [np.array([value for value in inputs if isinstance(value, (int, float))])]
    values = np.concatenate([array.ravel().astype(found.dtype) for array in written])
    kept = np.concatenate([found, expected.astype(found.dtype)])
    return bool((np.isin(kept, values) | (kept != kept)).all())


def _nms_disagreement(inputs: Sequence[Any], found: NDArray[Any], expected: NDArray[Any]) -> str | None:
    """Two lists of kept boxes may part ways at equal scores, or at an overlap that rounds to either side."""
    if found.dtype.kind == "f" or np.array_equal(found, expected):
        return None  # rows of boxes come in an order that differs by device
    boxes, *others = (array.astype(np.float64) for array in _arrays(inputs) if array.dtype.kind == "f")
    if found.ndim != 1 or ((found < 0) | (found >= len(boxes))).any():
        return f"it kept boxes that are not among the {len(boxes)} given"
    if not all(np.isfinite(array).all() for array in (boxes, *others)):
        return None
    shared = min(len(found), len(expected))
    fork = int(np.argmax(np.append(found[:shared] != expected[:shared], True)))
    rivals = [int(kept[fork]) for kept in (found, expected) if fork < len(kept)]
    if others and len(rivals) == 2 and others[0][rivals[0]] == others[0][rivals[1]]:
        return None
    threshold = next((value for value in inputs if isinstance(value, float)), 0.3)  # Paddle's default
    if any((abs(_overlaps(boxes[rival], boxes[expected[:fork]]) - threshold) < _RELATIVE).any() for rival in rivals):
        return None
    return f"after {fork} boxes it kept {found[fork : fork + 3].tolist()}, not {expected[fork : fork + 3].tolist()}"


def _overlaps(box: NDArray[Any], boxes: NDArray[Any]) -> NDArray[Any]:
    common = (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(1)
    with np.errstate(all="ignore"):
        return np.asarray(common / ((box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - common))
