"""Find the bad rows of a batch that failed, by running parts of it again.

A row is bad if the step fails on it, and passes on as many other rows. So one fault never hides another, and a fault
that any rows would meet is blamed on none.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from safeops._causes.scan.failures import Failure
from safeops._causes.scan.sources import RowSource, in_batches
from safeops._causes.scan.trials import Trials

_WIDTHS = (1, 2, 4, 8)  # a layer may refuse a batch of one, and a statistic of two may be degenerate
_MOST_TRIED = 16  # parts of each width, among each set of rows
EVERY_PART = "every part of them that was tried fails too, so the cause is in the model or the step"
COMBINATION = "each of them passes alone, so the cause is their combination, or chance"


class Narrowed(NamedTuple):
    bad: list[tuple[Any, Failure]]
    blameless: str | None = None
    """Why the batch fails, if that is no row's doing."""


class Narrowing:
    def __init__(self, source: RowSource, trials: Trials, clean: Sequence[Any]) -> None:
        """`clean` are the rows of a batch that has passed, if any has."""
        self._source, self._trials, self._clean = source, trials, list(clean)
        self._good: list[Any] = []  # the fewest rows that pass; they fill up any part that is smaller

    def verdict(self, rows: list[Any], failure: Failure) -> Narrowed:
        likeliest = _likeliest(rows, failure) or 0
        self._good = self._passing_rows(rows[likeliest + 1 :] + rows[:likeliest])
        if not self._good:
            return Narrowed([], EVERY_PART)
        bad = list(self._bad_among(rows, failure))
        return Narrowed(bad, None if bad else COMBINATION)

    def _passing_rows(self, own: list[Any]) -> list[Any]:
        """The batch's own come first, since a collate function may need rows of like size."""
        pools = (own, self._clean, self._source.far_apart())
        for width in _WIDTHS:
            for pool in pools:
                parts = [part for part in in_batches(pool, width) if len(part) == width][:_MOST_TRIED]
                for part in parts[:1] if pool is self._clean else parts:  # there, only the width can be at fault
                    if self._run(part) is None:
                        return part
        return self._clean

    def _run(self, rows: list[Any], explain: bool = False) -> Failure | None:
        return self._trials.run(self._source.load(rows + self._good[len(rows) :]), explain=explain)

    def _bad_among(self, rows: list[Any], failure: Failure) -> Iterator[tuple[Any, Failure]]:
        if len(rows) == 1:
            confirmed = self._confirmed(rows, failure)
            if confirmed is not None:
                yield rows[0], confirmed
            return
        # Trying the likeliest row and then the rest takes two runs. Halving takes two for each level.
        at, half = _likeliest(rows, failure), len(rows) // 2
        if at is not None and (own := self._run(rows[at : at + 1])) is not None:
            yield from self._bad_among(rows[at : at + 1], own)
            parts = [rows[:at] + rows[at + 1 :]]
        else:
            parts = [rows[:half], rows[half:]]
        for part in parts:
            if (failed := self._run(part)) is not None:
                yield from self._bad_among(part, failed)

    def _confirmed(self, row: list[Any], first: Failure) -> Failure | None:
        """With random augmentation, a good row may fail once, as when a mosaic mixes a bad one into it."""
        error = first.error
        is_nan = isinstance(error.value, float) and not math.isfinite(error.value)
        again = self._run(row, explain=is_nan)
        if again is not None and self._run(row) is not None:
            return again
        return next(filter(None, (again, first))) if sum(self._run(row) is not None for _ in range(7)) > 4 else None


def _likeliest(rows: list[Any], failure: Failure) -> int | None:
    """The row that is as far into the batch as the first offender was into the refused tensor."""
    violation = failure.violation
    return None if violation is None else violation.offset * len(rows) // math.prod(violation.shape)
