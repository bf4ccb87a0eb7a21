"""Single calls of MindSpore's ops."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from benchmarks.workloads import NMS_SIZES, ROWS, SIZES, WIDTH, Case, inputs, scored_boxes, within
from benchmarks.workloads.mindspore import use_one_thread


def _guarded(x: SimpleNamespace) -> Iterator[Case]:
    rows, labels = partial(within, x.rows, ROWS), partial(within, x.labels, WIDTH)
    pairs, table, targets = partial(within, x.pairs, ROWS), x.table.copy(), x.mask.astype(ms.float32)
    weights, layer, rows32 = ms.Parameter(x.table.copy()), nn.Embedding(ROWS, WIDTH), x.rows.astype(ms.int32)
    yield Case("index_put", lambda: table.__setitem__(x.rows, x.values), rows)
    yield Case("index", lambda: x.table[x.rows], rows)
    yield Case("gather", lambda: ops.gather(x.table, x.rows, 0), rows)
    yield Case("gather_nd", lambda: ops.gather_nd(x.table, x.pairs), pairs)
    yield Case("scatter", lambda: ops.scatter(x.values, 1, x.picks, x.column), labels)
    yield Case("scatter_add", lambda: ops.tensor_scatter_add(x.table, x.pairs, x.flat), pairs)
    yield Case("scatter_reduce", lambda: ops.tensor_scatter_max(x.table, x.pairs, x.flat), pairs)
    yield Case("index_select", lambda: ops.index_select(x.table, 0, x.rows), rows)
    yield Case("index_add", lambda: ops.index_add(weights, rows32, x.values, 0), rows)
    yield Case("index_fill", lambda: ops.index_fill(x.table, 0, rows32, 1.0), rows)
    yield Case("take", lambda: x.table.take(x.rows), rows)
    yield Case("embedding", lambda: layer(x.rows), rows)
    yield Case("nll_loss", lambda: ops.nll_loss(x.values, x.labels32), labels)
    yield Case("cross_entropy", lambda: ops.cross_entropy(x.values, x.labels32), labels)
    yield Case("binary_cross_entropy", lambda: ops.binary_cross_entropy(x.flat, targets), partial(within, x.flat, 1))
    with_logits = partial(ops.binary_cross_entropy_with_logits, x.flat, targets)
    yield Case("binary_cross_entropy_with_logits", with_logits, partial(within, targets, 2))


def _detections(count: int) -> Case:
    boxes, nms = ms.Tensor(np.column_stack(scored_boxes(count))), ops.NMSWithMask(0.5)
    return Case("nms", lambda: nms(boxes), lambda: boxes.isfinite().all(), count)


def guarded(device: str) -> Iterator[Case]:
    use_one_thread()
    for size, count in zip(SIZES, NMS_SIZES):
        yield from (case._replace(size=size) for case in _guarded(inputs(size, ms.Tensor)))
        yield _detections(count)


def unguarded(device: str) -> Iterator[Case]:
    use_one_thread()
    x, layer = inputs(SIZES[0], ms.Tensor), nn.Dense(WIDTH, WIDTH)
    yield Case("x + y", lambda: x.values + x.values)
    yield Case("x[2:9]", lambda: x.values[2:9])
    yield Case("softmax", lambda: ops.softmax(x.values))
    yield Case("a linear layer", lambda: layer(x.values))
