"""An op's checks as data: which argument is bounded by what. Python reads them here, and the native gate in C++.

    Checks("self dim index", Check("index", "index", along("self", "dim")))

names the op's leading parameters, and says that `index` holds indices along dimension `dim` of `self`.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from math import inf
from typing import Any, Callable, NamedTuple, Protocol

from safeops._core.checks import rules, subscripts
from safeops._core.checks.rules import Bound, Number, Rule


class Measure(enum.IntEnum):
    """How a call's arguments give the end of a range."""

    ALONG = 1  # one dimension of a tensor
    ELEMENTS = 2  # all the elements of a tensor
    CLASSES = 3  # the second dimension of a batch of scores, or the only one
    NUMBER = 4  # an integer argument, for which -1 means no limit
    SUBSCRIPT = 5  # for a list of indices, masks and gaps: the dimension that each selects along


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


FIXED_RANGES: dict[str, tuple[Number, Number]] = {
    "probability": (0, 1),
    "soft_target": (0, 1),
    "magnitude": (0, inf),
    "box": (-inf, inf),
}
"""The kinds that need no size."""


class Tensors(Protocol):
    """What a declaration asks of a framework."""

    def is_integer(self, tensor: Any) -> bool: ...

    def is_mask(self, tensor: Any) -> bool: ...

    def unflattened(self, tensor: Any, rows: int) -> Any: ...

    def surely(self, condition: Any) -> bool: ...

    def is_empty(self, tensor: Any) -> bool: ...

    def whole(self, number: Any) -> Any: ...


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
    """The framework may have flattened a table with a row for each element of this, and users know the table."""
    any_start: bool = False
    """For offsets: the first need not be 0."""

    def bounds(self, tensors: Tensors, given: Mapping[str, Any]) -> list[Bound]:
        kind, argument, size = self.kind, self.argument, self.size
        source = values = given[argument]
        if size is None:
            return [Bound(Rule(kind, argument, *FIXED_RANGES[kind]), values, values)]
        measure, other, dim = size.measure, given[size.of], None
        if measure is Measure.SUBSCRIPT:
            return _subscripted(tensors, other, values)
        if self.column is None and not tensors.is_integer(values):  # class probabilities, or the framework's to refuse
            return []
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
            return [Bound(Rule(kind, argument, 0, end, column=self.column), values[:, self.column], source, rules.ROW)]
        if self.rows is not None:
            values = tensors.unflattened(values, given[self.rows].shape[0])
        wraps = self.negative(other) if callable(self.negative) else self.negative
        ignore = () if self.ignore is None else (given[self.ignore],)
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


class Checks:
    """`parameters` names the op's leading arguments. `defaults` are for those that a call may leave out."""

    def __init__(self, parameters: str, *checks: Check, **defaults: Any) -> None:
        self.parameters, self.checks, self.defaults = tuple(parameters.split()), checks, defaults

    def bounds(self, tensors: Tensors, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Bound]:
        given = dict(zip(self.parameters, args))
        if kwargs or self.defaults:
            given = {**self.defaults, **given, **kwargs}
        found = []
        for check in self.checks:
            found += check.bounds(tensors, given)
        return found
