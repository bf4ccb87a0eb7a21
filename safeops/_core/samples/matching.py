"""Find a refused value in the latest batches.

That a batch holds the same number proves nothing: 7 may be a bad label and a good token. So a field must break the
rule just as the checked tensor did, and must not have broken it in a batch that went through unrefused.
"""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from safeops._core.checks import violations
from safeops._core.checks.rules import KINDS
from safeops._core.checks.violations import Violation
from safeops._core.samples import rows
from safeops._core.samples.batches import Batch, Feed, Field, Recent

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MOST_AHEAD = 16
_MOST_STEPS = 8
_MOST_COLUMNS = 64
_TELLING_SIZE = 4  # fewer values than this are often equal by chance
_LABELS = re.compile(r"(.*_)?(labels?|cls|class(es)?|class_ids?|category_ids?)", re.I)
_MASKS = re.compile(r"mask|bias", re.I)


class Sighting(NamedTuple):
    batch: Batch
    field: Field
    values: NDArray[Any]
    marked: NDArray[Any]  # the offenders among them
    rows: list[int] | None


class Search:
    """For one refusal. `order` is when its check was made, and `checked` its values if they are known."""

    def __init__(self, recent: Recent, violation: Violation, order: int, step: int, checked: Any) -> None:
        self._violation, self._order, self._step, self._checked = violation, order, step, checked
        self._thread = threading.get_ident()
        self._feeds: dict[Feed, list[Batch]] = {}
        for batch in recent.batches():
            self._feeds.setdefault(batch.feed, []).append(batch)
        earlier = ([batch for batch in batches if batch.order < order] for batches in self._feeds.values())
        self._earlier = sorted(filter(None, earlier), key=lambda batches: -batches[-1].order)
        live = [batches for batches in self._earlier if self._is_live(batches[-1])]
        if any(self._is_direct(batches[-1]) for batches in live):  # then other threads' loaders are their own affair
            live = [batches for batches in live if batches[-1].thread == self._thread]
        self._live = live

    def _is_direct(self, latest: Batch) -> bool:
        return latest.feed.direct and latest.thread == self._thread

    def _is_live(self, latest: Batch) -> bool:
        feed = latest.feed
        if feed.fetching == self._thread:  # the fault is in the making of a batch
            return False
        if self._is_direct(latest) and feed.ended is not None and feed.ended < self._order:
            return False
        # Several optimizers may each step on one batch.
        is_newest = feed.ended is None and latest is self._earlier[0][-1]
        return self._step - latest.step <= self._reach(latest) + (_MOST_STEPS if is_newest else 1)

    def _reach(self, latest: Batch) -> int:
        """How many of a loader's batches may have been waiting for their turn."""
        if latest.thread != self._thread:
            return max(_MOST_AHEAD, latest.feed.lead if latest.step > latest.feed.first_step else 0)
        if latest.feed.direct and self._violation.rule.kind != "gradient":
            return 1
        return latest.feed.lead if latest.step > latest.feed.first_step else min(latest.feed.lead, _MOST_AHEAD)

    def in_use(self) -> list[list[Batch]]:
        """For each loader, the batches that the refused call may have been working on."""
        return [batches[-self._reach(batches[-1]) :] for batches in self._live]

    def sightings(self) -> list[Sighting]:
        """Those that the best evidence gives. They may contradict each other."""
        found = list(self._equal(self._live)) or list(self._in_place()) or list(self._equal(self._earlier))
        if not found:
            found = list(self._by_name() if math.isfinite(self._violation.value) else self._not_finite())
        return [sighting for sighting in found if not sighting.batch.blamed] or [
            sighting for sighting in found if sighting.batch is found[-1].batch
        ]

    def excuse(self) -> None:
        """Only a step's first fault is read, so the other batches of this one may be bad and yet go unrefused."""
        for batches in self.in_use():
            for batch in self._feeds[batches[0].feed]:
                batch.excused |= batch.order >= batches[0].order

    def were_finite(self) -> bool:
        """Whether every number of the batches in use can still be seen, and is finite."""
        batches = [batch for batches in self.in_use() for batch in batches]
        floats = (batch.read(field) for batch in batches for field in batch.fields if _is_float(field))
        is_seen = bool(batches) and all(batch.whole for batch in batches)
        return is_seen and all(values is not None and np.isfinite(values).all() for values in floats)

    def _sighting(self, batch: Batch, field: Field, values: NDArray[Any], marked: NDArray[Any]) -> Sighting:
        return Sighting(batch, field, values, marked, rows.holding(batch, field, marked, self._feeds[batch.feed]))

    def _offenders(self, values: NDArray[Any]) -> NDArray[Any]:
        if not math.isfinite(self._violation.value):
            return np.asarray(~np.isfinite(values))
        with np.errstate(invalid="ignore"):
            return np.asarray(self._violation.rule.offenders(violations.comparable(values)))

    def _arrangements(self, batch: Batch) -> Iterator[tuple[Field, NDArray[Any], _Cut, NDArray[Any]]]:
        """Each way to cut a field so that it breaks the rule at the same place, by the same value, and as often."""
        violation = self._violation
        size = math.prod(violation.shape)
        for field in batch.fields:
            cuts = [cut for cut in _cuts(field.shape) if cut.size == size]
            values = batch.read(field) if cuts and self._could_be_checked(field) else None
            if values is None or not (marked := self._offenders(values)).any():
                continue
            for cut in cuts:
                arranged, bad = cut.of(values), cut.of(marked)
                offsets = np.flatnonzero(bad)
                is_alike = offsets.size == violation.offenders and offsets[0] == violation.offset
                if is_alike and np.array_equal(arranged[offsets[0]], violation.value, equal_nan=True):
                    yield field, values, cut, arranged

    def _could_be_checked(self, field: Field) -> bool:
        return KINDS[self._violation.rule.kind].is_index or _is_float(field)

    def _within(self, batch: Batch, field: Field, values: NDArray[Any], cut: _Cut) -> Sighting:
        marked = np.zeros(values.shape, bool)
        marked[cut.part] = self._offenders(values)[cut.part]
        return self._sighting(batch, field, values, marked)

    def _equal(self, loaders: list[list[Batch]]) -> Iterator[Sighting]:
        """The checked tensor is a field, value for value."""
        if self._checked is None or self._checked.size < _TELLING_SIZE:
            return
        for batches in loaders:
            for batch in batches:
                for field, values, cut, arranged in self._arrangements(batch):
                    if self._is_checked(cut, arranged):
                        yield self._within(batch, field, values, cut)

    def _is_checked(self, cut: _Cut, arranged: NDArray[Any]) -> bool:
        real = cut.of(np.ones(cut.shape, bool))  # which leaves out the padding
        return bool(np.array_equal(arranged[real], self._checked.reshape(-1)[real], equal_nan=True))

    def _in_place(self) -> Iterator[Sighting]:
        """Only the offenders are known to be the same."""
        for batches in self._live:
            latest = batches[-1]
            reach = max(self._reach(latest), 0 if self._is_direct(latest) else latest.feed.lead)
            for batch in batches[-reach - 1 :]:  # a loop may itself keep one batch in hand
                for field, values, cut, arranged in self._arrangements(batch):
                    agrees = self._checked is None or self._is_checked(cut, arranged)
                    if agrees and not self._is_tolerated(batch, field, cut):
                        yield self._within(batch, field, values, cut)

    def _by_name(self) -> Iterator[Sighting]:
        """A detector draws its targets from the labels, so their places are lost. The key says what they are."""
        violation = self._violation
        if violation.rule.kind not in ("label", "float_label", "index"):
            return
        refused = {violation.value}
        if self._checked is not None:
            refused = set(self._checked[self._offenders(self._checked)].tolist())
        size = math.prod(violation.shape)
        for batch in (batch for batches in self.in_use() for batch in batches):
            found, shown = [], set()
            for field in batch.fields:
                # With a value for each checked one, it would have matched in place had it been the source.
                is_ruled_out = field.shape[:1] == (len(batch.indices or ()),) and math.prod(field.shape) == size
                values = None if is_ruled_out or not _LABELS.fullmatch(_key(field)) else batch.read(field)
                if values is not None and (marked := self._offenders(values)).any():
                    if self._is_tolerated(batch, field):
                        continue
                    shown.update(values[marked].tolist())
                    found.append(self._sighting(batch, field, values, marked))
            if shown == refused:  # or else the labels were renumbered on the way
                yield from found

    def _not_finite(self) -> Iterator[Sighting]:
        """A NaN spreads, so any field may be its source. Where only some rows were reached, it must be in those."""
        violation = self._violation
        is_partial = violation.rule.kind != "gradient" and violation.offenders < math.prod(violation.shape)
        for batches in self.in_use():
            # Batches are used in turn, so a later one that is bad as well has yet to do harm.
            for batch in sorted(batches, key=lambda batch: batch.blamed):
                found = []
                for field in filter(_is_float, batch.fields):
                    values = batch.read(field)
                    if values is None:
                        continue
                    marked = np.asarray(np.isnan(values) if _MASKS.search(_key(field)) else ~np.isfinite(values))
                    if marked.any() and not self._is_tolerated(batch, field):
                        found.append(self._sighting(batch, field, values, marked))
                if is_partial and violation.shape[0] == len(batch.indices or ()):
                    found = [each for each in found if each.rows is None or each.rows[0] == violation.position[0]]
                yield from found
                if found and violation.rule.kind != "gradient":
                    break

    def _is_tolerated(self, batch: Batch, field: Field, cut: _Cut | None = None) -> bool:
        """Whether the field's record shows that this rule is not for it."""
        custom = batch.feed.collation.custom
        family = rows.family(field.path, custom and cut is None)
        is_slight = cut is not None and cut.size < _TELLING_SIZE
        # A gradient answers for all the batches of its step.
        first = self._first_in_use(batch) if self._violation.rule.kind == "gradient" else batch.order
        later = 0
        for other in self._feeds[batch.feed]:
            has_passed = other.order < first and not other.excused
            if has_passed or (is_slight and other.order > batch.order):
                same = (each for each in other.fields if rows.family(each.path, custom and cut is None) == family)
                arrays = (other.read(each) for each in same if len(each.shape) == len(field.shape))
                if any(self._offends(values, cut) for values in arrays if values is not None):
                    later += 1
                    if has_passed or later > 1:
                        return True
        return False

    def _first_in_use(self, batch: Batch) -> int:
        return next((batches[0].order for batches in self.in_use() if batch in batches), batch.order)

    def _offends(self, values: NDArray[Any], cut: _Cut | None) -> bool:
        column = cut.column if cut else None
        return bool(self._offenders(values if column is None else values[..., column : column + 1]).any())


def _is_float(field: Field) -> bool:
    return re.search(r"float|fp\d|bf16", str(field.dtype), re.I) is not None


def _key(field: Field) -> str:
    return next((key for key in reversed(field.path) if isinstance(key, str)), "")


class _Cut(NamedTuple):
    """One of the ways in which a model makes a checked tensor from a field."""

    shape: tuple[int, ...]  # the field's
    size: int  # the result's
    part: Any = ...
    pad: tuple[int, int] = (0, 0)  # before and after, along the last dimension
    transposed: bool = False
    column: int | None = None

    def of(self, values: NDArray[Any]) -> NDArray[Any]:
        part = values[self.part]
        if any(self.pad):
            part = np.pad(part, [(0, 0)] * (part.ndim - 1) + [self.pad])
        return (part.T if self.transposed else part).reshape(-1)


def _cuts(shape: tuple[int, ...]) -> Iterator[_Cut]:
    size = math.prod(shape)
    yield _Cut(shape, size)
    if len(shape) < 2 or shape[-1] < 2 or not size:
        return
    lines = size // shape[-1]
    # A language model predicts the next token, and either drops a column for that or pads another on.
    for part, pad in ((np.s_[..., 1:], (0, 1)), (np.s_[..., :-1], (1, 0))):
        yield _Cut(shape, size, part, pad)
        yield _Cut(shape, size - lines, part)
        if len(shape) == 2:
            yield _Cut(shape, size - lines, part, transposed=True)
    if len(shape) == 2:
        yield _Cut(shape, size, transposed=True)
    if shape[-1] <= _MOST_COLUMNS:  # a table, such as a class beside its box
        yield from (_Cut(shape, lines, np.s_[..., column], column=column) for column in range(shape[-1]))
