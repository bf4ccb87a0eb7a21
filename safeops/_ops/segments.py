"""The ops that cut a dimension into parts, by their lengths, their offsets or their ids."""

from __future__ import annotations

import functools
import math
from typing import Any

from safeops._core.catalog import describe
from safeops._core.checks import rules
from safeops._core.checks.descriptions import Results
from safeops._core.checks.rules import Bound, Rule
from safeops._core.checks.tensors import Tensors
from safeops._ops.samples import Array, Bad, OpSample, SampleDraw, np


def _repeats(
    tensors: Tensors, argument: str, repeats: Any, size: Any, source: Any = None, dim: Any = None
) -> list[Bound]:
    """`size` is that of the result, or None if the caller does not state it."""
    if not tensors.holds_integers(repeats):
        return []
    if source is not None:
        parts = math.prod(source.shape) if dim is None else (source.shape or (1,))[dim]
        if tensors.surely(parts == 0):
            return []
        if size is not None and tensors.surely(math.prod(repeats.shape) == 1):
            # One count serves for every part, and there may be no count that fills the size.
            return rules.at_once([rules.total(tensors.operand(repeats).sum() * parts, repeats, argument, size)])
    return rules.derived_from(repeats, rules.counts(tensors.operand(repeats), argument, size))


def _offsets(tensors: Tensors, argument: str, offsets: Any, data: Any, dim: int) -> list[Bound]:
    if not tensors.holds_integers(offsets):
        return []
    values = tensors.operand(offsets)
    return rules.derived_from(offsets, rules.boundaries(values, tensors.steps(values), argument, data.shape[dim]))


def _lengths(
    tensors: Tensors, argument: str, lengths: Any, data: Any, dim: int, offsets: Any = None, unsafe: bool = False
) -> list[Bound]:
    """Offsets take the place of lengths. `unsafe` lets the parts leave some of the data over."""
    if offsets is not None or not tensors.holds_integers(lengths):
        return []
    found = rules.counts(tensors.operand(lengths), argument, data.shape[dim], kind="part", exact=not unsafe)
    return rules.derived_from(lengths, found)


def _segment_ids(tensors: Tensors, argument: str, segment_ids: Any) -> list[Bound]:
    """The last id decides the shape of the result, so the host reads them at once."""
    if not tensors.holds_integers(segment_ids):
        return []
    ids = tensors.to_numpy(segment_ids).reshape(-1)
    return rules.at_once(rules.boundaries(ids, tensors.steps(ids), argument, math.inf))


def _sequence_lengths(tensors: Tensors, argument: str, lengths: Any, padded: Any, batch_first: bool) -> list[Bound]:
    if tensors.is_empty(padded) or not tensors.holds_integers(lengths):
        return []
    return [Bound(Rule("length", argument, 1, padded.shape[1 if batch_first else 0] + 1), lengths, lengths)]


def _counts(draw: SampleDraw) -> OpSample:
    repeats = draw.random.randint(3, size=draw.count, dtype=np.int64)
    data = draw.values(draw.count, draw.width)
    return OpSample((data, repeats), lambda data, _: np.repeat(data, repeats, 0), Bad(1, -1), constants=(0,))


def _segments(by_ids: bool, draw: SampleDraw) -> OpSample:
    lengths = np.tile(np.array([1, 0, 3], np.int64), draw.copies)

    def answer(data: Array, _: Array) -> Array:
        return np.stack([part.sum(0) for part in np.split(data, lengths.cumsum()[:-1])])

    parts = np.repeat(np.arange(len(lengths), dtype=np.int64), lengths) if by_ids else lengths
    return OpSample((draw.values(4 * draw.copies, draw.width), parts), answer, Bad(1, -1))


def _sequences(draw: SampleDraw) -> OpSample:
    lengths = np.repeat(np.array([4, 2, 1], np.int64), draw.copies)
    padded = draw.values(4, len(lengths), 2)
    return OpSample((padded, lengths), lambda padded, _: padded[np.arange(4)[:, None] < lengths], Bad(1, 5, at=0))


def _groups(draw: SampleDraw) -> OpSample:
    """Two groups of rows, each with a matrix of its own. Every row spans a multiple of 16 bytes."""
    half = 8 * draw.copies
    left, right = (draw.random.randint(-2, 3, shape) * 1.0 for shape in ((2 * half, 8), (2, 8, 8)))

    def answer(left: Array, right: Array, _: Array) -> Array:
        return np.concatenate([left[:half] @ right[0], left[half:] @ right[1]])

    return OpSample((left, right, np.array([half, 2 * half], np.int64)), answer, Bad(2, 3 * half), (0, 1), ())


describe(
    "repeat_interleave",
    _repeats,
    hint="No count of repeats can be negative, and output_size, if given, is their sum.",
    samples={"counts": _counts},
)
describe(
    "segment_reduce",
    _offsets,
    _lengths,
    _segment_ids,
    hint="Lengths add up to the size of the data. Offsets and segment ids start from 0, and never fall.",
    samples={"lengths": functools.partial(_segments, False), "ids": functools.partial(_segments, True)},
)
describe(
    "pack_padded_sequence",
    _sequence_lengths,
    hint="Each length is from 1 to the number of time steps. Check batch_first, and truncation.",
    samples={"sequences": _sequences},
)
# Its range depends on the strides of torch's tensors, so its binding has the rule.
describe(
    "_grouped_mm",
    hint="offs holds where each group ends: the running sum of the groups' sizes.",
    results=Results.OPEN,
    samples={"groups": _groups},
)
