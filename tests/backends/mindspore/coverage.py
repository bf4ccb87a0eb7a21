"""Which ops are guarded in eager code and inside `ms.jit`, found by making a bad call under safeops.

An unguarded bad call may crash, so the calls run in a child process, which is started again after each crash.
"""

import functools
import os
import sys
import tempfile
import warnings

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import safeops
from safeops._backends.mindspore.adapter import BACKEND
from tests.backends.mindspore.calls import floats, ints, mint, table, weight
from tests.process import run_python

MODES = ("eager", "graph")


def _index(values, rows):
    return values[rows]


def _index_put(values, rows):
    values[rows * 0, rows] = 1.0
    return values


def _index_copy(values, rows):
    return values.index_copy_(0, rows, values[:2])


def _put(values, rows):
    return values.put_(rows * 3, values[0, :2])


def _soft_targets(values, targets):
    return ops.binary_cross_entropy_with_logits(values, targets, ops.ones_like(values), ops.ones_like(values))


def _probes():
    """op: (a function or primitive, its bad arguments)"""
    rows, points, pair = ints([0, 3]), ints([[0, 1], [0, 3]]), floats([1, 2])
    image = floats(np.ones((1, 1, 2, 2)))
    probes = {
        "index": (_index, table(), rows),
        "index_put": (_index_put, table(), rows),
        "gather": (ops.gather, table(), rows, 0),
        "gather_nd": (ops.gather_nd, table(), points),
        "scatter": (ops.TensorScatterUpdate(), table(), points, pair),
        "scatter_add": (ops.tensor_scatter_add, table(), points, pair),
        "scatter_reduce": (ops.tensor_scatter_max, table(), points, pair),
        "index_select": (mint.index_select if mint else ops.index_select, table(), 0, rows),
        "index_add": (ops.index_add, weight(table()), rows, table()[:2], 0),
        "index_fill": (ops.index_fill, table(), 0, rows, 1.0),
        "embedding": (nn.Embedding(3, 2), ints([-1])),
        "cross_entropy": (ops.cross_entropy, table(), ints([0, 1, -1])),
        "nll_loss": (ops.nll_loss, table(), ints([0, 1, -1])),
        "binary_cross_entropy": (ops.binary_cross_entropy, pair, pair / 2),
        "binary_cross_entropy_with_logits": (_soft_targets, pair, pair),
        "nms": (ops.NMSWithMask(), floats([[0, 0, 1, np.nan, 1]])),
        "schedule": (nn.SGD([weight(pair)], [0.1, 0.2]), (pair,)),
        "one_hot": (ops.one_hot, rows, 3, floats(1), floats(0)),
        "multinomial": (ops.multinomial, floats([-1, 2]), 1),
        "masked_scatter": (ops.operations.array_ops.MaskedScatter(), table(), table() >= 0, pair),
        "roi_align": (ops.ROIAlign(1, 1, 1.0), image, floats([[1, 0, 0, 1, 1]])),
        "ps_roi_pool": (ops.operations.nn_ops.PSROIPooling(1.0, 1, 1), image, floats([[[1], [0], [0], [1], [1]]])),
        "ctc_loss": (ops.ctc_loss, floats(np.zeros((2, 1, 3))), ints([[3]]), ints([2]), ints([1])),
    }
    if mint:
        probes["take"] = (mint.take, table(), rows * 3)
        probes["index_copy"] = (_index_copy, table(), rows)
        probes["put"] = (_put, table(), rows)
    return probes


def _is_noticed(op, mode, function, *args):
    def compiled(*args):
        return function(*args)

    call = functools.partial(function if mode == "eager" else ms.jit(compiled), *args)
    before = sum(event.count for event in safeops.events())
    try:
        for _ in range(3 if op == "schedule" else 1):
            safeops.safe_loss(lambda: call())() if op == "binary_cross_entropy_with_logits" else call()
        BACKEND.synchronize("cpu")
    except Exception:  # ours is counted as an event; MindSpore's own means that the call was launched
        pass
    return sum(event.count for event in safeops.events()) > before


def _work(mode, start):
    warnings.simplefilter("ignore")
    safeops.enable()
    for op, probe in list(_probes().items())[start:]:
        print(f"\nprobed {op} {_is_noticed(op, mode, *probe)}", flush=True)
    os._exit(0)


@functools.cache
def _results(mode):
    names, results = list(_probes()), {}
    while len(results) < len(names):
        with tempfile.TemporaryDirectory() as folder:  # a failed compile leaves files behind
            child = run_python("-m", __name__, mode, len(results), cwd=folder, timeout=120)
        lines = [line.split() for line in child.stdout.splitlines() if line.startswith("probed ")]
        results.update({op: answer == "True" for _, op, answer in lines})
        if len(results) < len(names):
            assert "Traceback" not in child.stderr, child.stderr
            results[names[len(results)]] = False  # it crashed
    return results


def guarded(op, mode):
    """None if MindSpore has no such op, or none that takes input which could be out of range."""
    return _results(mode).get(op)


if __name__ == "__main__":
    _work(sys.argv[1], int(sys.argv[2]))
