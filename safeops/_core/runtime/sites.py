"""The table of call sites. A fault record on a device holds only numbers, and this turns them back into a fault."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from safeops._core.checks.messages import Site
from safeops._core.checks.rules import Number, Rule
from safeops._core.checks.violations import Violation
from safeops._core.settings import Settings

MOST_DIMS = 6
Facts = Sequence[int]
"""What a record keeps of a check: its order, its row in the table, the two ends of its range, the number of its
dimensions, a bit for each of those that only repeats, and their sizes. native/check.cu has the same layout."""


class Fault(NamedTuple):
    order: int  # among all the checks of the process
    site: Site
    settings: Settings | None  # the scope may have ended by the time that the fault is read; None for those in force
    violation: Violation
    values: Any = None  # the tensor, if the host has just read it


class SiteRow(NamedTuple):
    site: Site
    settings: Settings
    rule: Rule
    sized: bool  # the range changes from call to call, so it is among the facts and not in `rule`


class Sites:
    """It grows with the program's lines, and not with its calls."""

    def __init__(self) -> None:
        self._rows: dict[int, SiteRow] = {}
        self._numbers: dict[Settings, dict[SiteRow, int]] = {}
        self._holders: Counter[Settings] = Counter()
        self._count = itertools.count()
        self._lock = threading.RLock()  # `release` may run in the middle of any call, from the garbage collector

    def number(self, row: SiteRow) -> int:
        with self._lock:
            numbers = self._numbers.setdefault(row.settings, {})
            if row not in numbers:
                numbers[row] = next(self._count)
                self._rows[numbers[row]] = row
            return numbers[row]

    def hold(self, settings: Settings) -> None:
        with self._lock:
            self._holders[settings] += 1

    def release(self, settings: Settings) -> None:
        """Forget the rows of these settings, once each who held them has let go."""
        with self._lock:
            self._holders[settings] -= 1
            if not self._holders[settings]:
                del self._holders[settings]
                for number in self._numbers.pop(settings, {}).values():
                    del self._rows[number]

    def facts(
        self, order: int, site: Site, settings: Settings, rule: Rule, shape: Sequence[int], stored: Sequence[int]
    ) -> Facts:
        sized = isinstance(rule.low, int) and isinstance(rule.high, int)
        row = SiteRow(site, settings, rule._replace(low=0, high=0) if sized else rule, sized)
        low, high = (int(rule.low), int(rule.high)) if sized else (0, 0)
        repeats = sum(1 << dim for dim, size in enumerate(shape) if size != stored[dim])
        return [order, self.number(row), low, high, len(shape), repeats, *shape, *[0] * (MOST_DIMS - len(shape))]

    def fault(
        self,
        facts: Facts,
        count: int,
        offset: int,
        value: Number,
        largest: Number | None = None,
        consecutive: bool = False,
    ) -> Fault:
        """`count` and `offset` leave repeats out."""
        order, number, low, high, dims, repeats, *sizes = facts
        row, shape = self._rows[number], tuple(sizes[:dims])
        rule = row.rule._replace(low=low, high=high) if row.sized else row.rule
        stored = tuple(1 if repeats >> dim & 1 else size for dim, size in enumerate(shape))
        violation = Violation(rule, stored, offset, value, count, largest, consecutive).expanded(shape)
        return Fault(order, row.site, row.settings, violation)
