"""Say in an error which samples hold the offender, or else which are candidates."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from safeops._core.backend import NumpyBackend
from safeops._core.errors import BadInputError, add_line
from safeops._core.evidence.arguments import Argument
from safeops._core.evidence.causes import Refusal
from safeops._core.runtime.state import state
from safeops._core.samples import datasets, rows
from safeops._core.samples.batches import Batch, Field
from safeops._core.samples.datasets import Sample
from safeops._core.samples.matching import Search, Sighting

_MOST_NAMED = 8
_MOST_CANDIDATES = 64
_MOST_LOADERS = 3


def explain(refusal: Refusal) -> Batch | None:
    """Returns the batch that the refused call was working on, if that is known."""
    error, violation = refusal.error, refusal.violation
    search = Search(state.recent, violation, refusal.order, state.step, _checked(refusal))
    sightings, is_finite = search.sightings(), math.isfinite(violation.value)
    search.excuse()
    if sightings and _agree(sightings, is_finite) and _name(error, sightings, is_finite):
        suspected = [[sighting.batch] for sighting in sightings[:1]]
        for sighting in sightings:
            sighting.batch.blamed = True
    else:
        seen = {sighting.batch for sighting in sightings}
        suspected = _by_loader(seen if len(seen) == 1 else seen.union(*search.in_use()))
        for batches in suspected[:_MOST_LOADERS]:
            add_line(error, _candidates(batches, several=len(suspected) > 1))
    if not is_finite and sightings:
        add_line(error, f"The batch was already not finite: {_place(sightings[0])} is {_first(sightings[0])}.")
    elif not is_finite and search.were_finite():
        add_line(error, "The batch was finite when it was loaded.")
    return suspected[0][0] if suspected and len(suspected[0]) == 1 else None


def _checked(refusal: Refusal) -> Any:
    values = refusal.values
    backend = next((backend for backend in state.backends if backend.is_tensor(values)), None)
    if backend is None or tuple(values.shape) != refusal.violation.shape:
        return None
    is_repeated = tuple(backend.stored(values).shape) != refusal.violation.shape  # and perhaps vast
    return None if is_repeated else backend.to_numpy(values)


def _by_loader(batches: set[Batch]) -> list[list[Batch]]:
    """The loader that delivered last comes first."""
    ordered = sorted(batches, key=lambda batch: batch.order)
    feeds = dict.fromkeys(batch.feed for batch in reversed(ordered))
    return [[batch for batch in ordered if batch.feed is feed] for feed in feeds]


def _agree(sightings: Sequence[Sighting], is_finite: bool) -> bool:
    """A number may be valid in one of the fields that show it. Unless they point to the same rows, none is believed."""
    if any(sighting.rows is None for sighting in sightings):
        return False
    accounts: dict[Any, set[Any]] = {}
    for batch, field, _, _, found in sightings:
        dataset = batch.feed.dataset and batch.feed.dataset()
        source = (batch.feed if dataset is None else id(dataset), _kind_of(batch, field) if is_finite else None)
        accounts.setdefault(source, set()).update((batch, row) for row in found or ())
    return len(set(map(frozenset, accounts.values()))) == 1


def _kind_of(batch: Batch, field: Field) -> Any:
    is_keyed = batch.feed.collation.custom and any(isinstance(key, str) for key in field.path)
    return rows.family(field.path, is_keyed)


def _name(error: BadInputError, sightings: Sequence[Sighting], is_finite: bool) -> bool:
    names: dict[str, None] = {}
    indices: dict[Any, None] = {}
    for batch, _, values, marked, found in sightings:
        for row in found or ():
            sample = datasets.look_up(batch.feed, batch.indices[row]) if batch.indices else None
            if not sample:
                names[f"row {row} of batch {batch.number}"] = None
            elif is_finite and sample.classes is not None and not np.isin(values[marked], sample.classes).any():
                return False  # a mosaic took the label from another image
            else:
                names[_text(sample)] = indices[sample.key] = None
    error.samples = tuple(indices)
    where = f", at {_place(sightings[0])}" if is_finite else ""
    add_line(error, f"from {_listed(list(names), _MOST_NAMED)}{where}{'' if indices else ' (counted from 0)'}")
    return True


def _text(sample: Sample) -> str:
    return f"dataset[{_index(sample)}]{f' ({sample.path})' if sample.path else ''}"


def _index(sample: Sample) -> str:
    return datasets.shown(repr(sample.key))


def _candidates(batches: Sequence[Batch], several: bool) -> str:
    feed = batches[0].feed
    samples = [
        datasets.look_up(feed, index) if batch.indices else None
        for batch in batches
        for index in batch.indices or [None]
    ]
    whose = f" of {datasets.shown(feed.name)}" if several else ""
    if not all(samples):
        numbers = _listed([str(batch.number) for batch in batches], _MOST_CANDIDATES)
        return f"No sample is shown to be the cause. Candidates{whose}: batch {numbers} (counted from 0)"
    which = "the batch" if len(batches) == 1 else f"{len(batches)} recent batches"
    indices = _listed([_index(sample) for sample in samples if sample], _MOST_CANDIDATES)
    return f"No sample is shown to be the cause. Candidates, from {which}{whose}: dataset indices {indices}"


def _listed(words: Sequence[str], most: int) -> str:
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def _field_name(batch: Batch, field: Field) -> str:
    keys = list(field.path)
    if keys and isinstance(keys[0], int) and keys[0] < 0:  # a tuple's, which count from its end
        keys[0] += batch.width
    return datasets.shown("batch" + "".join(f"[{key!r}]" for key in keys))


def _place(sighting: Sighting) -> str:
    return f"{_field_name(sighting.batch, sighting.field)}{np.argwhere(sighting.marked)[0].tolist() or ''}"


def _first(sighting: Sighting) -> str:
    value = float(sighting.values[sighting.marked].flat[0])
    return "NaN" if math.isnan(value) else str(value)


def contents(batch: Batch) -> Iterator[Argument]:
    """The batch, for a dump."""
    for field in batch.fields:
        values, dtype = batch.read(field), str(field.dtype).rpartition(".")[2].lower()
        size = 0 if values is None else values.nbytes
        yield Argument(_field_name(batch, field), f"{dtype} as loaded", field.shape, size, values, NumpyBackend())
