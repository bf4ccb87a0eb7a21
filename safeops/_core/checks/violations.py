"""Find where values break a rule. This runs only on the failing path."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from safeops._core.checks.rules import KINDS, Number, Rule

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Violation(NamedTuple):
    rule: Rule
    shape: tuple[int, ...]
    offset: int  # of the first offender, in row-major order
    value: Number
    offenders: int
    largest: Number | None = None  # unknown when the device only sent a count
    consecutive: bool = False  # the offenders count up by one, as positions do

    @property
    def position(self) -> tuple[int, ...]:
        position = self._coordinates()
        if self.rule.kind == "offset_step":  # a step belongs to the later of its two offsets
            position[0] += 1
        return (*position, *(() if self.rule.column is None else (self.rule.column,)))

    def _coordinates(self) -> list[int]:
        coordinates, rest = [], self.offset
        for size in reversed(self.shape):
            rest, coordinate = divmod(rest, size)
            coordinates.append(coordinate)
        return coordinates[::-1]

    def expanded(self, shape: tuple[int, ...]) -> Violation:
        """The violation in a tensor of this shape, which repeats the values that were tested."""
        offset = 0
        for coordinate, size in zip(self._coordinates(), shape):
            offset = offset * size + coordinate
        repeats = math.prod(shape) // math.prod(self.shape)
        return self._replace(shape=shape, offset=offset, offenders=self.offenders * repeats)


def clearly_holds(rule: Rule, values: NDArray[Any]) -> bool:
    """The cheap test of a rule, by the extremes alone. False means that it needs a closer look."""
    if not values.size or KINDS[rule.kind].whole:
        return not values.size
    # With cold caches, as in a real step, these start several times faster than `min` and `max`. They find NaN too.
    return rule.admits(values.item(values.argmin()), values.item(values.argmax()))


def examine(rule: Rule, stored: NDArray[Any], shape: tuple[int, ...] | None = None) -> Violation | None:
    """Apply a rule to an argument's values. `shape` is the argument's, if `stored` leaves its repeats out."""
    tested = rule.tested(stored)
    violation = None if clearly_holds(rule, tested) else find(rule, tested)
    return violation if violation is None or shape in (None, stored.shape) else violation.expanded(shape or ())


def comparable(values: NDArray[Any]) -> NDArray[Any]:
    """A narrow integer cannot be compared with every limit."""
    return values if values.dtype.kind == "f" else values.astype("int64", copy=False)


def find(rule: Rule, values: NDArray[Any]) -> Violation | None:
    """`values` are those that the range applies to, as `Rule.tested` gives them and a dump stores them."""
    import numpy as np

    flat = comparable(values.reshape(-1))
    with np.errstate(invalid="ignore", over="ignore"):
        offsets = np.flatnonzero(rule.offenders(flat))
    if not offsets.size:
        return None
    bad = flat[offsets]
    consecutive = bad.size > 1 and offsets[1] == offsets[0] + 1 and bad[1].item() == bad[0].item() + 1
    return Violation(rule, values.shape, int(offsets[0]), bad[0].item(), bad.size, bad.max().item(), bool(consecutive))
