"""Follow each NaN and infinity from op to op, to know where the ones in a refused tensor were born.

A backend logs each op with the extremes of its tensors, and leaves those on their device. The log is read in one
go when it is full or a value is refused. All that then remains is a note on the memory that is not finite.

Extremes cannot tell two NaNs in one tensor apart. So once an op may have dropped one of them, neither is blamed.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Callable, NamedTuple

from safeops._core.checks.messages import Layer
from safeops._core.checks.rules import Rule
from safeops._core.runtime.location import Location

MOST_OPERATIONS = 4096
_MOST_SUSPECTS = 4
_MOST_STAINS = 64
_MOST_CHECKS = 4096

BORN, PLACED, FOUND = "born", "placed", "found"
"""An op computed the value, was given it as a constant, or read it in memory that no traced op had spoilt."""


class Span(NamedTuple):
    """A tensor's part of its memory, in bytes."""

    start: int
    stop: int
    size: int  # less than the distance between those, if it has gaps

    def covers(self, other: Span) -> bool:
        is_dense = self.size == self.stop - self.start
        return self == other or (is_dense and self.start <= other.start and other.stop <= self.stop)

    def meets(self, other: Span) -> bool:
        return self.start < other.stop and other.start < self.stop


class Memory:
    """Lives as long as a tensor's storage."""

    def __init__(self) -> None:
        self.stains: list[tuple[Span, Taint]] = []
        self.was_logged = False
        """The log has had a write to it, so it must have the later ones too, even those that are finite."""


class Reading(NamedTuple):
    """A tensor at one moment."""

    memory: Memory
    span: Span
    dtype: str
    extremes: list[Any]  # the least and the greatest, or NaN twice; scalars on a device until the log is read

    @property
    def has_nan(self) -> bool:
        return any(map(math.isnan, self.extremes))

    @property
    def infinities(self) -> set[float]:
        """A NaN hides them."""
        return set(filter(math.isinf, self.extremes))

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.extremes))


class Traits(NamedTuple):
    """What an op can do to values that are not finite."""

    name: str
    selects: bool = False  # it may pass on only some of them
    overflows: bool = False  # that is its only way to make one
    keeps_sign: bool = False  # it does not turn -inf into +inf
    takes_mask: bool = False  # -inf is a valid input, as in softmax


class Place(NamedTuple):
    location: Location
    parent: object  # the same for layers that are siblings
    find_layer: Callable[[], Layer | None]


class Operation(NamedTuple):
    traits: Traits
    place: Place  # for a gradient, that of its forward op if it is known
    inputs: Sequence[Reading]
    outputs: Sequence[Reading]
    constants: Sequence[float] = ()
    example: list[Any] | None = None
    """One element: whether finite operands made it NaN or infinite, its value, and those operands."""
    gradient_of: str | None = None
    backward_at: Location | None = None


class Suspect(NamedTuple):
    number: int  # earlier ones have lower numbers
    kind: str
    operation: Operation  # with no memory, so that suspects form no chain
    result: Reading
    sure: bool = True  # its value is known to be still there
    source: Suspect | None = None  # the infinity that it made a NaN of, if that is not to blame

    @property
    def identity(self) -> object:
        """Sibling layers that do the same on one line, such as the two halves of a gated MLP, count as one."""
        traits, place = self.operation.traits, self.operation.place
        own = (traits.name, self.operation.gradient_of, place.location, place.parent)
        return own if self.kind == BORN else self.kind


class Taint(NamedTuple):
    """Where a tensor's NaNs came from, and where its infinities did."""

    nan: tuple[Suspect, ...] = ()
    inf: tuple[Suspect, ...] = ()

    def doubted(self) -> Taint:
        return Taint(*(tuple(suspect._replace(sure=False) for suspect in suspects) for suspects in self))


class _Check(NamedTuple):
    order: int
    rule: Rule
    reading: Reading


def _merged(suspects: Iterable[Suspect]) -> tuple[Suspect, ...]:
    kept: dict[object, Suspect] = {}
    for suspect in sorted(suspects, key=lambda suspect: (not suspect.sure, suspect.number)):
        kept.setdefault(suspect.identity, suspect)
    return tuple(kept.values())[:_MOST_SUSPECTS]


def _joined(taints: Sequence[Taint]) -> Taint:
    return Taint(*(_merged(itertools.chain(*suspects)) for suspects in zip(*taints)))


def _present(suspects: Iterable[Suspect]) -> tuple[Suspect, ...]:
    """For a value that is known to be there: if it has one possible source, that is the one."""
    merged = _merged(suspects)
    return (merged[0]._replace(sure=True),) if len(merged) == 1 else merged


def _recorded(reading: Reading) -> Taint:
    stains = [(span, taint) for span, taint in reading.memory.stains if reading.span.meets(span)]
    taint = _joined([taint if reading.span.covers(span) else taint.doubted() for span, taint in stains])
    return Taint(_present(taint.nan), taint.inf) if reading.has_nan else Taint((), _present(taint.inf))


def _write(reading: Reading, taint: Taint) -> None:
    written = reading.span
    stains = [
        (span, old.doubted() if written.meets(span) else old)
        for span, old in reading.memory.stains
        if not written.covers(span)
    ]
    stains += [(written, taint)] if any(taint) else []
    if len(stains) > _MOST_STAINS:
        whole = Span(min(span.start for span, _ in stains), max(span.stop for span, _ in stains), 0)
        stains = [(whole, _joined([taint for _, taint in stains]))]
    reading.memory.stains = stains


def _may_be_mask(suspect: Suspect) -> bool:
    """Masks are also made by `log(0)`, and by adding a type's lowest number, which then overflows."""
    lowest = {"float16": -65504.0, "float64": -1.79e308}.get(suspect.result.dtype, -3.38e38)
    operation = suspect.operation
    is_made_so = operation.traits.name == "log" or any(each.extremes[0] <= lowest for each in operation.inputs)
    return is_made_so and suspect.result.infinities == {-math.inf}


_NOWHERE = Memory()


class Lineage:
    def __init__(self, fetch: Callable[[list[list[Any]]], None]) -> None:
        """`fetch` replaces each device's scalars in these lists by numbers."""
        self._fetch = fetch
        self._log: list[Operation | _Check] = []
        self._checks: dict[int, Taint] = {}  # those that failed, by their order
        self._numbers = itertools.count()
        self.lock = threading.RLock()

    def add(self, entry: Operation | _Check) -> None:
        for output in entry.outputs if isinstance(entry, Operation) else ():
            output.memory.was_logged = True
        self._log.append(entry)
        if len(self._log) >= MOST_OPERATIONS:
            self.catch_up()

    def note_check(self, order: int, rule: Rule, reading: Reading) -> None:
        """By the time that a waiting check is read, its tensor may be gone."""
        self.add(_Check(order, rule, reading))

    def taint_of(self, order: int) -> Taint | None:
        self.catch_up()
        return self._checks.pop(order, None)

    def catch_up(self) -> None:
        with self.lock:
            entries = self._log[:]
            del self._log[: len(entries)]  # other threads may be adding to it
            self._fetch([numbers for entry in entries for numbers in _numbers_of(entry)])
            for entry in entries:
                if isinstance(entry, Operation):
                    self._apply(entry)
                elif not entry.reading.is_finite and not entry.rule.admits(*entry.reading.extremes):
                    self._checks[entry.order] = _recorded(entry.reading)
                    if len(self._checks) > _MOST_CHECKS:
                        del self._checks[next(iter(self._checks))]

    def _apply(self, operation: Operation) -> None:
        taints = [Taint() if output.is_finite else self._cause(operation, output) for output in operation.outputs]
        for output, taint in zip(operation.outputs, taints):
            if any(taint) or output.memory.stains:
                _write(output, taint)

    def _suspect(self, kind: str, operation: Operation, result: Reading, source: Suspect | None = None) -> Suspect:
        inputs = [reading._replace(memory=_NOWHERE) for reading in operation.inputs]
        bare = operation._replace(inputs=inputs, outputs=())
        return Suspect(next(self._numbers), kind, bare, result._replace(memory=_NOWHERE), True, source)

    def _inherited(self, operation: Operation, output: Reading) -> Taint:
        taints, selects = [], operation.traits.selects
        for reading in operation.inputs:
            was_dropped = selects and not (reading.has_nan or output.has_nan or reading.infinities & output.infinities)
            if reading.is_finite or was_dropped:
                continue
            nan, inf = _recorded(reading)
            if not (nan if reading.has_nan else inf):
                found = (self._suspect(FOUND, operation, reading),)
                nan, inf = (found, inf) if reading.has_nan else ((), found)
            taints.append(Taint(nan, inf))
        return _joined(taints).doubted() if selects else _joined(taints)

    def _cause(self, operation: Operation, output: Reading) -> Taint:
        nan, inf = self._inherited(operation, output)
        traits, example = operation.traits, operation.example
        made = example[1] if example and example[0] else 0.0
        born = (self._suspect(BORN, operation, output),)
        placed = (born[0]._replace(kind=PLACED),) if any(map(math.isinf, operation.constants)) else ()
        if output.has_nan:
            if math.isnan(made) or any(map(math.isnan, operation.constants)):
                return Taint(_merged(nan + born), inf)
            if nan:
                return Taint(_present(nan), _merged(inf + placed + born * math.isinf(made)))
            guilty = [each for each in inf if each.kind == BORN and not (traits.takes_mask and _may_be_mask(each))]
            source = next(iter(inf + placed), None)
            return Taint(_present(guilty) or (born[0]._replace(source=source),), inf)
        rose = math.inf in output.infinities and all(each.extremes[1] < math.inf for each in operation.inputs)
        if math.isinf(made) or (rose and traits.keeps_sign and not placed):
            return Taint((), _merged(inf + born))
        # With neither, the infinity was hidden by a NaN that this op has taken away.
        return Taint((), _merged(_present(inf) + placed) or _present(nan) or born)


def _numbers_of(entry: Operation | _Check) -> list[list[Any]]:
    if isinstance(entry, _Check):
        return [entry.reading.extremes]
    return [*(reading.extremes for reading in (*entry.inputs, *entry.outputs)), entry.example or []]
