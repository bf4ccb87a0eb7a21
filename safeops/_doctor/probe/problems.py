"""Valid inputs and their known answers, in NumPy, for every framework.

Values are small whole numbers or binary fractions, so that every dtype holds them exactly.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, Callable, NamedTuple

import numpy as np

Array = Any
_WIDTH = 3
FILL = 7
CLASSES = 5
IOU = 0.5


class Problem(NamedTuple):
    inputs: tuple[Array, ...]
    answer: Callable[..., Array]
    values: tuple[int, ...] = ()
    """The inputs that take the dtype under test."""
    differentiable: tuple[int, ...] = ()
    dtypes: tuple[str, ...] = ("float",)
    """The kinds of dtype that make sense for `values`."""


class Draw:
    """The sizes and random numbers of one shape of input: "plain", "duplicates", "empty" or "large"."""

    def __init__(self, shape: str) -> None:
        self.shape = shape
        self.random = np.random.RandomState(0)  # its stream never changes
        # Kernels change their method with size; Ascend's IndexPut does at 20,000 indices.
        self.rows, self.count = {"duplicates": (5, 8), "empty": (5, 0), "large": (1000, 21_000)}.get(shape, (5, 4))

    def values(self, *shape: int, odd: bool = False) -> Array:
        """All different, so that a misplaced one shows and a maximum has no tie."""
        size = math.prod(shape)
        return (2.0 * (self.random.permutation(size) - size // 2) + odd).reshape(shape)

    def picks(self, size: int) -> Array:
        if self.count > size:
            return self.random.randint(size, size=self.count, dtype=np.int64)
        return self.random.permutation(size)[: self.count].astype(np.int64)

    def fractions(self, *shape: int) -> Array:
        return self.random.randint(1, 16, shape) / 16


# Each way of addressing gives the tensor's shape, the index arguments, and the NumPy subscript that they stand for.
_Address = tuple[tuple[int, ...], tuple[Array, ...], Any]


def _rows(draw: Draw, shift: int = 0) -> _Address:
    index = draw.picks(draw.rows) - shift
    return (draw.rows, _WIDTH), (index,), index


def _pairs(draw: Draw) -> _Address:
    rows = draw.picks(draw.rows)
    return (draw.rows, _WIDTH), (rows, rows % _WIDTH), (rows, rows % _WIDTH)


def _coordinates(draw: Draw) -> _Address:
    shape, pairs, key = _pairs(draw)
    return shape, (np.stack(pairs, -1),), key


def _grid(draw: Draw) -> _Address:
    """Indices that broadcast, with a slice between them."""
    rows, last = draw.picks(draw.rows)[:, None], np.array([2, 0], np.int64)
    return (draw.rows, 2, _WIDTH), (rows, last), (rows, slice(None), last)


def _along(draw: Draw) -> _Address:
    index = np.stack([draw.picks(draw.rows) for _ in range(_WIDTH)], -1)
    return (draw.rows, _WIDTH), (index,), (index, np.arange(_WIDTH))


def _across(draw: Draw) -> _Address:
    shape, (index,), _ = _along(draw)
    return shape[::-1], (index.T,), (np.arange(_WIDTH)[:, None], index.T)


def _flat(draw: Draw) -> _Address:
    index = 2 * draw.picks(draw.rows) + 1
    return (draw.rows, _WIDTH), (index,), np.divmod(index, _WIDTH)


def _mask(draw: Draw) -> _Address:
    shape = (max(draw.rows, draw.count), _WIDTH)
    mask = draw.random.rand(*shape) < (0.5 if draw.count else 0)
    return shape, (mask,), mask


def _addressed(address: Callable[[Draw], _Address], action: str, draw: Draw) -> Problem:
    """The arguments are the tensor, its indices and, for an action that has one, the source."""
    shape, indices, key = address(draw)
    tensor = draw.values(*shape)
    combine = {"add": np.add, "max": np.maximum}.get(action)

    def answer(tensor: Array, *rest: Array) -> Array:
        if action == "read":
            return tensor[key]
        result = tensor.copy()
        if combine is None:
            result[key] = FILL if action == "fill" else rest[-1]
        else:
            combine.at(result, key, rest[-1])
        return result

    dtypes = ("float", "int") if combine else ("float", "int", "bool")
    if action in ("read", "fill"):
        return Problem((tensor, *indices), answer, (0,), (0,), dtypes)
    # Which of two writes to one place wins is open, so both bring the same value.
    source = draw.values(*tensor[key].shape, odd=True) if combine else draw.values(*shape, odd=True)[key]
    values = (0, len(indices) + 1)
    is_open = action == "write" and draw.shape == "duplicates"
    return Problem((tensor, *indices, source), answer, values, () if is_open else values, dtypes)


def _nonzero(draw: Draw) -> Problem:
    shape, (mask,), _ = _mask(draw)
    return Problem((draw.values(*shape, odd=True) * mask,), np.argwhere, (0,), (), ("float", "int", "bool"))


def _bags(draw: Draw) -> Problem:
    ids = draw.picks(draw.rows)
    offsets = np.array([0, len(ids) // 4, len(ids) // 4], np.int64)  # the second bag is empty

    def answer(table: Array, *_: Array) -> Array:
        return np.stack([table[bag].sum(0) for bag in np.split(ids, offsets[1:])])

    return Problem((draw.values(draw.rows, _WIDTH), ids, offsets), answer, (0,), (0,))


def _one_hot(draw: Draw) -> Problem:
    return Problem((draw.picks(CLASSES),), lambda labels: np.eye(CLASSES)[labels])


def _log_softmax(scores: Array) -> Array:
    return scores - np.log(np.exp(scores).sum(-1, keepdims=True))


def _class_loss(normalize: Callable[[Array], Array], draw: Draw) -> Problem:
    def answer(scores: Array, labels: Array) -> Array:
        return -normalize(scores)[np.arange(len(labels)), labels]

    return Problem((-4 * draw.fractions(draw.count, CLASSES), draw.picks(CLASSES)), answer, (0,), (0,))


def _binary_loss(squash: Callable[[Array], Array], draw: Draw) -> Problem:
    def answer(predicted: Array, target: Array) -> Array:
        return -target * np.log(squash(predicted)) - (1 - target) * np.log(1 - squash(predicted))

    return Problem((draw.fractions(draw.count, _WIDTH), draw.fractions(draw.count, _WIDTH)), answer, (0, 1), (0,))


def _certain_draw(draw: Draw) -> Problem:
    """Each row has one category with any weight, so that chance plays no part."""
    weights = 2 * np.eye(CLASSES)[draw.picks(CLASSES) if draw.count else [1]]
    return Problem((weights,), lambda weights: weights.argmax(1)[:, None], (0,))


def _certain(highest: int, draw: Draw) -> Problem:
    """Chances of 0 or 1, or rates of 0, which leave chance no part."""
    return Problem((draw.random.randint(highest + 1, size=(draw.count, _WIDTH)) * 1.0,), lambda given: given, (0,))


def _no_spread(draw: Draw) -> Problem:
    means = draw.values(draw.count, _WIDTH)
    return Problem((means, np.zeros_like(means)), lambda means, _: means, (0, 1))


def _repeats(draw: Draw) -> Problem:
    repeats = draw.random.randint(3, size=draw.count, dtype=np.int64)
    return Problem((draw.values(draw.count, _WIDTH), repeats), lambda x, _: np.repeat(x, repeats, 0), (0,), (0,))


def _unpooling(draw: Draw) -> Problem:
    """Two planes of 2 by 2, each value of which goes to its own place in a plane of 4 by 4."""
    places = np.stack([draw.random.permutation(16)[:4] for _ in range(2)]).astype(np.int64)

    def answer(pooled: Array, _: Array) -> Array:
        planes = np.zeros((2, 16))
        planes[np.arange(2)[:, None], places] = pooled.reshape(2, 4)
        return planes.reshape(1, 2, 4, 4)

    return Problem((draw.values(1, 2, 2, 2, odd=True), places.reshape(1, 2, 2, 2)), answer, (0,), (0,))


def _margins(as_lists: bool, draw: Draw) -> Problem:
    """One label for each row. The scores differ by less than the margin, so the loss is smooth."""
    labels = draw.picks(CLASSES) if draw.count else np.ones(1, np.int64)

    def answer(scores: Array, _: Array) -> Array:
        return ((1 - scores[np.arange(len(labels)), labels, None] + scores).sum(1) - 1) / CLASSES

    lists = np.column_stack([labels, np.full((len(labels), CLASSES - 1), -1)])
    return Problem((draw.fractions(len(labels), CLASSES), lists if as_lists else labels), answer, (0,), (0,))


def _segments(draw: Draw) -> Problem:
    lengths = np.array([1, 0, 3], np.int64)

    def answer(data: Array, _: Array) -> Array:
        return np.stack([part.sum(0) for part in np.split(data, lengths.cumsum()[:-1])])

    return Problem((draw.values(4, _WIDTH), lengths), answer, (0,), (0,))


def _pixels(draw: Draw) -> Problem:
    """A grid of the centres of pixels, in an image of 5 by 5 whose corners are at -1 and 1."""
    x, y = draw.random.randint(5, size=(2, 2, _WIDTH))
    grid = np.stack([x, y], -1)[None] / 2 - 1
    return Problem((draw.values(1, 2, 5, 5), grid), lambda image, _: image[:, :, y, x], (0, 1), (0,))


def _sequences(draw: Draw) -> Problem:
    lengths = np.array([4, 2, 1], np.int64)
    return Problem((draw.values(4, 3, 2), lengths), lambda x, _: x[np.arange(4)[:, None] < lengths], (0,), (0,))


def _sparse(compressed: bool, draw: Draw) -> Problem:
    """The entries of a matrix of 4 by `CLASSES`: their rows or the pointers to those, their columns and values."""
    rows, columns = np.nonzero(draw.random.rand(4, CLASSES) < 0.5)

    def answer(_: Array, __: Array, values: Array) -> Array:
        dense = np.zeros((4, CLASSES))
        dense[rows, columns] = values
        return dense

    first = np.searchsorted(rows, np.arange(5)) if compressed else rows
    return Problem((first.astype(np.int64), columns.astype(np.int64), draw.values(len(rows), odd=True)), answer, (2,))


def _groups(draw: Draw) -> Problem:
    """Two groups of rows, each with a matrix of its own. Every row spans a multiple of 16 bytes."""
    left, right = (draw.random.randint(-2, 3, shape) * 1.0 for shape in ((16, 8), (2, 8, 8)))
    ends = np.array([8, 16], np.int64)
    return Problem((left, right, ends), lambda a, b, _: np.concatenate([a[:8] @ b[0], a[8:] @ b[1]]), (0, 1))


def _truth(draw: Draw) -> Problem:
    return Problem((np.ones(1),), lambda condition: condition, (0,), (), ("float", "int", "bool"))


def _transcripts(draw: Draw) -> Problem:
    """Logits of (time, batch, class) and a transcript for each of two sequences. The answer sums over every path."""
    steps, targets = 4, np.array([[1, 1 if draw.shape == "duplicates" else 2], [2, 1]], np.int64)
    paths = np.array(list(itertools.product(range(3), repeat=steps)))
    spelled = [[label for label, _ in itertools.groupby(path) if label] for path in paths.tolist()]
    fitting = [paths[[text == target for text in spelled]] for target in targets.tolist()]

    def answer(logits: Array, _: Array) -> Array:
        chances = np.exp(_log_softmax(logits))
        return -np.log([chances[np.arange(steps), row, fits].prod(1).sum() for row, fits in enumerate(fitting)])

    return Problem((2 * draw.fractions(steps, 2, 3), targets), answer, (0,), (0,))


def _regions(end: float, reduce: Callable[..., Array], by_position: bool, draw: Draw) -> Problem:
    """Boxes from 0 to `end` that cut an image's corner into four bins of 2 by 2 whole pixels."""
    images = draw.picks(2)[:100]
    corners = np.tile([0.0, 0.0, end, end], (len(images), 1))

    def answer(features: Array, _: Array) -> Array:
        bins = reduce(features[images, :, :4, :4].reshape(-1, 4, 2, 2, 2, 2), axis=(3, 5))
        return bins.reshape(-1, 16)[:, ::5].reshape(-1, 1, 2, 2) if by_position else bins  # a channel per bin

    return Problem((draw.values(2, 4, 5, 5), np.column_stack([images, corners])), answer, (0, 1), (0,))


def _detections(draw: Draw) -> tuple[Array, Array, Array]:
    """Boxes, their scores, and the cluster of each. A cluster's boxes overlap by far more than `IOU`."""
    count = min(3 * draw.count, 1500)
    clusters = draw.random.randint(max(count // 3, 1), size=count)
    corners = 16.0 * np.stack(np.divmod(clusters, 4), -1)
    if draw.shape != "duplicates":
        corners[:, 0] += draw.random.randint(2, size=count)
    scores = 1 - (1 + draw.random.permutation(count)) / (64 if count < 32 else 4096)
    return np.concatenate([corners, corners + 12], 1), scores, clusters


def _best_of_each(groups: Array, scores: Array) -> Array:
    order = np.argsort(-scores)
    return order[np.sort(np.unique(groups[order], return_index=True)[1])]


def _nms(draw: Draw) -> Problem:
    boxes, scores, clusters = _detections(draw)
    return Problem((boxes, scores), lambda *_: _best_of_each(clusters, scores), (0, 1))


def _nms_by_class(draw: Draw) -> Problem:
    boxes, scores, clusters = _detections(draw)
    classes = draw.random.randint(2, size=len(boxes), dtype=np.int64)
    return Problem((boxes, scores, classes), lambda *_: _best_of_each(2 * clusters + classes, scores), (0, 1))


def _nms_mask(draw: Draw) -> Problem:
    """Rows of four corners and a score, best first, and whether each is kept."""
    boxes, scores, clusters = _detections(draw)
    order = np.argsort(-scores)
    rows = np.column_stack([boxes, scores])[order]
    return Problem((rows,), lambda _: np.isin(order, _best_of_each(clusters, scores)), (0,))


_ADDRESSES: dict[str, Callable[[Draw], _Address]] = {
    "rows": _rows,
    "negative rows": lambda draw: _rows(draw, draw.rows),
    "pairs": _pairs,
    "coordinates": _coordinates,
    "grid": _grid,
    "along": _along,
    "across": _across,
    "flat": _flat,
    "mask": _mask,
}
PROBLEMS: dict[str, Callable[[Draw], Problem]] = {
    **{
        f"{action} {name}": functools.partial(_addressed, address, action)
        for name, address in _ADDRESSES.items()
        for action in ("read", "write", "fill", "add", "max")
    },
    "nonzero": _nonzero,
    "bags": _bags,
    "one hot": _one_hot,
    "nll": functools.partial(_class_loss, lambda scores: scores),
    "cross entropy": functools.partial(_class_loss, _log_softmax),
    "binary": functools.partial(_binary_loss, lambda chances: chances),
    "binary logits": functools.partial(_binary_loss, lambda logits: 1 / (1 + np.exp(-logits))),
    "draw": _certain_draw,
    "coins": functools.partial(_certain, 1),
    "no arrivals": functools.partial(_certain, 0),
    "no spread": _no_spread,
    "repeats": _repeats,
    "unpooling": _unpooling,
    "margins": functools.partial(_margins, False),
    "margins of lists": functools.partial(_margins, True),
    "segments": _segments,
    "pixels": _pixels,
    "sequences": _sequences,
    "sparse coordinates": functools.partial(_sparse, False),
    "sparse rows": functools.partial(_sparse, True),
    "groups": _groups,
    "truth": _truth,
    "transcripts": _transcripts,
    "roi mean": functools.partial(_regions, 4, np.mean, False),
    "roi max": functools.partial(_regions, 3, np.max, False),
    "roi mean by position": functools.partial(_regions, 4, np.mean, True),
    "nms": _nms,
    "nms by class": _nms_by_class,
    "nms mask": _nms_mask,
}
