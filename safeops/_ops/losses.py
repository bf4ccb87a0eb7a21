"""Losses."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable

from safeops._core.catalog import describe
from safeops._core.checks import hints, rules
from safeops._core.checks.declarations import Check, along, classes
from safeops._core.checks.descriptions import Results
from safeops._core.checks.rules import Bound, Rule
from safeops._core.checks.tensors import Tensors
from safeops._ops.samples import CLASSES, Array, Bad, OpSample, SampleDraw, np


def _label_lists(tensors: Tensors, argument: str, labels: Any, scores: Any, read: Any = None) -> list[Bound]:
    """Rows of labels, each of which ends at its first -1. `read` replaces them for a kernel that reads only some."""
    if not tensors.is_integer(labels):
        return []
    return [Bound(Rule("label", argument, -1, (scores.shape or (1,))[-1]), labels if read is None else read, labels)]


def _transcripts(tensors: Tensors, argument: str, labels: Any, scores: Any, lengths: Any) -> list[Bound]:
    """The labels are one flat list, or padded rows. The padding is never read, and may be anything."""
    if not tensors.holds_integers(labels):
        return []
    read = tensors.without_padding(labels, lengths) if len(labels.shape) == 2 else labels
    return [rules.label(read, argument, scores.shape[-1], source=labels)]


def _log_softmax(scores: Array) -> Array:
    return scores - np.log(np.exp(scores).sum(-1, keepdims=True))


def _class_loss(normalize: Callable[[Array], Array], draw: SampleDraw) -> OpSample:
    def answer(scores: Array, labels: Array) -> Array:
        return -normalize(scores)[np.arange(len(labels)), labels]

    return OpSample((-4 * draw.fractions(draw.count, CLASSES), draw.picks(CLASSES)), answer, Bad(1, CLASSES))


def _binary_loss(takes_logits: bool, draw: SampleDraw) -> OpSample:
    def answer(predicted: Array, target: Array) -> Array:
        chances = 1 / (1 + np.exp(-predicted)) if takes_logits else predicted
        return -target * np.log(chances) - (1 - target) * np.log(1 - chances)

    inputs = (draw.fractions(draw.count, 3), draw.fractions(draw.count, 3))
    return OpSample(inputs, answer, Bad(1 if takes_logits else 0, 1.5), values=(0, 1))


def _margins(as_lists: bool, draw: SampleDraw) -> OpSample:
    """One label for each row. The scores differ by less than the margin, so the loss is smooth."""
    labels = draw.picks(CLASSES) if draw.count else np.ones(1, np.int64)

    def answer(scores: Array, _: Array) -> Array:
        return ((1 - scores[np.arange(len(labels)), labels, None] + scores).sum(1) - 1) / CLASSES

    lists = np.column_stack([labels, np.full((len(labels), CLASSES - 1), -1)])
    return OpSample(
        (draw.fractions(len(labels), CLASSES), lists if as_lists else labels), answer, Bad(1, CLASSES, at=0)
    )


def _sequences(draw: SampleDraw) -> OpSample:
    """Logits of (time, batch, class) and a transcript for each sequence. The answer sums over every path."""
    steps, pair = 4, np.array([[1, 1 if draw.shape == "duplicates" else 2], [2, 1]], np.int64)
    paths = np.array(list(itertools.product(range(3), repeat=steps)))
    spelled = [[label for label, _ in itertools.groupby(path) if label] for path in paths.tolist()]
    fitting = [paths[[text == target for text in spelled]] for target in pair.tolist()] * draw.copies

    def answer(logits: Array, _: Array) -> Array:
        chances = np.exp(_log_softmax(logits))
        return -np.log([chances[np.arange(steps), row, fits].prod(1).sum() for row, fits in enumerate(fitting)])

    return OpSample((2 * draw.fractions(steps, len(fitting), 3), np.tile(pair, (draw.copies, 1))), answer, Bad(1, 3))


# The classes lie along `dim` if the kernel has one, and otherwise in their usual place.
_LABELS = [Check("label", "labels", size, ignore="ignore") for size in (along("scores", "dim"), classes("scores"))]
_IGNORE_INDEX = functools.partial(hints.label_hint, keyword="ignore_index={}")
_SOFT_TARGET = Check("soft_target", "soft_target")

describe(
    "nll_loss",
    *_LABELS,
    hint=_IGNORE_INDEX,
    results=Results.LOSSES,
    samples={"labels": functools.partial(_class_loss, lambda scores: scores)},
)
describe(
    "cross_entropy",
    *_LABELS,
    hint=_IGNORE_INDEX,
    results=Results.LOSSES,
    outputs=2,  # Paddle returns the loss second
    samples={"labels": functools.partial(_class_loss, _log_softmax)},
)
describe(
    "binary_cross_entropy",
    Check("probability", "chances"),
    Check("probability", "strict_target"),  # for a kernel that refuses a target outside [0, 1]
    _SOFT_TARGET,
    results=Results.LOSSES,
    samples={"chances": functools.partial(_binary_loss, False)},
)
describe(
    "binary_cross_entropy_with_logits",
    _SOFT_TARGET,
    only_in_loss=True,
    results=Results.LOSSES,
    samples={"logits": functools.partial(_binary_loss, True)},
)
describe(
    "multi_margin_loss",
    Check("label", "labels", along("scores", -1)),
    results=Results.LOSSES,
    samples={"labels": functools.partial(_margins, False)},
)
describe(
    "multilabel_margin_loss",
    _label_lists,
    results=Results.LOSSES,
    samples={"lists of labels": functools.partial(_margins, True)},
)
describe("ctc_loss", _transcripts, results=Results.PATH_SUMS, samples={"transcripts": _sequences})
