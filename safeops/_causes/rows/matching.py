"""Find the field of a batch that holds a refused value.

That a batch holds the same number proves nothing: 7 may be a bad label and a good token. So a field must break the
rule just as the checked tensor did.
"""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from safeops._causes.rows.fields import Field
from safeops._core.checks import violations
from safeops._core.checks.rules import KINDS
from safeops._core.checks.violations import Violation

if TYPE_CHECKING:
    from numpy.typing import NDArray

TELLING_SIZE = 4  # fewer values than this are often equal by chance
_MOST_COLUMNS = 64
_LABELS = re.compile(r"(.*_)?(labels?|cls|class(es)?|class_ids?|category_ids?)", re.I)
_MASKS = re.compile(r"mask|bias", re.I)


class Match(enum.IntEnum):
    """How well a field matches the checked tensor, best first."""

    EQUAL = 0  # value for value
    IN_PLACE = 1  # the first offender is the same, in the same place, and there are as many
    LOOSE = 2  # it holds the offending values somewhere


class Sighting(NamedTuple):
    match: Match
    field: Field
    part: Any  # the index of what the model took from the field
    marked: NDArray[Any]  # the offenders in that part

    @property
    def values(self) -> list[float]:
        return list(self.field.values[self.marked].tolist())


def by_field(sightings: Sequence[Sighting]) -> list[list[Sighting]]:
    """Grouped so that those of one field stand together, even if each sample has an array of its own."""
    kinds: list[list[Sighting]] = []
    for sighting in sightings:
        same = next((kind for kind in kinds if kind[0].field.is_like(sighting.field)), None)
        if same is None:
            kinds.append(same := [])
        same.append(sighting)
    return kinds


class Offence(NamedTuple):
    violation: Violation
    checked: Any  # the refused values as an array, or None if only the first offender is known

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.violation.value)

    @property
    def spans_step(self) -> bool:
        """A gradient answers for all the batches of its step."""
        return self.violation.rule.kind == "gradient"

    @property
    def size(self) -> int:
        return math.prod(self.violation.shape)

    def offenders(self, field: Field, part: Any = ...) -> NDArray[Any]:
        """A mask of the values in one part of a field that break the rule."""
        values, marked = field.values, np.zeros(field.values.shape, bool)
        if not self.is_finite:  # -inf is how a mask says no
            bad = np.isnan(values) if _MASKS.search(field.key) else ~np.isfinite(values)
        else:
            with np.errstate(invalid="ignore"):
                bad = self.violation.rule.offenders(violations.comparable(values))
        try:
            marked[part] = np.asarray(bad)[part]
        except IndexError:  # another batch's field may have fewer columns
            marked[...] = False
        return marked

    def is_shown(self, sighting: Sighting, fields: Sequence[Field]) -> bool:
        """Whether these fields, of other rows, hold one of the sighting's offenders in its field."""
        wanted = sighting.field.values[sighting.marked]
        held = (field.values[self.offenders(field, sighting.part)] for field in fields if field.is_like(sighting.field))
        return any(np.isin(values, wanted).any() if self.is_finite else values.size for values in held)

    def is_broken(self, sighting: Sighting, fields: Sequence[Field]) -> bool:
        """Whether these fields, of other rows, break the rule in the sighting's field, by any value."""
        return any(self.offenders(field, sighting.part).any() for field in fields if field.is_like(sighting.field))

    def in_place(self, fields: Sequence[Field]) -> Iterator[Sighting]:
        violation = self.violation
        for field in fields:
            cuts = [cut for cut in _cuts(field.values.shape) if cut.size == self.size]
            could_be_checked = KINDS[violation.rule.kind].is_index or field.values.dtype.kind == "f"
            if not (cuts and could_be_checked and (marked := self.offenders(field)).any()):
                continue
            for cut in cuts:
                arranged, offsets = cut.of(field.values), np.flatnonzero(cut.of(marked))
                is_alike = offsets.size == violation.offenders and offsets[0] == violation.offset
                if not is_alike or not np.array_equal(arranged[offsets[0]], violation.value, equal_nan=True):
                    continue
                if self.checked is None or self._equals_checked(cut, arranged):
                    match = Match.IN_PLACE if self.checked is None or self.size < TELLING_SIZE else Match.EQUAL
                    yield Sighting(match, field, cut.part, self.offenders(field, cut.part))

    def _equals_checked(self, cut: _Cut, arranged: NDArray[Any]) -> bool:
        real = cut.of(np.ones(cut.shape, bool))  # which leaves out the padding
        return bool(np.array_equal(arranged[real], self.checked.reshape(-1)[real], equal_nan=True))

    def loosely(self, fields: Sequence[Field], rows: int | None, varying: Collection[str]) -> list[Sighting]:
        """For values that lose their places. `varying` names the fields that are different at each load."""
        found = [
            Sighting(Match.LOOSE, field, ..., marked)
            for field in fields
            if self._may_have_fed(field, rows, field.name in varying) and (marked := self.offenders(field)).any()
        ]
        if not self.is_finite:
            return [sighting for sighting in found if self._reaches_offender(sighting, rows)]
        refused = [self.violation.value]
        if self.checked is not None:
            refused = self.checked[self.offenders(Field((), self.checked, ""))].tolist()
        # A field with other offenders is not the source, or its labels were renumbered on the way.
        kinds = (kind for kind in by_field(found) if set(refused) == {value for each in kind for value in each.values})
        return [sighting for kind in kinds for sighting in kind]

    def _may_have_fed(self, field: Field, rows: int | None, varies: bool) -> bool:
        shape = field.values.shape
        if not self.is_finite:  # a NaN spreads, so any field may be its source
            return bool(field.values.dtype.kind == "f")
        if self.violation.rule.kind not in ("label", "float_label", "index", "id"):
            return False
        if varies and any(cut.size == self.size for cut in _cuts(shape)):  # such as tokens that are masked at random
            return True
        # A detector draws its targets from the labels. One label for each checked value would have matched in place.
        is_ruled_out = shape[:1] == (rows,) and math.prod(shape) == self.size
        return self.violation.rule.kind != "id" and holds_labels(field) and not is_ruled_out

    def _reaches_offender(self, sighting: Sighting, rows: int | None) -> bool:
        """Where a NaN reached only some rows of the result, the batch must have it in the first of those."""
        violation = self.violation
        is_partial = not self.spans_step and violation.offenders < self.size
        if not is_partial or not violation.shape[:1] == sighting.marked.shape[:1] == (rows,):
            return True
        return bool(np.nonzero(sighting.marked)[0][0] == violation.position[0])


def holds_labels(field: Field) -> bool:
    return _LABELS.fullmatch(field.key) is not None


class _Cut(NamedTuple):
    """One of the ways in which a model makes a checked tensor from a field."""

    shape: tuple[int, ...]  # the field's
    size: int  # the result's
    part: Any = ...
    pad: tuple[int, int] = (0, 0)  # before and after, along the last dimension
    transposed: bool = False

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
        yield from (_Cut(shape, lines, np.s_[..., column]) for column in range(shape[-1]))
