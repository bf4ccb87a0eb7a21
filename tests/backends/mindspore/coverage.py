"""Which ops are guarded in eager code and inside `ms.jit`, found by making a bad call under safeops.

An unguarded bad call may crash, so the calls run in a child process, which is started again after each crash.
"""

import functools
import os
import re
import sys
import tempfile
import warnings

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import safeops
from safeops._backends.mindspore import bindings, internals
from safeops._backends.mindspore.adapter import BACKEND
from safeops._backends.mindspore.intercept import sources
from safeops._core.runtime.state import state
from safeops._doctor.probe import cases
from safeops._doctor.probe.mindspore_kit import KIT
from safeops._ops.samples import SampleDraw
from tests.backends.mindspore.calls import floats, ints, mint, table, weight
from tests.process import run_python

MODES = ("eager", "graph")
_SAFE = ("one_hot", "grid_sample")  # MindSpore gives a result for what torch would refuse
_REMEDIED = ("nonzero", "masked_select")  # nothing to check, so the call must meet the guard that applies their remedy
# A graph with one of these does not compile for the CPU. It gets the `cpu` remedy, or failing that a stand-in kernel.
_WITHOUT_KERNEL = ("index_select", "take", "index_copy", "put", "normal", "repeat_interleave", "multilabel_margin_loss")
_OTHER_NAMES = {"roi_pool": "roipool(ing)?", "fractional_max_pool": "fractionalmaxpool[23]d"}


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


def _coo(indices, values):
    return ms.COOTensor(indices, values, (3, 3)).values


def _csr(pointers, indices, values):
    return ms.CSRTensor(pointers, indices, values, (1, 3)).values


def _grouped(left, right, ends):
    return ops.auto_generate.GroupedMatmul(3, 0)([left], [right[None]], None, None, None, None, None, ends)


def _stand_in_kernel(*args, **kwargs):
    return args[:3][1:]


def _probes():
    """op: (a function or primitive, its bad arguments)"""
    rows, points, pair = ints([0, 3]), ints([[0, 1], [0, 3]]), floats([1, 2])
    image = floats(np.ones((1, 1, 2, 2)))
    probes = {
        "index": (_index, table(), rows),
        "index_put": (_index_put, table(), rows),
        "gather": (ops.gather, table(), rows, 0),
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
        "masked_scatter": (ops.operations.array_ops.MaskedScatter(), table(), table() >= 0, pair),
        "roi_align": (ops.ROIAlign(1, 1, 1.0), image, floats([[1, 0, 0, 1, 1]])),
        "ps_roi_pool": (ops.operations.nn_ops.PSROIPooling(1.0, 1, 1), image, floats([[[1], [0], [0], [1], [1]]])),
        "ctc_loss": (ops.ctc_loss, floats(np.zeros((2, 1, 3))), ints([[3]]), ints([2]), ints([1])),
        "bernoulli": (ops.bernoulli, pair, pair),
        "poisson": (ops.random_poisson, ints([1]), -pair),
        "max_unpool": (ops.max_unpool2d, image, ints([[[[0, 1], [2, 16]]]]), 2),
        "multi_margin_loss": (ops.multi_margin_loss, table()[:2], rows.astype(ms.int64)),
        "multilabel_margin_loss": (ops.multilabel_margin_loss, floats([[1, 2]]), ints([[0, 2]])),
        "segment_reduce": (ops.operations.array_ops.SegmentSum(), pair, ints([1, 0])),
        "grid_sample": (ops.grid_sample, image, floats([[[[0, np.nan]]]]), "bilinear", "border"),
        "sparse_coo_tensor": (_coo, points, pair),
        "sparse_compressed_tensor": (_csr, ints([0, 2]), rows, pair),
        "nonzero": (ops.nonzero, pair),
        "masked_select": (ops.masked_select, pair, pair > 1),
    }
    if mint:
        probes["normal"] = (mint.normal, pair, -pair)
        probes["repeat_interleave"] = (mint.repeat_interleave, pair, 2 - rows)
        probes["_grouped_mm"] = (_grouped, table(), table(), ints([4]).astype(ms.int64))
        probes["take"] = (mint.take, table(), rows * 3)
        probes["index_copy"] = (_index_copy, table(), rows)
        probes["put"] = (_put, table(), rows)
    for row in KIT.rows:
        if row.op not in probes:  # the function of that name, or else the probe's call, on the bad sample
            case = cases.usual_case(row, SampleDraw()).spoiled()
            probes[row.op] = (getattr(ops, row.op, row.call), *case.tensors(KIT), *case.sample.constants)
    return probes


def _compiled(function, args):
    """The call as a program would spell it. Its tensors are the graph's inputs, and the rest are constants."""
    names = [f"arg{position}" for position in range(len(args))]
    constants = {f"constant{k}": arg for k, arg in enumerate(args) if not isinstance(arg, ms.Tensor)}
    passed = ", ".join(
        name if isinstance(arg, ms.Tensor) else f"constant{k}" for k, (name, arg) in enumerate(zip(names, args))
    )
    made = sources.define("call", ", ".join(names), [f"return function({passed})"], {"function": function, **constants})
    made.__module__ = __name__
    return ms.jit(made)


def _is_noticed(op, mode, function, *args):
    call = functools.partial(function if mode == "eager" else _compiled(function, args), *args)
    before, ran = _said(op), False
    state.plans.clear()  # each intercepted call leaves one
    try:
        for _ in range(3 if op == "schedule" else 1):
            safeops.safe_loss(lambda: call())() if op == "binary_cross_entropy_with_logits" else call()
        BACKEND.synchronize("cpu")
        ran = True
    except Exception as error:  # ours is counted as an event; MindSpore's own means that the call was launched
        print(op, error, file=sys.stderr)
    if op in _REMEDIED:
        return any(key[1].op == op for key in state.plans)
    return _said(op) > before or (ran and op in _SAFE and "safe")


def _said(op):
    return sum(event.count for event in safeops.events() if event.op == op and event.kind != "fallback")


def _work(mode, start):
    warnings.simplefilter("ignore")
    internals.block_on_launches()
    safeops.enable(fallback=_WITHOUT_KERNEL if mode == "graph" else ())
    if mode == "graph":
        for guard in (*bindings.PRIMITIVES.values(), *bindings.values.METHODS.values()):
            if guard.op in _WITHOUT_KERNEL and guard.host is None:
                object.__setattr__(guard, "host", _stand_in_kernel)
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
        results.update({op: {"True": True, "False": False}.get(answer, answer) for _, op, answer in lines})
        if len(results) < len(names):
            assert "Traceback" not in child.stderr, child.stderr
            results[names[len(results)]] = False  # it crashed
    return results


def guarded(op, mode):
    """None if MindSpore has no such op."""
    if op in _results(mode):
        return _results(mode)[op]
    names = [name for owner in (ops, nn, mint, mint.nn, mint.nn.functional, ms.Tensor) for name in dir(owner)]
    pattern = _OTHER_NAMES.get(op, op.replace("_", ""))  # without case and underscores
    return False if any(re.fullmatch(pattern, name.lower().replace("_", "")) for name in names) else None


if __name__ == "__main__":
    _work(sys.argv[1], int(sys.argv[2]))
