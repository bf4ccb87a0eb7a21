"""Each guarded spelling, as a call on a 3 by 3 table whose last index is `k`: valid at 2, and bad at 3."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

mint = getattr(ms, "mint", None)


def floats(values):
    return Tensor(np.array(values, np.float32))


def ints(values):
    return Tensor(np.array(values, np.int32))


def table():
    return floats(np.arange(9).reshape(3, 3))


def weight(values):
    return ms.Parameter(floats(values.asnumpy()), name="weight")


def assigned(tensor, subscript, value=-1.0):
    tensor[subscript] = value
    return tensor


def rows(k):
    return ints([0, k])


def columns(k):
    return ints([[0, 1], [1, k], [0, 2]])


def points(k):
    return ints([[0, 1], [1, k]])


def embedding(values, ids):
    return nn.Embedding(3, 3, embedding_table=values)(ids)


def block():
    return -floats(np.arange(6).reshape(3, 2))


def pair():
    return floats([0.25, 0.5])


# name: (op, position of `k`, call)
CLASSIC = {
    "t[i]": ("index", (1,), lambda t, k: t[rows(k)]),
    "t[:, i]": ("index", (1,), lambda t, k: t[:, rows(k)]),
    "t[None, ..., i]": ("index", (1,), lambda t, k: t[None, ..., rows(k)]),
    "t[list]": ("index", (1,), lambda t, k: t[[0, k]]),
    "result[i]": ("index", (1,), lambda t, k: (t + 1)[rows(k)]),
    "parameter[i]": ("index", (1,), lambda t, k: weight(t)[rows(k)]),
    "t[i, j] = v": ("index_put", (1,), lambda t, k: assigned(t, (rows(0), rows(k)))),
    "result[i, j] = v": ("index_put", (1,), lambda t, k: assigned(t + 1, (rows(0), rows(k)))),
    "t[0, k] = v": ("index_put", (), lambda t, k: assigned(t, (0, k))),
    "t.index_put": ("index_put", (1,), lambda t, k: t.index_put([rows(0), rows(k)], pair())),
    "ops.gather": ("gather", (1,), lambda t, k: ops.gather(t, rows(k), 1)),
    "t.gather": ("gather", (1,), lambda t, k: t.gather(rows(k), 0)),
    "ops.gather_elements": ("gather", (1, 1), lambda t, k: ops.gather_elements(t, 1, columns(k))),
    "ops.index_select": ("gather", (1,), lambda t, k: ops.index_select(t, 0, rows(k))),
    "ops.gather_nd": ("gather_nd", (1, 1), lambda t, k: ops.gather_nd(t, points(k))),
    "ops.scatter": ("scatter", (1, 1), lambda t, k: ops.scatter(t, 1, columns(k), block())),
    "t.scatter": ("scatter", (1, 1), lambda t, k: t.scatter(1, columns(k), block())),
    "elements": ("scatter", (1, 1), lambda t, k: ops.tensor_scatter_elements(t, columns(k), block(), 1)),
    "ops.scatter_nd": ("scatter", (1, 1), lambda t, k: ops.scatter_nd(points(k), pair(), (3, 3))),
    "ops.scatter_update": ("scatter", (1,), lambda t, k: ops.scatter_update(weight(t), rows(k), t[1:])),
    "ScatterNdUpdate": ("scatter", (1, 1), lambda t, k: ops.ScatterNdUpdate()(weight(t), points(k), pair())),
    "TensorScatterUpdate": ("scatter", (1, 1), lambda t, k: ops.TensorScatterUpdate()(t, points(k), pair())),
    "ops.scatter_add": ("scatter_add", (1,), lambda t, k: ops.scatter_add(weight(t), rows(k), t[1:])),
    "ops.scatter_nd_add": ("scatter_add", (1, 1), lambda t, k: ops.scatter_nd_add(weight(t), points(k), pair())),
    "t.scatter_add": ("scatter_add", (1, 1), lambda t, k: t.scatter_add(points(k), pair())),
    "ops.scatter_max": ("scatter_reduce", (1,), lambda t, k: ops.scatter_max(weight(t), rows(k), t[1:])),
    "tensor_scatter_mul": ("scatter_reduce", (1, 1), lambda t, k: ops.tensor_scatter_mul(t, points(k), pair())),
    "ops.index_add": ("index_add", (1,), lambda t, k: ops.index_add(weight(t), rows(k), t[1:], 0)),
    "ops.index_fill": ("index_fill", (1,), lambda t, k: ops.index_fill(t, 0, rows(k), 1.0)),
    "nn.Embedding": ("embedding", (1, 1), lambda t, k: embedding(t, points(k))),
    "ops.cross_entropy": ("cross_entropy", (1,), lambda t, k: ops.cross_entropy(t[1:], rows(k))),
    "nn.CrossEntropyLoss": ("cross_entropy", (1,), lambda t, k: nn.CrossEntropyLoss()(t[1:], rows(k))),
    "sparse mean": ("cross_entropy", (1,), lambda t, k: nn.SoftmaxCrossEntropyWithLogits(True, "mean")(t[1:], rows(k))),
    "sparse": ("cross_entropy", (1,), lambda t, k: nn.SoftmaxCrossEntropyWithLogits(True)(t[1:], rows(k))),
    "ops.nll_loss": ("nll_loss", (1,), lambda t, k: ops.nll_loss(t[1:], rows(k))),
    "nn.NLLLoss": ("nll_loss", (1,), lambda t, k: nn.NLLLoss()(t[1:], rows(k))),
    "ops.NLLLoss": ("nll_loss", (1,), lambda t, k: ops.NLLLoss()(t[1:], rows(k), t[1])[0]),
}
MINT = {
    "mint.gather": ("gather", (1, 1), lambda t, k: mint.gather(t, 1, columns(k))),
    "t.gather(dim)": ("gather", (1, 1), lambda t, k: t.gather(dim=1, index=columns(k))),
    "t.index_select": ("index_select", (1,), lambda t, k: t.index_select(0, rows(k))),
    "mint.scatter": ("scatter", (1, 1), lambda t, k: mint.scatter(t, 1, columns(k), block())),
    "mint.scatter(value)": ("scatter", (1, 1), lambda t, k: mint.scatter(t, 1, columns(k), 2.0)),
    "mint.index_add": ("index_add", (1,), lambda t, k: mint.index_add(weight(t), 0, rows(k), t[1:])),
    "GatherNdExt": ("gather_nd", (1, 1), lambda t, k: ops.auto_generate.GatherNdExt()(t, points(k))),
    "mint nll_loss": ("nll_loss", (1,), lambda t, k: mint.nn.functional.nll_loss(t[1:], rows(k))),
}
# These have no CPU kernel: (op, position, call, the same through `ops`).
DEVICE_ONLY = {
    "mint.index_select": ("index_select", (1,), lambda t, k: mint.index_select(t, 1, rows(k)), "ops.gather"),
    "mint.take": ("take", (1,), lambda t, k: mint.take(t[0], rows(k)), lambda t, k: t[0][rows(k)]),
    "mint.scatter_add": (
        "scatter_add",
        (1, 1),
        lambda t, k: mint.scatter_add(t, 1, columns(k), block()),
        lambda t, k: ops.tensor_scatter_elements(t, columns(k), block(), 1, "add"),
    ),
    "t.scatter_": ("scatter", (1, 1), lambda t, k: (t.scatter_(1, columns(k), block()), t)[1], "ops.scatter"),
    "t.index_fill_": ("index_fill", (1,), lambda t, k: (t.index_fill_(0, rows(k), 1.0), t)[1], "ops.index_fill"),
    "t.index_copy_": (
        "index_copy",
        (1,),
        lambda t, k: (t.index_copy_(0, rows(k), table()[1:]), t)[1],
        "ops.scatter_update",
    ),
    "t.index_put_": ("index_put", (1,), lambda t, k: (t.index_put_([rows(0), rows(k)], pair()), t)[1], "t.index_put"),
    "t.put_": (
        "put",
        (1,),
        lambda t, k: t.sum(0).put_(rows(k), pair()),
        lambda t, k: assigned(t.sum(0), rows(k), pair()),
    ),
    "mint embedding": ("embedding", (1, 1), lambda t, k: mint.nn.functional.embedding(points(k), t), "nn.Embedding"),
    "mint cross_entropy": (
        "cross_entropy",
        (1,),
        lambda t, k: mint.nn.functional.cross_entropy(t[1:], rows(k)),
        "ops.cross_entropy",
    ),
    "CrossEntropyLoss": (
        "cross_entropy",
        (1,),
        lambda t, k: ops.auto_generate.CrossEntropyLoss()(t[1:], rows(k).astype(ms.int64))[0][0],
        "ops.cross_entropy",
    ),
    "mint.nn.CrossEntropyLoss": (
        "cross_entropy",
        (1,),
        lambda t, k: mint.nn.CrossEntropyLoss()(t[1:], rows(k)),
        "ops.cross_entropy",
    ),
}
if mint is None:
    MINT, DEVICE_ONLY = {}, {}
ON_CPU = {**CLASSIC, **MINT}
