"""Subscripts, gather, scatter and their kin."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, Callable, NamedTuple

from safeops._core.catalog import describe
from safeops._core.checks import rules
from safeops._core.checks.declarations import Check, along, coordinates, elements, subscript
from safeops._core.checks.descriptions import Results
from safeops._core.checks.rules import Bound, Rule
from safeops._core.checks.tensors import Tensors
from safeops._core.checks.violations import Violation
from safeops._ops.samples import ANY_DTYPE, FILL, Array, Bad, OpSample, SampleDraw, np


def coordinates_in_shape(tensors: Tensors, argument: str, coordinates: Any, shape: Any) -> list[Bound]:
    """For an op that makes the tensor which the coordinates point into."""
    if not tensors.is_integer(coordinates):
        return []
    columns = rules.coordinates(tensors.sliceable(coordinates), argument, tuple(map(int, shape)), negative=False)
    return rules.derived_from(coordinates, columns)


def _mask_fits(tensors: Tensors, argument: str, mask: Any, target: Any, available: Any) -> list[Bound]:
    """The mask, broadcast against `target`, selects no more elements than are `available`."""
    spread = 1
    for own, other in itertools.zip_longest(mask.shape[::-1], target.shape[::-1], fillvalue=1):
        if tensors.surely(own != other) and tensors.surely(own != 1) and tensors.surely(other != 1):
            return []  # the framework refuses shapes that do not broadcast
        spread *= other if tensors.surely(own == 1) else own
    if tensors.surely(spread <= available) or tensors.is_empty(mask) or not tensors.is_mask(mask):
        return []
    selected = tensors.operand(mask).sum() * (spread // math.prod(mask.shape))
    return [Bound(Rule("mask_count", argument, 0, available), selected, mask, rules.WHOLE)]


def _full_cache(violation: Violation) -> str | None:
    size = violation.rule.high
    if not 0 < size == violation.value:
        return None
    return f"This writes past the end, as when a cache of {size} positions is full. Enlarge it, or stop sooner."


def _one_past_the_end(violation: Violation) -> str | None:
    full = _full_cache(violation)
    if full is None or violation.consecutive:
        return full
    return "This writes one past the end. A cache that is full, or a class count one too small, does this."


class _Address(NamedTuple):
    """One way to select from a tensor."""

    shape: tuple[int, ...]
    indices: tuple[Array, ...]
    key: Any  # the NumPy subscript that the indices stand for
    end: int | None  # the size that bounds the last element of the first index


def _rows(draw: SampleDraw, shift: int = 0) -> _Address:
    index = draw.picks(draw.rows) - shift
    return _Address((draw.rows, draw.width), (index,), index, draw.rows)


def _pairs(draw: SampleDraw) -> _Address:
    rows = draw.picks(draw.rows)
    return _Address((draw.rows, draw.width), (rows, rows % draw.width), (rows, rows % draw.width), draw.rows)


def _coordinates(draw: SampleDraw) -> _Address:
    pairs = _pairs(draw)
    return pairs._replace(indices=(np.stack(pairs.indices, -1),), end=draw.width)


def _grid(draw: SampleDraw) -> _Address:
    """Indices that broadcast, with a slice between them."""
    rows, last = draw.picks(draw.rows)[:, None], np.array([2, 0], np.int64)
    return _Address((draw.rows, 2, draw.width), (rows, last), (rows, slice(None), last), draw.rows)


def _along(draw: SampleDraw) -> _Address:
    index = np.stack([draw.picks(draw.rows) for _ in range(3)], -1)
    return _Address((draw.rows, 3), (index,), (index, np.arange(3)), draw.rows)


def _across(draw: SampleDraw) -> _Address:
    shape, (index,), _, end = _along(draw)
    return _Address(shape[::-1], (index.T,), (np.arange(3)[:, None], index.T), end)


def _flat(draw: SampleDraw) -> _Address:
    index = 2 * draw.picks(draw.rows) + 1
    return _Address((draw.rows, draw.width), (index,), np.divmod(index, draw.width), draw.rows * draw.width)


def _mask(draw: SampleDraw) -> _Address:
    shape = (max(draw.rows, draw.count), 3)
    mask = draw.random.rand(*shape) < (0.5 if draw.count else 0)
    return _Address(shape, (mask,), mask, None)


_ADDRESSES: dict[str, Callable[[SampleDraw], _Address]] = {
    "rows": _rows,
    "negative_rows": lambda draw: _rows(draw, draw.rows),
    "pairs": _pairs,
    "coordinates": _coordinates,
    "grid": _grid,
    "along": _along,
    "across": _across,
    "flat": _flat,
    "mask": _mask,
}


def _addressed(action: str, address: str, draw: SampleDraw) -> OpSample:
    """The inputs are the tensor, its indices and, for an action that has one, the source."""
    shape, indices, key, end = _ADDRESSES[address](draw)
    tensor, bad = draw.values(*shape), None if end is None else Bad(1, end)
    combine = {"add": np.add, "max": np.maximum}.get(action)

    def answer(tensor: Array, *rest: Array) -> Array:
        if action == "read":
            return tensor[key]
        result = tensor.copy()
        if combine is None:
            result[key] = FILL if action == "fill" else rest[-1]
        else:
            combine.at(result, key, rest[-1])
        return result

    dtypes = ("float", "int") if combine else ANY_DTYPE
    if action in ("read", "fill"):
        return OpSample((tensor, *indices), answer, bad, dtypes=dtypes)
    # Which of two writes to one place wins is open, so both bring the same value.
    source = draw.values(*tensor[key].shape, odd=True) if combine else draw.values(*shape, odd=True)[key]
    values = (0, len(indices) + 1)
    is_open = action == "write" and draw.shape == "duplicates"
    return OpSample((tensor, *indices, source), answer, bad, values, () if is_open else values, dtypes)


def addressed(**addresses: str) -> dict[str, Callable[[SampleDraw], OpSample]]:
    """`addressed(read="rows grid")` makes the samples "read rows" and "read grid".

    The actions are read, write, fill, add and max.
    """
    pairs = [(action, address) for action, names in addresses.items() for address in names.split()]
    return {f"{action} {address}": functools.partial(_addressed, action, address) for action, address in pairs}


def _masked_write(draw: SampleDraw) -> OpSample:
    sample = _addressed("write", "mask", draw)
    return sample._replace(bad=Bad(1, True, at=int(sample.inputs[1].argmin())))


def _nonzero(draw: SampleDraw) -> OpSample:
    address = _mask(draw)
    sparse = draw.values(*address.shape, odd=True) * address.key
    return OpSample((sparse,), np.argwhere, differentiable=(), dtypes=ANY_DTYPE)


_SUBSCRIPT = Check("index", "indices", subscript("source"), negative=True)
_ALONG = Check("index", "index", along("source", "dim"))
_COORDINATES = Check("index", "coordinates", coordinates("source"))
_FLAT = Check("index", "index", elements("source"), negative=True)

describe(
    "index_put",
    _SUBSCRIPT,
    hint=_one_past_the_end,
    results=Results.OVERWRITES,
    samples=addressed(write="rows negative_rows pairs grid mask", fill="mask", add="pairs"),
)
describe("index", _SUBSCRIPT, results=Results.COPIES, samples=addressed(read="rows negative_rows pairs grid mask"))
describe("gather", _ALONG, results=Results.COPIES, samples=addressed(read="along rows across"))
describe("gather_nd", _COORDINATES, results=Results.COPIES, samples=addressed(read="coordinates"))
describe(
    "scatter",
    _ALONG,
    _COORDINATES,
    coordinates_in_shape,
    results=Results.OVERWRITES,
    samples=addressed(write="along rows coordinates", fill="along"),
)
describe("scatter_add", _ALONG, _COORDINATES, family="scatter", samples=addressed(add="along coordinates"))
describe("scatter_reduce", _ALONG, _COORDINATES, family="scatter", samples=addressed(max="along coordinates"))
describe("index_select", _ALONG, results=Results.COPIES, samples=addressed(read="rows"))
describe("index_add", _ALONG, samples=addressed(add="rows"))
describe("index_copy", _ALONG, hint=_full_cache, results=Results.OVERWRITES, samples=addressed(write="rows"))
describe("index_fill", _ALONG._replace(negative=True), samples=addressed(fill="rows"))
describe("take", _FLAT, results=Results.COPIES, samples=addressed(read="flat"))
describe("put", _FLAT, results=Results.OVERWRITES, samples=addressed(write="flat", add="flat"))
describe("masked_scatter", _mask_fits, samples={"write mask": _masked_write})
# No input of these two can be out of range. They are described for the `cpu` remedy and for debug mode.
describe("nonzero", samples={"half zeros": _nonzero})
describe("masked_select", results=Results.COPIES, samples=addressed(read="mask"))
