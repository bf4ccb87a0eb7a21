"""Table lookups and one-hot encoding."""

from __future__ import annotations

from safeops._core.catalog import describe
from safeops._core.checks.declarations import Check, along, elements, number
from safeops._core.checks.descriptions import Results
from safeops._ops.indexing import addressed
from safeops._ops.samples import CLASSES, Array, Bad, OpSample, SampleDraw, np


def _bags(draw: SampleDraw) -> OpSample:
    ids, count = draw.picks(draw.rows), draw.count // draw.copies
    offsets = np.add.outer(count * np.arange(draw.copies), [0, count // 4, count // 4]).ravel()  # some bags are empty

    def answer(table: Array, *_: Array) -> Array:
        return np.stack([table[bag].sum(0) for bag in np.split(ids, offsets[1:])])

    return OpSample((draw.values(draw.rows, draw.width), ids, offsets.astype(np.int64)), answer, Bad(1, draw.rows))


def _one_hot(draw: SampleDraw) -> OpSample:
    labels = draw.picks(CLASSES)
    return OpSample((labels,), lambda _: np.eye(CLASSES)[labels], Bad(0, CLASSES), (), (), constants=(CLASSES,))


# A kernel is given either the table or, as a gradient's is, only the number of its rows.
_IDS = [Check("id", "ids", size) for size in (along("table"), number("rows"))]

describe("embedding", *_IDS, results=Results.COPIES, samples=addressed(read="rows"))
describe(
    "embedding_bag",
    *(check._replace(rows="offsets") for check in _IDS),
    Check("offset", "offsets", elements("ids")),
    results=Results.BAG_SUMS,
    samples={"bags": _bags},
)
describe("one_hot", Check("label", "labels", number("classes")), samples={"labels": _one_hot})
