"""Show which rows of one loader hold an offender, by loading them again.

Nothing here depends on the order of a batch. A row is named only if it shows the offender when it is loaded alone.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from safeops._causes.rows import datasets, fields, matching
from safeops._causes.rows.datasets import Sample
from safeops._causes.rows.fields import Contents, Field
from safeops._causes.rows.matching import Match, Offence, Sighting
from safeops._causes.rows.reloading import Reloader

_MOST_ROWS = 256  # that one error names
_PARTS = 32  # into which a large batch is split at a time
_TRIES = 8  # for a row that is loaded with random changes
_CONTROLS = 32  # loads of other rows, to compare with
_MOST_PASSED = 16
_SPARE_SECONDS = 2.0  # for a search of older batches


class Delivery(NamedTuple):
    """A batch, in a form that can be sent to another process."""

    number: int
    form: str
    keys: list[Any] | None  # None if it cannot be loaded again
    copies: list[Field]
    blamed: bool
    excused: bool


class Question(NamedTuple):
    offence: Offence
    batches: list[Delivery]  # oldest first
    reach: int  # how many of the last ones may have been in use
    is_direct: bool  # a plain `for` took them, so the last is most likely the one
    is_stacked: bool  # the framework's own collate function made them
    wants_contents: bool
    later: Sequence[Delivery] = ()  # those that followed the refused call, if their faults will never be read


class Proof(NamedTuple):
    match: Match | None = None
    numbers: Sequence[int] = ()  # of the batches that show the offender
    samples: Sequence[Sample] = ()
    later_samples: Sequence[Sample] = ()  # those of the later batches that break the rule in the same field
    rows: Sequence[int] = ()  # in place of `samples`, for a batch that has no indices
    place: str | None = None  # of the first offender, as in `batch[1][5]`
    value: float = 0  # that offender
    was_finite: bool = False  # every number in the batches in use is
    is_repeatable: bool = False  # they are the same at each load, so each row is made from its own index alone
    contents: Sequence[Field] = ()  # of the batch, for a dump


_Seen = dict[int, list[Sighting]]
"""By the batch's place in the question."""


class _Search:
    def __init__(self, question: Question, reloader: Reloader) -> None:
        self._question, self._offence, self._batches = question, question.offence, question.batches
        self._reloader = reloader
        self._varying: set[str] = set()  # the fields that have differed between two loads of the same rows
        self._has_compared = False
        self._was_finite = True

    def answer(self) -> Proof:
        seen = self._search()
        at = min(seen, default=-1)
        answer = self._located(seen) if seen else Proof()
        if self._question.wants_contents and (seen or self._question.reach == 1):
            answer = answer._replace(contents=self._load(self._batches[at]).fields)
        if not (answer.samples or self._is_random) and (seen or self._question.reach):
            self._compare(self._batches[at], self._load(self._batches[at]))
        return answer._replace(is_repeatable=not self._is_random, was_finite=self._was_finite and not self._is_random)

    @property
    def _is_random(self) -> bool:
        """Whether a load has drawn from a global generator, or has been seen to differ from another."""
        return self._reloader.drew_random_numbers or bool(self._varying)

    def _compare(self, batch: Delivery, first: Contents, keys: list[Any] | None = None) -> Contents:
        """Load the same rows once more, and note what differs."""
        second = self._load(batch, keys)
        self._varying |= fields.differing(first, second)
        return second

    def _located(self, seen: _Seen) -> Proof:
        sightings = seen[min(seen)]
        first = sightings[0]
        is_placed = first.match < Match.LOOSE or first.field.name not in self._varying
        place = f"{first.field.name}{np.argwhere(first.marked)[0].tolist() or ''}" if is_placed else None
        numbers, value = [self._batches[at].number for at in seen], float(first.field.values[first.marked].flat[0])
        answer = Proof(first.match, numbers, place=place, value=value)
        if self._batches[min(seen)].keys is not None:
            samples = [sample for at in seen for sample in self._samples(self._batches[at], seen[at])]
            return answer._replace(samples=samples, later_samples=list(self._later_samples(first)) if samples else ())
        is_by_row = self._question.is_stacked and len(sightings) == 1 and first.marked.ndim
        return answer._replace(rows=np.unique(np.nonzero(first.marked)[0]).tolist() if is_by_row else ())

    def _load(self, batch: Delivery, keys: list[Any] | None = None) -> Contents:
        if batch.keys is None:
            return Contents(batch.copies, whole=False)
        return self._reloader.load(batch.form, keys or batch.keys, self._question.is_stacked)

    # Which field of which batch

    def _search(self) -> _Seen:
        """Any batch whose field equals the checked tensor holds a bad row, so the search may stop at the first."""
        count, reach = len(self._batches), self._question.reach
        near = range(max(count - reach - 1, 0) if reach else count, count)  # a loop may keep one more batch in hand
        weak: _Seen = {}
        for at in sorted(near, key=lambda at: (self._batches[at].blamed, -at)):
            weak[at] = self._sightings(self._batches[at], is_in_use=at >= count - reach)
            if equal := [each for each in weak[at] if each.match is Match.EQUAL]:
                return {at: equal}
            is_likeliest = at == count - 1 and self._question.is_direct and not self._offence.spans_step
            if is_likeliest and (seen := self._believed(weak)):
                return seen
        for match in (Match.IN_PLACE, Match.LOOSE):
            if seen := self._believed({at: [each for each in weak[at] if each.match is match] for at in weak}):
                return seen
        could_be_equal = self._offence.checked is not None and self._offence.size >= matching.TELLING_SIZE
        for at in _for_a_while(reversed(range(near.start if could_be_equal else 0))):
            if equal := list(self._offence.in_place(self._load(self._batches[at]).fields)):
                return {at: equal}
        return {}

    def _sightings(self, batch: Delivery, is_in_use: bool) -> list[Sighting]:
        offence, contents = self._offence, self._load(batch)
        if is_in_use and not offence.is_finite:
            self._was_finite &= contents.whole and all(np.isfinite(field.values).all() for field in contents.fields)
        found = list(offence.in_place(contents.fields))
        if found or not is_in_use:
            return found
        loads = [contents]
        if self._is_random or not self._has_compared:
            loads.append(self._compare(batch, contents))
            self._has_compared = True
        rows = len(batch.keys) if batch.keys else None
        return next(filter(None, (offence.loosely(each.fields, rows, self._varying) for each in loads)), [])

    def _believed(self, seen: _Seen) -> _Seen:
        """Leave out the fields that may match by chance. If two kinds of field are left, believe neither."""
        seen = {at: [each for each in found if not self._is_tolerated(at, each)] for at, found in seen.items()}
        seen = {at: seen[at] for at in sorted(seen) if seen[at]}
        # Batches are used in turn, so a later one that is bad as well has yet to do harm.
        fresh = [at for at in seen if not self._batches[at].blamed] or list(seen)[-1:]
        chosen = {at: seen[at] for at in (fresh if self._offence.spans_step else fresh[:1])}
        kinds = [each.field for found in chosen.values() for each in found]
        has_rival = any(not any(map(each.field.is_like, kinds)) for found in seen.values() for each in found)
        return {} if has_rival and self._offence.is_finite else chosen

    def _passed(self, at: int) -> list[Delivery]:
        """The batches that went through unrefused before this one, latest first."""
        end = max(len(self._batches) - self._question.reach, 0) if self._offence.spans_step else at
        return [batch for batch in reversed(self._batches[:end]) if not batch.excused][:_MOST_PASSED]

    def _is_tolerated(self, at: int, sighting: Sighting) -> bool:
        """Whether other rows show that the rule is not for this field, as a rule for labels is not for lengths."""
        offence, batch, passed = self._offence, self._batches[at], self._passed(at)
        if any(offence.is_broken(sighting, self._load(other).fields) for other in _for_a_while(passed)):
            return True
        is_plain = sighting.match is Match.IN_PLACE and offence.size >= matching.TELLING_SIZE
        is_sure = is_plain and (self._question.is_direct or self._question.reach == 1) and batch is self._batches[-1]
        if is_sure or not offence.is_finite or matching.holds_labels(sighting.field):
            return False
        if batch.keys is None:
            later = self._batches[at + 1 :]
            return sum(offence.is_broken(sighting, other.copies) for other in later) > 1
        if sum(len(other.keys or ()) for other in passed) >= 2 * _CONTROLS:
            return False
        # Few rows have passed so far, so look at some from all over the dataset.
        others = [key for key in datasets.spread(self._reloader.source, batch.keys, _CONTROLS) if key not in batch.keys]
        broken = sum(offence.is_broken(sighting, self._alone(batch, [key])) for key in others)
        return broken > max(len(others) // 8, 1)

    # Which rows

    def _alone(self, batch: Delivery, keys: list[Any]) -> list[Field]:
        """The fields of a batch of just these rows. A collate function may refuse some, and then they show nothing."""
        try:
            return self._load(batch, keys).fields
        except TimeoutError:
            raise
        except Exception:
            return []

    def _later_samples(self, proved: Sighting) -> Iterator[Sample]:
        for batch in _for_a_while(self._question.later, self._reloader.seconds_left() / 2):
            alike = [field for field in self._load(batch).fields if batch.keys and field.is_like(proved.field)]
            found = [
                proved._replace(field=field, marked=self._offence.offenders(field, proved.part)) for field in alike
            ]
            yield from self._samples(batch, [sighting for sighting in found if sighting.marked.any()])

    def _samples(self, batch: Delivery, sightings: list[Sighting]) -> list[Sample]:
        accounts = []
        for kind in matching.by_field(sightings):
            guilty = self._guilty(batch, kind)
            if guilty or kind[0].field.name not in self._varying:
                accounts.append(guilty)
        if self._offence.is_finite and any(account != accounts[0] for account in accounts):
            return []  # the number is valid in one of these fields, and nothing says in which
        reloader, keys = self._reloader, dict.fromkeys(itertools.chain(*accounts))
        return [datasets.sample(reloader, key, lambda key: self._alone(batch, [key])) for key in keys]

    def _guilty(self, batch: Delivery, sightings: list[Sighting]) -> list[Any]:
        keys = list(dict.fromkeys(batch.keys or ()))

        def shows(loaded: list[Field]) -> bool:
            return any(self._offence.is_shown(sighting, loaded) for sighting in sightings)

        def narrowed(keys: list[Any]) -> Iterator[Any]:
            size = math.ceil(len(keys) / _PARTS)
            for part in (keys[start : start + size] for start in range(0, len(keys), size)):
                loaded = self._alone(batch, part)
                if len(part) > 1 and (shows(loaded) or not loaded):
                    yield from narrowed(part)
                elif shows(loaded):
                    yield part[0]

        found = list(itertools.islice(narrowed(keys), _MOST_ROWS))
        if not found and self._is_random:  # a crop or a mask may have hidden it
            found = list(itertools.islice(narrowed(keys), _MOST_ROWS))
        for key in itertools.islice(itertools.cycle(found), max(len(found), _TRIES // 2)):
            if not self._is_random and not shows(self._compare(batch, self._load(batch, [key]), [key]).fields):
                self._varying.add(sightings[0].field.name)
        if not (found and self._is_random):
            return found

        # A row that is loaded with random changes may have taken the offender from another, as a mosaic does.
        # Then other rows show it now and then too, or it is gone once they have pushed it out of a cache.
        passed = [key for each in self._passed(len(self._batches) - 1) if each is not batch for key in each.keys or ()]
        others = [key for key in keys if key not in found] or passed
        if not others and len(keys) > 1:
            return []

        def showings(keys: list[Any], loads: int) -> int:
            return sum(shows(self._alone(batch, [key])) for key in itertools.islice(itertools.cycle(keys), loads))

        is_steady = not showings(others, _CONTROLS) and all(showings([key], _TRIES) > _TRIES / 2 for key in found)
        return found if is_steady and not showings(others, _TRIES) else []


def _for_a_while(items: Any, seconds: float = _SPARE_SECONDS) -> Iterator[Any]:
    end = time.monotonic() + seconds
    return itertools.takewhile(lambda _: time.monotonic() < end, items)


def answer(question: Question, reloader: Reloader) -> Proof:
    return _Search(question, reloader).answer()
