"""Say in an error which rows hold the offender, or else which are candidates."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from safeops._causes.rows import datasets, in_use, proof, reloading
from safeops._causes.rows.batches import Batch, recent
from safeops._causes.rows.datasets import shown
from safeops._causes.rows.fields import Field
from safeops._causes.rows.in_use import Window
from safeops._causes.rows.loaders import Source
from safeops._causes.rows.matching import Match, Offence
from safeops._causes.rows.proof import Delivery, Proof, Question
from safeops._core.backend import NumpyBackend
from safeops._core.errors import BadInputError, add_line
from safeops._core.evidence.arguments import Argument
from safeops._core.evidence.causes import Refusal
from safeops._core.evidence.events import LENGTH_ATTRIBUTE
from safeops._core.runtime.state import state

SECONDS = 20.0  # for all the loading that one error causes; `skip`'s other ranks wait 30 at their first vote
_MOST_NAMED = 8
_MOST_CANDIDATES = 64
_MOST_LOADERS = 3
_MOST_MISSES = 3
_UNNAMED = "No sample is shown to be the cause"
_GONE = "its loader is gone"


class _Finding(NamedTuple):
    window: Window
    answer: Proof
    dataset: Any = None
    failure: str | None = None  # why its batches could not be loaded again
    is_annotated: bool = False  # the dataset's own annotations show its rows to be bad


def explain(refusal: Refusal) -> None:
    if not recent().batches():
        return
    error, offence = refusal.error, Offence(refusal.violation, _checked(refusal))
    windows = in_use.windows(recent(), refusal.order, state.step, offence.spans_step)
    # A server may refuse request after request, long after its last use of a loader.
    windows = [window for window in windows if window.batches[-1].misses < _MOST_MISSES]
    live = [window for window in windows if window.reach][:_MOST_LOADERS]
    deadline = time.monotonic() + SECONDS

    def ask(window: Window) -> _Finding:
        finding = _ask(offence, refusal.to_dump is not None, deadline, window)
        window.batches[-1].misses += finding.answer.match is None
        return finding

    findings = list(map(ask, live[:1]))
    if not any(finding.is_annotated for finding in findings):
        findings += [finding for finding in map(ask, live[1:]) if finding.failure != _GONE]
    if offence.checked is not None and all(finding.answer.match is None for finding in findings):
        finished = [ask(window) for window in [window for window in windows if not window.reach][:1]]
        findings += [finding for finding in finished if finding.answer.match is not None]
    for window in live:  # only a step's first fault is read, so its other batches may be bad too
        for batch in recent().batches():
            batch.excused |= batch.feed is window.feed and batch.order >= window.in_use[0].order

    best = _best(findings)
    if best is None or not _name(error, best, offence.is_finite):
        for finding in [best] if best and best.answer.match is Match.EQUAL else findings:
            add_line(error, _candidates(finding, several=len(findings) > 1))
    if best and best.answer.place and not offence.is_finite:
        value = "NaN" if math.isnan(best.answer.value) else best.answer.value
        add_line(error, f"The batch was already not finite: {shown(best.answer.place)} is {value}.")
    elif not offence.is_finite and findings and all(finding.answer.was_finite for finding in findings):
        add_line(error, "The batch was finite when it was loaded again.")
    if refusal.to_dump is not None and findings:
        refusal.to_dump.extend(map(_for_dump, (best or findings[0]).answer.contents))


def _for_dump(field: Field) -> Argument:
    values, text = field.values, f"{field.dtype} as loaded"
    return Argument(shown(field.name), text, values.shape, values.nbytes, values, NumpyBackend())


def _checked(refusal: Refusal) -> Any:
    values = refusal.values
    backend = next((backend for backend in state.backends if backend.is_tensor(values)), None)
    if backend is None or tuple(values.shape) != refusal.violation.shape:
        return None
    is_repeated = tuple(backend.stored(values).shape) != refusal.violation.shape  # and perhaps vast
    return None if is_repeated else backend.to_numpy(values)


def _ask(offence: Offence, for_dump: bool, deadline: float, window: Window) -> _Finding:
    feed, source = window.feed, Source(None, None, False)
    batches = list(map(_delivery, window.batches))
    # A device records only the first fault of a step, and `skip` goes on without reading the others.
    is_dropped = window.reach and offence.checked is None and state.skip_policy() is not None
    later = [each for each in recent().batches() if is_dropped and each.feed is feed and each not in window.batches]
    traits = (window.reach, feed.direct, feed.is_stacked, for_dump)
    question = Question(offence, batches, *traits, list(map(_delivery, later)))
    job = functools.partial(proof.answer, question)
    if all(batch.draw is None for batch in window.batches):
        return _Finding(window, job(reloading.Reloader(feed.loaders, source, deadline)))
    found = feed.source()
    if found is None:
        return _Finding(window, Proof(), failure=_GONE)
    if window.reach and (holders := datasets.annotated(found.dataset, offence.violation)):
        drawn = {key for batch in batches[-window.reach :] for key in batch.keys or ()}
        answer = Proof(Match.EQUAL, samples=[each for each in holders if each.key in drawn] or holders)
        return _Finding(window, answer, found.dataset, is_annotated=True)
    turns = [each.turn for each in recent().feeds.values() if each.dataset.address == feed.dataset.address]
    try:
        if not feed.is_too_slow:
            answer = reloading.run(job, reloading.Reloader(feed.loaders, found, deadline), turns)
            return _Finding(window, answer, found.dataset)
    except TimeoutError:
        feed.is_too_slow = True
    except Exception as error:
        return _Finding(window, Proof(), failure=f"loading it again failed with {shown(repr(error))}")
    return _Finding(window, Proof(), failure=f"loading it again takes over {SECONDS:g} s")


def _delivery(batch: Batch) -> Delivery:
    draw, loaders = batch.draw, batch.feed.loaders
    copies = [
        field._replace(values=loaders.backend.to_numpy(field.values)) if type(field.values) is loaders.tensor else field
        for field in batch.copies
    ]
    form, keys = (draw.form, draw.keys(loaders)) if draw else ("", None)
    return Delivery(batch.number, form, keys, copies, batch.blamed, batch.excused)


def _best(findings: Sequence[_Finding]) -> _Finding | None:
    """The same number may be valid in another loader's batch. If two datasets match as well, neither is believed."""
    matches = [finding.answer.match for finding in findings if finding.answer.match is not None]
    best = [finding for finding in findings if matches and finding.answer.match is min(matches)]
    if len({finding.window.feed.dataset.address for finding in best}) != 1:
        return None
    return best[0] if min(matches) is Match.EQUAL or not any(finding.failure for finding in findings) else None


def _name(error: BadInputError, finding: _Finding, is_finite: bool) -> bool:
    answer = finding.answer
    batches = [batch for batch in finding.window.batches if batch.number in answer.numbers]
    where = f", at {shown(answer.place)}" if answer.place and is_finite else ""
    if answer.samples:
        named = (*answer.samples, *answer.later_samples)
        error.samples = tuple(dict.fromkeys(each.key for each in named if not isinstance(each.key, tuple)))
        vars(error)[LENGTH_ATTRIBUTE] = datasets.whole_length(finding.window.feed.loaders, finding.dataset)
        add_line(error, f"from {_listed(list(dict.fromkeys(map(str, answer.samples))), _MOST_NAMED)}{where}")
        if answer.later_samples:
            more = _listed(list(map(str, answer.later_samples)), _MOST_NAMED)
            add_line(error, f"The batches after it have bad rows too: {more}")
    elif batches[0].draw is None:
        rows = [f"row {row} of batch {batches[0].number}" for row in answer.rows] or [f"batch {batches[0].number}"]
        add_line(error, f"from {_listed(rows, _MOST_NAMED)}{where} (counted from 0)")
    else:
        return False
    for batch in batches:
        batch.blamed = True
    return True


def _candidates(finding: _Finding, several: bool) -> str:
    """A list is offered only if a row that is to blame is surely in it."""
    window, answer, feed = finding.window, finding.answer, finding.window.feed
    seen = [batch for batch in window.batches if batch.number in answer.numbers]
    is_located = answer.match is Match.EQUAL
    batches = seen if is_located else sorted({*seen, *window.in_use}, key=lambda batch: batch.order)
    whose = f" of {shown(feed.name)}" if several else ""
    if finding.failure is not None:
        return f"{_UNNAMED}: the batch{whose} cannot be examined, since {finding.failure}."
    if not (is_located or window.is_complete):
        return f"{_UNNAMED}, and the call may have used any batch{whose} that was loaded so far."
    if any(batch.draw is None for batch in batches):
        numbers = _listed([str(batch.number) for batch in batches], _MOST_CANDIDATES)
        return f"{_UNNAMED}. Candidates{whose}: batch {numbers} (counted from 0)"
    if not answer.is_repeatable:
        return f"{_UNNAMED}. The rows{whose} are loaded with random changes, which may mix in any other row."
    keys = [key for batch in batches if batch.draw for key in batch.draw.keys(feed.loaders)]
    texts = [repr(datasets.under_subsets(feed.loaders, finding.dataset, key)) for key in keys[:_MOST_CANDIDATES]]
    which = "the batch" if len(batches) == 1 else f"{len(batches)} recent batches"
    indices = _listed(list(map(shown, texts)), _MOST_CANDIDATES, len(keys))
    return f"{_UNNAMED}. Candidates, from {which}{whose}: dataset indices {indices}"


def _listed(words: Sequence[str], most: int, count: int = 0) -> str:
    more = (count or len(words)) - most
    return ", ".join(words[:most]) + (f" and {more:,} more" if more > 0 else "")
