"""A graph's fault record: parameters that no Cell owns, so that checkpoints and exports do not hold them.

One of them counts the checks that failed. After each run the host reads that alone, and looks further only if it must.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from safeops._backends.mindspore.adapter import BACKEND, device_types, numpy_type
from safeops._backends.mindspore.symbols import Extent
from safeops._core import catalog
from safeops._core.checks.points import Point
from safeops._core.checks.rules import KINDS, Rule
from safeops._core.checks.violations import Violation
from safeops._core.runtime import programs
from safeops._core.runtime.programs import FailedCheck

if TYPE_CHECKING:
    from numpy.typing import NDArray

_names = (f"safeops_record_{number}" for number in itertools.count())
_UNEXPLAINED = Rule(
    "assertion", "checks", 1, 2, text="a check in this graph failed, but the graph did not keep its values"
)
_LOST = FailedCheck(Point(catalog.COMPILED, _UNEXPLAINED), Violation(_UNEXPLAINED, (), 0, 0, 1))


@dataclass
class CheckPlace:
    """The op and the line of a check. The line is filled in when the whole graph has been parsed."""

    point: Point

    def with_rule(self, rule: Rule) -> Point:
        return self.point._replace(rule=rule)


def _joined(planes: list[Any]) -> NDArray[Any]:
    """Values that are kept whole, or as int32 with a float of what the cast cut off."""
    values, *excess = (plane.asnumpy().copy() for plane in planes)
    if not excess:
        return np.asarray(values)
    high = np.rint(excess[0].astype(np.float64) / 2**32).astype(np.int64)
    return np.asarray(values + (high << 32))


class Copy(NamedTuple):
    """A check that keeps all its values."""

    place: CheckPlace
    rule: Rule
    parameters: list[Any]
    column: int | None = None  # if it shares them with others

    def failures(self) -> list[FailedCheck]:
        values = _joined(self.parameters)
        values = values if self.column is None else values[..., self.column]
        return programs.examined(self.place.with_rule(self.rule), values)


class Summary(NamedTuple):
    """A check that keeps its first bad value, after the count, that value's offset, and each size that varies."""

    place: CheckPlace
    rule: Rule
    parameters: list[Any]
    dims: tuple[int, ...]

    def failures(self) -> list[FailedCheck]:
        count, offset, *rest = self.parameters[0].asnumpy().tolist()
        if not count:
            return []
        low, high = (rest.pop(0) if isinstance(end, Extent) else end for end in (self.rule.low, self.rule.high))
        rule, value = self.rule._replace(low=low, high=high), _joined(self.parameters[1:]).item()
        return [
            FailedCheck(self.place.with_rule(rule), Violation(rule, tuple(rest or self.dims), offset, value, count))
        ]


class Named(NamedTuple):
    """A check of one value for each of several things, such as the sum of each gradient."""

    check: Copy
    names: list[str]

    @property
    def rule(self) -> Rule:
        return self.check.rule

    @property
    def parameters(self) -> list[Any]:
        return self.check.parameters

    def failures(self) -> list[FailedCheck]:
        found = []
        for point, violation, _ in self.check.failures():
            rule = violation.rule._replace(argument=self.names[violation.offset])
            found.append(FailedCheck(point._replace(rule=rule), Violation(rule, (), 0, violation.value, 1)))
        return found


class GraphRecord:
    def __init__(self) -> None:
        self.checks: list[Copy | Summary | Named] = []
        self.counts: dict[bool, Any] = {}  # by whether their checks only warn, which must not hold a step back
        self.votes: Any = None  # for each rank, whether its input was bad
        self.held: Any = None  # how many optimizer steps were left out
        self._is_held_by_host = False
        self._blanks: dict[str, tuple[Any, NDArray[Any]]] = {}

    def parameter(self, blank: Any, dtype: Any) -> Any:
        values = np.array(blank, numpy_type(dtype))
        made = ms.Parameter(Tensor(values.copy()), name=next(_names), requires_grad=False)
        self._blanks[made.name] = made, values
        return made

    def count(self, *, warns: bool = False) -> Any:
        if warns not in self.counts:
            self.counts[warns] = self.parameter(0, ms.int32)
        return self.counts[warns]

    def hold_next_step(self) -> None:
        """For a fault that was found outside this graph."""
        ops.assign(self.count(), Tensor(1, ms.int32))
        self._is_held_by_host = True

    def failures(self, *, warns: bool) -> list[FailedCheck]:
        """Call it when that count is not 0. It leaves that part of the record blank."""
        used, found = [self.counts[warns]], []
        for check in (check for check in self.checks if KINDS[check.rule.kind].warns == warns):
            if found := check.failures():
                used += check.parameters
                break
        if not warns:
            found = found or list(self._faults_of_peers()) or ([] if self._is_held_by_host else [_LOST])
            self._is_held_by_host = False
            used += [each for each in (self.votes, self.held) if each is not None]
        for parameter in used:  # `set_data` would part it from the graph that holds it
            ops.assign(parameter, Tensor(self._blanks[parameter.name][1].copy()))
        BACKEND.synchronize(*device_types())  # MindSpore discards its queue when an error passes through it
        return found

    def _faults_of_peers(self) -> Iterator[FailedCheck]:
        for rank in () if self.votes is None else np.flatnonzero(self.votes.asnumpy())[:1].tolist():
            rule = Rule("peer", "rank", 0, 0)
            yield FailedCheck(Point("step", rule), Violation(rule, (), 0, rank, 1))
