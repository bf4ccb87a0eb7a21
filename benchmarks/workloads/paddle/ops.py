"""Single calls of Paddle's ops."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import paddle
import paddle.nn.functional as F

from benchmarks.workloads import NMS_SIZES, ROWS, SIZES, WIDTH, Case, inputs, scored_boxes, within


def _guarded(x: SimpleNamespace) -> Iterator[Case]:
    rows, labels = partial(within, x.rows, ROWS), partial(within, x.labels, WIDTH)
    pairs, table, targets = partial(within, x.pairs, ROWS), x.table.clone(), x.mask.astype("float32")
    yield Case("index_put", lambda: table.__setitem__(x.rows, x.values), rows)
    yield Case("index", lambda: x.table[x.rows], rows)
    yield Case("gather", lambda: paddle.gather(x.table, x.rows), rows)
    yield Case("gather_nd", lambda: paddle.gather_nd(x.table, x.pairs), pairs)
    yield Case("scatter", lambda: paddle.scatter(x.table, x.rows, x.values), rows)
    yield Case("scatter_add", lambda: paddle.scatter_nd_add(x.table, x.pairs, x.flat), pairs)
    yield Case("index_select", lambda: paddle.index_select(x.table, x.rows), rows)
    yield Case("index_add", lambda: paddle.index_add(x.table, x.rows, 0, x.values), rows)
    yield Case("embedding", lambda: F.embedding(x.rows, x.table), rows)
    yield Case("one_hot", lambda: F.one_hot(x.labels, WIDTH), labels)
    yield Case("nll_loss", lambda: F.nll_loss(x.values, x.labels), labels)
    yield Case("cross_entropy", lambda: F.cross_entropy(x.values, x.labels), labels)
    yield Case("binary_cross_entropy", lambda: F.binary_cross_entropy(x.flat, targets), partial(within, x.flat, 1))
    yield Case("multinomial", lambda: paddle.multinomial(x.flat, 1), lambda: x.flat.min() >= 0)


def _detections(count: int) -> Iterator[Case]:
    boxes, scores = map(paddle.to_tensor, scored_boxes(count))
    batch = boxes[None], scores[None, None]
    calls = {
        "nms": lambda: paddle.vision.ops.nms(boxes, 0.5, scores),
        "multiclass_nms": lambda: paddle._C_ops.multiclass_nms3(*batch, None, 0.0, -1, -1, 0.5, True, 1.0, -1),
        "matrix_nms": lambda: paddle.vision.ops.matrix_nms(*batch, 0.0, 0.0, -1, -1, background_label=-1),
    }
    return (Case(name, call, lambda: boxes.isfinite().all(), count) for name, call in calls.items())


def guarded(device: str) -> Iterator[Case]:
    for size, count in zip(SIZES, NMS_SIZES):
        yield from (case._replace(size=size) for case in _guarded(inputs(size, paddle.to_tensor)))
        yield from _detections(count)


def unguarded(device: str) -> Iterator[Case]:
    x, layer = inputs(SIZES[0], paddle.to_tensor), paddle.nn.Linear(WIDTH, WIDTH)
    yield Case("x + y", lambda: x.values + x.values)
    yield Case("x[2:9]", lambda: x.values[2:9])
    yield Case("softmax", lambda: F.softmax(x.values))
    yield Case("a linear layer", lambda: layer(x.values))
