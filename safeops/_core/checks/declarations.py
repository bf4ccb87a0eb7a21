"""Checks as data: which argument is bounded by what. Python reads them here, and the native gate in C++.

    Check("index", "index", along("source", "dim"))

says that `index` holds indices along dimension `dim` of `source`. In an op's description those names are roles.
`bindings.bind` puts a kernel's own names in their place, and makes its `Checks`.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from math import inf
from typing import Any, Callable, NamedTuple

from safeops._core.checks import rules, subscripts
from safeops._core.checks.rules import Bound, Number, Rule
from safeops._core.checks.tensors import Tensors


class Measure(enum.IntEnum):
    """How a call's arguments give the end of a range."""

    ALONG = 1  # one dimension of a tensor
    ELEMENTS = 2  # all the elements of a tensor
    CLASSES = 3  # the second dimension of a batch of scores, or the only one
    NUMBER = 4  # an integer argument, for which -1 means no limit
    SUBSCRIPT = 5  # for a list of indices, masks and gaps: the dimension that each selects along
    COORDINATES = 6  # for rows of coordinates: column `k` selects along dimension `k`


class Size(NamedTuple):
    measure: Measure
    of: str
    dim: int | str = 0  # a number, or the parameter that holds it


def along(tensor: str, dim: int | str = 0) -> Size:
    return Size(Measure.ALONG, tensor, dim)


def elements(tensor: str) -> Size:
    return Size(Measure.ELEMENTS, tensor)


def classes(scores: str) -> Size:
    return Size(Measure.CLASSES, scores)


def number(parameter: str) -> Size:
    return Size(Measure.NUMBER, parameter)


def subscript(tensor: str) -> Size:
    return Size(Measure.SUBSCRIPT, tensor)


def coordinates(tensor: str) -> Size:
    return Size(Measure.COORDINATES, tensor)


FIXED_RANGES: dict[str, tuple[Number, Number]] = {
    "probability": (0, 1),
    "soft_target": (0, 1),
    "magnitude": (0, inf),
    "box": (-inf, inf),
}
"""The kinds that need no size."""
_NO_TENSOR = frozenset({type(None), bool, int, float})


class Check(NamedTuple):
    kind: str  # in `rules.KINDS`; "offset" stands for all three rules of offsets
    argument: str
    size: Size | None = None
    negative: bool | Callable[[Any], bool] = False
    """Whether an index may count from the end. A function is asked about the indexed tensor."""
    ignore: str | None = None
    """The parameter that holds a value which is allowed besides."""
    column: int | None = None
    """The values are this column of a table of floats."""
    rows: str | None = None
    """The framework may have flattened a table with a row for each element of this. Errors give the table's places."""
    any_start: bool = False
    """For offsets: the first need not be 0."""

    def bounds(self, tensors: Tensors, given: Mapping[str, Any]) -> list[Bound]:
        kind, argument, size = self.kind, self.argument, self.size
        source = values = given[argument]
        if size is None:
            if type(values) in _NO_TENSOR:  # the framework checks a number on the host
                return []
            return [Bound(Rule(kind, argument, *FIXED_RANGES[kind]), values, values)]
        measure, other, dim = size.measure, given[size.of], None
        if measure is Measure.SUBSCRIPT:
            return _subscripted(tensors, other, values)
        if self.column is None and not tensors.is_integer(values):  # class probabilities, or the framework's to refuse
            return []
        wraps = self.negative(other) if callable(self.negative) else self.negative
        if measure is Measure.COORDINATES:
            if tensors.is_empty(values) or 0 in other.shape[values.shape[-1] :]:  # nothing is read or written
                return []
            columns = rules.coordinates(tensors.sliceable(values), argument, tuple(other.shape), negative=wraps)
            return rules.derived_from(source, columns)
        if measure is Measure.ALONG:
            shape = other.shape or (1,)
            dim = range(len(shape))[size.dim if isinstance(size.dim, int) else int(given[size.dim])]
            end = shape[dim]
            if tensors.is_empty(other) and not tensors.surely(end == 0):  # nothing is read from an empty slice
                return []
        elif measure is Measure.CLASSES:
            end = other.shape[len(other.shape) > 1]
        elif measure is Measure.ELEMENTS:
            end = math.prod(other.shape)
        else:
            end = tensors.whole(other)
            end = inf if tensors.surely(end == -1) else end
        if kind == "offset":
            found = rules.offsets(values, argument, end)
            return [bound for bound in found if bound.rule.kind != "first_offset"] if self.any_start else found
        if self.column is not None:
            column = tensors.sliceable(values)[:, self.column]
            return [Bound(Rule(kind, argument, 0, end, column=self.column), column, source, rules.ROW)]
        if self.rows is not None:
            values = tensors.unflattened(values, given[self.rows].shape[0])
        ignore = () if self.ignore is None or given[self.ignore] is None else (given[self.ignore],)
        rule = Rule(kind, argument, -end if wraps else 0, end, ignore, dim if kind == "index" else None)
        return [Bound(rule, values, source)]


def _subscripted(tensors: Tensors, indexed: Any, indices: Any) -> list[Bound]:
    if tensors.is_empty(indexed):  # nothing is read or written; the framework checks this case on the host
        return []
    placed, dim = [], 0
    for position, index in enumerate(indices):  # None is a whole dimension here, and there is no ellipsis
        if index is not None and tensors.is_mask(index):
            dim += len(index.shape)
            continue
        if index is not None and tensors.is_integer(index):
            placed.append((position, dim, index))
        dim += 1
    return subscripts.bounds(indexed.shape, placed, surely=tensors.surely)


class Signature:
    """A kernel's checks, and how to find their arguments in a call.

    `parameters` names the leading ones, in which `x|input` is `x` with a second keyword. `defaults` are for those
    that a call may leave out.
    """

    def __init__(self, parameters: str, /, *checks: Any, **defaults: Any) -> None:
        spellings = [word.split("|") for word in parameters.split()]
        self.parameters, self.checks, self.defaults = tuple(names[0] for names in spellings), checks, defaults
        self._aliases = {alias: name for name, *aliases in spellings for alias in aliases}

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = self.defaults.copy()
        given.update(zip(self.parameters, args))
        if kwargs:
            given.update((self._aliases.get(name, name), value) for name, value in kwargs.items())
        return given

    def bounds(self, tensors: Tensors, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Bound]:
        given, found = self.arguments(args, kwargs), []
        for check in self.checks:
            found += check.bounds(tensors, given)
        return found


class Checks(Signature):
    """Those that are data through and through, which the native gate can apply by itself."""

    checks: tuple[Check, ...]
