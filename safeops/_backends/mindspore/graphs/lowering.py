"""One call's bounds as graph ops: test the values, keep them for the host, and replace what is bad.

Launches are what a check costs. So the graph only copies the values and counts a failure, and the host examines the
copy after a fault. Indices of one shape, and the columns of coordinates, share one test. Values that are too many to
copy, or whose shape varies, are reduced to a tally instead.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import ops

from safeops._backends.mindspore.adapter import FLOATS, numpy_type
from safeops._backends.mindspore.graphs.kernels import Code
from safeops._backends.mindspore.graphs.record import CheckPlace, Copy, GraphRecord, Summary
from safeops._backends.mindspore.symbols import Extent, Symbol
from safeops._core.checks import violations
from safeops._core.checks.rules import ELEMENT, KINDS, Bound, Rule
from safeops._core.runtime import records, replacing

_MOST_INTEGERS = 2**22  # copying an index costs far less than the lookup that it is for


class _Tested(NamedTuple):
    """Each is a name in the generated code."""

    bad: str
    nearest: str | None  # for integers, the nearest valid values


class Lowering:
    def __init__(self, code: Code, record: GraphRecord, place: CheckPlace, *, has_int64: bool) -> None:
        self._code, self._record, self._place, self._has_int64 = code, record, place, has_int64
        self._given: dict[Symbol, str] = {}
        self._excess: dict[Symbol, str] = {}
        self._writes: list[str] = []
        self.replaced: dict[Symbol, str] = {}
        """By argument, the expression to pass in its place."""

    def add(self, bounds: Sequence[Bound], paths: Mapping[Symbol, str]) -> None:
        """`paths` has the expression by which the generated function reaches each argument."""
        bounds = [bound._replace(source=bound.source.origin) for bound in bounds if not _always_holds(bound)]
        named = set(re.findall(r"\w+", " ".join(bound.values.text for bound in bounds)))
        for argument in (each for each in paths if each.text in named):
            self._open(argument, paths[argument])
        if self._are_columns(bounds):
            self._test_together(bounds, bounds[0].source)
        elif self._are_alike(bounds):
            self._test_stacked(bounds)
        else:
            for bound in bounds:
                self._test_alone(bound)
        # Left as statements, the writes would turn each constant that the function returns into a variable.
        writes = self._code.let(f"detached(({', '.join(self._writes)}))") if bounds else None
        for source in dict.fromkeys(bound.source for bound in bounds):
            name = self.replaced.get(source, self._given[source])
            # It is not detached again: under an eager gradient, 2.0 would give the backward pass zeros in its place.
            if source in self.replaced and source.dtype not in (*FLOATS, self._working(source.dtype)):
                name = f"cast({name}, {self._code.use(source.dtype)})"
            self.replaced[source] = f"after({name}, {writes})"

    def _working(self, dtype: Any) -> Any:
        """The type in which values are tested."""
        if dtype in FLOATS:
            return dtype if dtype == ms.float64 else ms.float32
        return dtype if dtype == ms.int64 and self._has_int64 else ms.int32

    def _open(self, source: Symbol, given: str) -> None:
        code, dtype, name = self._code, self._working(source.dtype), source.text
        if source.value is not None:  # the compiler drops what a function does, if it can work out its result
            given = code.use(self._record.parameter(source.value, source.dtype))
        self._given[source] = given
        code.lines.append(f"{name} = detached({given})")
        if source.dtype == ms.int64 != dtype:  # what the cast cuts off is 0 for every value that fits
            cut = f"cast({name}, float32) - cast(cast({name}, int32), float32)"
            self._excess[source] = code.let(cut)
        if dtype != source.dtype:
            code.lines.append(f"{name} = cast({name}, {code.use(dtype)})")

    def _can_share(self, bound: Bound) -> bool:
        rule, source = bound.rule, bound.source
        is_plain = rule.kind == "index" and not rule.at_once and not isinstance(rule.high, Extent)
        return is_plain and source not in self._excess and _is_copied(source)

    def _are_columns(self, bounds: Sequence[Bound]) -> bool:
        if not bounds or not all(self._can_share(bound) and bound.source is bounds[0].source for bound in bounds):
            return False
        return bool(bounds[0].source.shape) and all(bound.rule.column is not None for bound in bounds)

    def _are_alike(self, bounds: Sequence[Bound]) -> bool:
        is_plain = all(self._can_share(bound) and bound.values is bound.source for bound in bounds)
        return is_plain and len(bounds) > 1 and len({(bound.source.dims, bound.source.dtype) for bound in bounds}) == 1

    def _test_stacked(self, bounds: Sequence[Bound]) -> None:
        code, like = self._code, bounds[0].source
        stacked = code.let(f"{code.use(ops.Stack(-1))}(({', '.join(bound.source.text for bound in bounds)}))")
        rows = Symbol(stacked, (*like.shape, len(bounds)), like.dtype)
        self._test_together(bounds, rows)
        columns = code.let(f"{code.use(ops.Unstack(-1))}({self.replaced.pop(rows)})")
        self.replaced.update({bound.source: f"{columns}[{column}]" for column, bound in enumerate(bounds)})

    def _test_together(self, bounds: Sequence[Bound], rows: Symbol) -> None:
        """Each bound is for one column of `rows`."""
        code, dtype = self._code, self._working(rows.dtype)
        rules = {k if bound.rule.column is None else bound.rule.column: bound.rule for k, bound in enumerate(bounds)}
        anything = Rule("index", "", -math.inf, math.inf)
        least, most = zip(*(_limits(rules.get(column, anything), dtype) for column in range(rows.shape[-1])))
        nearest = code.let(f"minimum(maximum({rows.text}, {code.number(least, dtype)}), {code.number(most, dtype)})")
        kept = self._record.parameter(np.broadcast_to(np.clip(0, least, most), rows.shape), dtype)
        self._record.checks += [Copy(self._place, rule, [kept], column) for column, rule in rules.items()]
        self._note(bounds[0].rule, f"some(differs({nearest}, {rows.text}))", [(kept, rows.text)])
        self.replaced[rows] = nearest

    def _test_alone(self, bound: Bound) -> None:
        code, rule, values, source = self._code, bound.rule, bound.values, bound.source
        dtype, tested = self._working(values.dtype), rule.tested(values)
        name = code.let(tested.text)
        bad, nearest = self._test_floats(rule, name, dtype) if dtype in FLOATS else self._test_whole(rule, name, dtype)
        planes = [(values.text, dtype)]
        if source in self._excess and tested is source:
            planes.append((self._excess[source], ms.float32))
            bad = code.let(f"either({bad}, differs({self._excess[source]}, {code.number(0, ms.float32)}))")
        any_bad = code.let(f"some({bad})" if tested.shape else bad)
        if _is_copied(values) and not isinstance(rule.high, Extent):
            blanks = [_valid(rule), 0]
            kept = [self._record.parameter(np.full(values.shape, v), each) for (_, each), v in zip(planes, blanks)]
            self._record.checks.append(Copy(self._place, rule, kept))
            self._note(rule, any_bad, [(parameter, text) for parameter, (text, _) in zip(kept, planes)])
        else:
            self._note(rule, any_bad, self._tally(rule, tested, bad, [(name, dtype), *planes[1:]]))
        harmless = KINDS[rule.kind].harmless
        if harmless is None:
            return
        is_float = source.dtype in FLOATS
        current = self.replaced.get(source, self._given[source] if is_float else source.text)
        by_element = tested is source and bound.blames == ELEMENT and not rule.at_once and source not in self.replaced
        if by_element and nearest is not None:
            self.replaced[source] = nearest
            return
        filling = f"zeros_like(detached({current}))" + (f" + {harmless}" if harmless else "")
        culprits = bad if by_element else code.spread(any_bad, current, source.dims)
        self.replaced[source] = code.let(f"select({culprits}, {filling}, {current})")

    def _test_whole(self, rule: Rule, name: str, dtype: Any) -> _Tested:
        code = self._code
        if isinstance(rule.high, Extent):
            last = rule.high - 1 if KINDS[rule.kind].brackets[1] == ")" else rule.high
            least, most = self._number(rule.low, dtype), self._number(last, dtype)
        else:
            least, most = (code.number(limit, dtype) for limit in _limits(rule, dtype))
        nearest = code.let(f"minimum(maximum({name}, {least}), {most})")
        kind = np.iinfo(numpy_type(dtype))
        for ignored in (value for value in rule.ignore if value % 1 == 0 and kind.min <= value <= kind.max):
            nearest = code.let(f"select(equal({name}, {code.number(ignored, dtype)}), {name}, {nearest})")
        return _Tested(code.let(f"differs({nearest}, {name})"), nearest)

    def _test_floats(self, rule: Rule, name: str, dtype: Any) -> _Tested:
        kind = KINDS[rule.kind]
        if (rule.low, rule.high, kind.brackets) == (-math.inf, math.inf, "[]"):
            return _Tested(self._code.let(f"is_nan({name})"), None)
        if (rule.low, rule.high, kind.brackets) == (-math.inf, math.inf, "()"):
            good = f"is_finite({name})"
        else:
            low, high = ("at_least" if bracket in "[]" else "above" for bracket in kind.brackets)
            ends = self._number(rule.low, dtype), self._number(rule.high, dtype)
            good = f"both({low}({name}, {ends[0]}), {high}({ends[1]}, {name}))"
        if kind.whole:
            good = f"both({good}, equal(floor({name}), {name}))"
        for ignored in rule.ignore:
            good = f"either({good}, equal({name}, {self._code.number(ignored, dtype)}))"
        return _Tested(self._code.let(f"negated({good})"), None)

    def _number(self, value: Any, dtype: Any) -> str:
        code = self._code
        return f"cast({value}, {code.use(dtype)})" if isinstance(value, Extent) else code.number(value, dtype)

    def _tally(self, rule: Rule, tested: Symbol, bad: str, planes: list[tuple[str, Any]]) -> list[tuple[Any, str]]:
        """Each parameter of a `Summary`, with what to store in it."""
        code, varies = self._code, -1 in tested.dims

        def flat(name: str, dtype: Any) -> str:  # argmax refuses a tensor that turns out to be empty
            return (
                f"concat((reshape({name}, (-1,)), {code.number([0], dtype)}))" if varies else f"reshape({name}, (-1,))"
            )

        flags = code.let(flat(f"cast({bad}, float32)", ms.float32))
        offset = code.let(f"cast(first_largest({flags})[0], int32)")
        facts = [f"reshape(total(cast({flags}, int32)), (1,))", offset]
        facts += [f"reshape({end}, (1,))" for end in (rule.low, rule.high) if isinstance(end, Extent)]
        numbers = self._record.parameter(np.zeros(len(facts) + varies * tested.ndim), ms.int32)
        facts += [f"sizes({planes[0][0]})"] * varies
        kept = [self._record.parameter(np.zeros(1), dtype) for _, dtype in planes]
        self._record.checks.append(Summary(self._place, rule, [numbers, *kept], tested.dims))
        values = [f"gather({flat(name, dtype)}, {offset}, 0)" for name, dtype in planes]
        return list(zip([numbers, *kept], [f"concat(({', '.join(facts)}))", *values]))

    def _note(self, rule: Rule, any_bad: str, stores: list[tuple[Any, str]]) -> None:
        """Once a check has failed nothing more is stored, so the first fault stays.

        The count is added to in place: recomputation runs a check again with what it read the first time.
        """
        code = self._code
        count = code.use(self._record.count(warns=KINDS[rule.kind].warns))
        was_clean = code.let(f"equal({count}, {code.number(0, ms.int32)})")
        for parameter, value in stores:
            name = code.use(parameter)
            is_free = code.spread(was_clean, name, parameter.shape)
            self._writes.append(code.let(f"assign({name}, select({is_free}, {value}, {name}))"))
        self._writes.append(code.let(f"add_to({count}, cast({any_bad}, int32))"))


def _always_holds(bound: Bound) -> bool:
    """Constants, such as those of `arange`, are examined now."""
    values, rule = bound.values, bound.rule
    if 0 in rule.tested(values).dims:
        return True
    return values.value is not None and not isinstance(rule.high, Extent) and not violations.examine(rule, values.value)


def _is_copied(values: Symbol) -> bool:
    return -1 not in values.dims and values.size <= (records.SMALL if values.dtype in FLOATS else _MOST_INTEGERS)


def _limits(rule: Rule, dtype: Any) -> tuple[int, int]:
    kind = np.iinfo(numpy_type(dtype))
    return replacing.whole_limits(rule, kind.min, kind.max)


def _valid(rule: Rule) -> Any:
    """What a copy holds until its check has run."""
    return next((value for value in (0, 1) if rule.admits(value, value)), rule.low)
