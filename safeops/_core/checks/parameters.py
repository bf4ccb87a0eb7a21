"""The checks that users declare on their own code, with `safeops.checks` or in a patch file.

They speak of the code's own parameters, so they need no roles. Python applies them here, and the native gate in
declarations.h.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

from safeops._core import catalog
from safeops._core.checks import rules
from safeops._core.checks.declarations import Signature
from safeops._core.checks.rules import Bound, Number, Rule
from safeops._core.checks.tensors import Tensors
from safeops._core.errors import ConfigError

POSITIONS = ("index", "id", "label")
"""The kinds whose values pick a place. They differ only in the words of their errors."""


class ParameterCheck(NamedTuple):
    """A text in `into`, `dim` or `ignore` names the parameter that holds the value."""

    kind: str  # one of POSITIONS, "offset", "lengths" or "within"
    argument: str = ""
    into: str | int | None = None  # None sets no upper limit
    dim: int | str = 0
    negative: bool = False
    ignore: tuple[int | str, ...] = ()
    limits: tuple[Number, Number] = (-inf, inf)  # for "within"
    at_once: bool = False
    # Only patch files set the rest.
    any_start: bool = False  # the first offset need not be 0
    first_dim: int = 0  # the number that the code gives the first dimension
    lengths: str | None = None  # each row is padded beyond its length, with values that are never read
    ndim: int | None = None  # it applies only to values with this many dimensions
    unless: tuple[str, ...] = ()  # it does not apply if one of these is given

    def __str__(self) -> str:
        if self.kind == "within":
            return f"{self.argument}: within {list(self.limits)}"
        into = "from 0 up" if self.into is None else f"into {self.into}"
        return f"{self.argument}: {'offsets' if self.kind == 'offset' else self.kind} {into}"

    def parameters(self) -> list[str]:
        """Those that it reads, the checked one first."""
        named = (self.argument, self.into, self.dim, *self.ignore, self.lengths, *self.unless)
        return [name for name in named if isinstance(name, str)]

    def applies(self, given: Mapping[str, Any]) -> bool:
        if given.get(self.argument) is None or (isinstance(self.into, str) and given.get(self.into) is None):
            return False
        for name in self.unless:
            if given.get(name) is not None:
                return False
        return self.ndim is None or len(getattr(given[self.argument], "shape", ())) == self.ndim

    def dimension(self, given: Mapping[str, Any]) -> int | None:
        """The one of `into` that sets the limit, or None if that is a number."""
        shape = getattr(given[self.into], "shape", ()) if isinstance(self.into, str) else ()
        if not len(shape):
            return None
        dim = given.get(self.dim) if isinstance(self.dim, str) else self.dim
        dim = 0 if dim is None else int(dim) - self.first_dim
        if not -len(shape) <= dim < len(shape):
            raise IndexError(f"{self.into} has no dimension {dim}")
        return dim % len(shape)

    def bounds(self, tensors: Tensors, given: Mapping[str, Any]) -> list[Bound]:
        if not (tensors.is_tensor(given.get(self.argument)) and self.applies(given)):
            return []
        dim = self.dimension(given)
        end: Any = given[self.into] if isinstance(self.into, str) else self.into
        if dim is not None:
            end = end.shape[dim]
        elif end is None:
            end = inf
        elif type(end) in (float, str) or hasattr(end, "shape"):  # a symbolic size is none of these
            end = operator.index(end)
        return self.bounds_up_to(end, dim, tensors, given)

    def bounds_up_to(self, end: Any, dim: int | None, tensors: Tensors, given: Mapping[str, Any]) -> list[Bound]:
        source = values = given[self.argument]
        if self.kind == "within":
            found = [Bound(Rule("within", self.argument, *self.limits), values, source)]
        elif self.kind == "offset":
            found = self._offsets(tensors, values, end)
        elif self.kind == "lengths":
            parts = rules.counts(tensors.operand(values), self.argument, end, kind="part", exact=False)
            found = rules.at_once(rules.derived_from(source, parts))
        else:
            if self.lengths is not None:
                values = tensors.without_padding(values, given[self.lengths])
            ignored = [given.get(value) if isinstance(value, str) else value for value in self.ignore]
            ignore = tuple([tensors.whole(value) for value in ignored if value is not None])
            dim = dim if self.kind == "index" else None
            found = [
                Bound(Rule(self.kind, self.argument, -end if self.negative else 0, end, ignore, dim), values, source)
            ]
        return rules.at_once(found) if self.at_once else found

    def _offsets(self, tensors: Tensors, values: Any, end: Any) -> list[Bound]:
        if len(values.shape) == 1:
            found = rules.offsets(values, self.argument, end)
        else:  # each row is a list of its own
            rows = tensors.operand(values).reshape([1]) if not len(values.shape) else tensors.operand(values)
            first = Bound(Rule("first_pointer", self.argument, 0, 1), rows[..., :1], values)
            found = [first, *rules.boundaries(rows, tensors.steps(rules.signed(rows)), self.argument, end)]
            found = rules.at_once(rules.derived_from(values, found))
        return [bound for bound in found if not (self.any_start and bound.rule.kind.startswith("first_"))]


class Declaration(NamedTuple):
    """What `safeops.checked` or a patch file says about some code. Users' pickles name this class and the last."""

    checks: tuple[ParameterCheck, ...]
    name: str | None = None  # for errors and settings, if it is not the code's own
    patch: str | None = None
    parameters: tuple[str, ...] = ()  # names for the leading ones, if the code does not give them any
    backward_reads: bool = True  # its backward pass may read the checked values again
    writes: bool | None = None  # what `Declared.writes` answers, in place of a look at the code


class ParameterChecks(Signature):
    """`stacked` lists the arguments in the order in which the native gate gets them."""

    checks: tuple[ParameterCheck, ...]
    stacked: tuple[str, ...]


def index(into: Any, dim: Any = 0, negative: Any = False, ignore: Any = ()) -> ParameterCheck:
    if not isinstance(negative, bool):
        raise ConfigError(f"negative must be true or false, got {negative!r}.")
    ignored = ignore if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    values = tuple(_name_or_whole(value, "ignore") for value in ignored)
    return ParameterCheck("index", "", _size(into), _name_or_whole(dim, "dim"), negative, values)


def offsets(into: Any, dim: Any = 0) -> ParameterCheck:
    return ParameterCheck("offset", "", _size(into), _name_or_whole(dim, "dim"))


def within(low: Any, high: Any) -> ParameterCheck:
    for name, end in (("low", low), ("high", high)):
        if not isinstance(end, numbers.Real) or isinstance(end, bool) or end != end:
            raise ConfigError(f"{name} must be a number, got {end!r}. An infinity leaves that end open.")
    low, high = (int(end) if isinstance(end, numbers.Integral) and _fits(end) else _real(end) for end in (low, high))
    if low > high:
        raise ConfigError(f"low must not be above high, got {low!r} and {high!r}.")
    return ParameterCheck("within", limits=(low, high))


def _fits(number: Any) -> bool:
    return bool(-(2**63) <= number < 2**63 - 1)


def _real(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        return inf if number > 0 else -inf


def _name_or_whole(value: Any, what: str) -> int | str:
    if isinstance(value, str):
        return value
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and _fits(value):
        return int(value)
    shown = repr(value) if isinstance(value, (numbers.Number, type(None))) else f"a {type(value).__name__}"
    raise ConfigError(f"{what} must be a parameter's name or a whole number, got {shown}.")


def _size(into: Any) -> int | str:
    size = _name_or_whole(into, "into")
    if isinstance(size, int) and size < 1:
        raise ConfigError(f"into must be 1 or more, got {size}.")
    return size


def verify(checks: Iterable[ParameterCheck], parameters: Sequence[str], code: str) -> None:
    """Refuse checks that name anything but these parameters of `code`."""
    for check in checks:
        for name in check.parameters():
            if name not in parameters:
                has = f"It has: {', '.join(parameters)}." if parameters else "It has no named parameters."
                raise ConfigError(f"{name!r} is not a parameter of {code}.{catalog.suggestion(name, parameters)} {has}")
        if check.into == check.argument:
            raise ConfigError(f"{check.argument!r} cannot point into itself. Name the parameter that sets its limit.")
