"""One call for each way to reach a guarded kernel. Each selects among 3 columns, or rows, with the index `i`."""

from typing import Callable, NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import _legacy_C_ops as legacy
from paddle import to_tensor as T


class Call(NamedTuple):
    op: str
    function: Callable  # of a table of 3 by 3, and `i`
    argument: str
    position: tuple
    in_place: bool = False


def table(dtype="float32"):
    return T(np.arange(1, 10, dtype=np.float32).reshape(3, 3) / 4).astype(dtype)


def like(x, *shape):
    """Values to write. They take a gradient, without which Paddle 2.6 crashes in that of `index_add`."""
    return T(np.full(shape, 9), x.dtype, stop_gradient=False)


def assign(x, key, value):
    x[key] = value
    return x


def column(i):
    return T([[0], [i], [1]])


CALLS = {
    "x[tensor]": Call("index", lambda x, i: x[T([0, i])], "indices[0]", (1,)),
    "x[list]": Call("index", lambda x, i: x[[0, i]], "indices[0]", (1,)),
    "x[:, array]": Call("index", lambda x, i: x[:, np.array([0, i])], "indices[1]", (1,)),
    "x[..., int32, None]": Call("index", lambda x, i: x[..., T([0, i], "int32"), None], "indices[1]", (1,)),
    "x[mask, tensor]": Call("index", lambda x, i: x[T([True, False, True]), T([0, i])], "indices[1]", (1,)),
    "x[tensor] = v": Call("index_put", lambda x, i: assign(x, T([0, i]), like(x, 2, 3)), "indices[0]", (1,), True),
    "x[:, list] = 9": Call("index_put", lambda x, i: assign(x, (slice(None), [0, i]), 9.0), "indices[1]", (1,), True),
    "index_put": Call("index_put", lambda x, i: paddle.index_put(x, (T([0, i]),), like(x, 2, 3)), "indices[0]", (1,)),
    "index_put by keyword": Call(
        "index_put",
        lambda x, i: paddle.index_put(x=x, indices=[T([1, 1]), T([0, i])], value=like(x, 2), accumulate=True),
        "indices[1]",
        (1,),
    ),
    "index_put_": Call("index_put", lambda x, i: x.index_put_((T([0, i]),), like(x, 2, 3)), "indices[0]", (1,), True),
    "gather": Call("gather", lambda x, i: paddle.gather(x, T([0, i])), "index", (1,)),
    "gather along 1": Call("gather", lambda x, i: x.gather(T([0, i]), axis=1), "index", (1,)),
    "take_along_axis": Call("gather", lambda x, i: paddle.take_along_axis(x, column(i), -1), "indices", (1, 0)),
    "index_sample": Call("gather", lambda x, i: paddle.index_sample(x, column(i)), "index", (1, 0)),
    "gather_nd": Call("gather_nd", lambda x, i: paddle.gather_nd(x, T([[0, 0], [1, i]])), "index", (1, 1)),
    "index_select": Call("index_select", lambda x, i: paddle.index_select(x, T([0, i]), 1), "index", (1,)),
    "scatter": Call("scatter", lambda x, i: paddle.scatter(x, T([0, i]), like(x, 2, 3)), "index", (1,)),
    "scatter_": Call("scatter", lambda x, i: x.scatter_(T([0, i]), like(x, 2, 3)), "index", (1,), True),
    "put_along_axis": Call("scatter", lambda x, i: x.put_along_axis(column(i), like(x, 3, 1), 1), "indices", (1, 0)),
    "put_along_axis_": Call(
        "scatter", lambda x, i: x.put_along_axis_(column(i), like(x, 3, 1), 1), "indices", (1, 0), True
    ),
    "scatter_nd_add": Call("scatter_add", lambda x, i: x.scatter_nd_add(T([[1, i]]), like(x, 1)), "index", (0, 1)),
    "index_add": Call("index_add", lambda x, i: paddle.index_add(x, T([0, i]), 1, like(x, 3, 2)), "index", (1,)),
    "index_add_": Call("index_add", lambda x, i: x.index_add_(T([0, i]), 1, like(x, 3, 2)), "index", (1,), True),
    "embedding": Call("embedding", lambda x, i: F.embedding(column(i), x), "x", (1, 0)),
    "one_hot": Call("one_hot", lambda x, i: F.one_hot(T([0, i]), 3), "x", (1,)),
    "cross_entropy": Call("cross_entropy", lambda x, i: F.cross_entropy(x, T([0, i, -100])), "label", (1,)),
    "cross_entropy with weights": Call(
        "cross_entropy", lambda x, i: F.cross_entropy(x, T([0, i, 255]), T([1.0, 2, 3]), 255), "label", (1,)
    ),
    "nll_loss": Call("nll_loss", lambda x, i: F.nll_loss(x, T([0, i, -100])), "label", (1,)),
    "ctc_loss": Call(
        "ctc_loss", lambda x, i: F.ctc_loss(x[:, None], T([[1, i, -1]], "int32"), T([3]), T([2])), "labels", (0, 1)
    ),
    # As every function called its kernel up to Paddle 2.3.
    "legacy gather": Call(
        "gather", lambda x, i: legacy.gather(x, T([0, i]), None, "axis", 1, "overwrite", False), "index", (1,)
    ),
    "legacy gather_nd": Call("gather_nd", lambda x, i: legacy.gather_nd(x, T([[0, 0], [1, i]])), "index", (1, 1)),
    "legacy index_select": Call(
        "index_select", lambda x, i: legacy.index_select(x, T([0, i]), "dim", 1), "index", (1,)
    ),
    "legacy take_along_axis": Call(
        "gather", lambda x, i: legacy.take_along_axis(x, column(i), "Axis", 1), "indices", (1, 0)
    ),
    "legacy put_along_axis": Call(
        "scatter",
        lambda x, i: legacy.put_along_axis(x, column(i), like(x, 3, 1), "Axis", 1, "Reduce", "assign"),
        "indices",
        (1, 0),
    ),
    "legacy scatter": Call(
        "scatter", lambda x, i: legacy.scatter(x, T([0, i]), like(x, 2, 3), "overwrite", True), "index", (1,)
    ),
    "legacy one_hot": Call("one_hot", lambda x, i: legacy.one_hot_v2(T([0, i]), "depth", 3), "x", (1,)),
    "legacy cross_entropy": Call(
        "cross_entropy",
        lambda x, i: legacy.softmax_with_cross_entropy(x, column(i), "ignore_index", 255, "axis", -1)[1],
        "label",
        (1,),
    ),
}

BOXES = [[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30], [0, 0, 10, 11]]
SCORES = [0.8, 0.9, 0.5, 0.9]
_NMS3 = ("background_label", -1, "score_threshold", 0.1, "nms_top_k", 9, "nms_threshold", 0.5, "keep_top_k", 9)

# name: (op, a function of boxes and scores). The attribute pairs are how PaddleDetection calls its kernels.
DETECTORS = {
    "nms": ("nms", lambda boxes, scores: paddle.vision.ops.nms(boxes, 0.5, scores)),
    "nms by class": ("nms", lambda boxes, scores: paddle.vision.ops.nms(boxes, 0.5, scores, T([0, 0, 0, 1]), [0, 1])),
    "multiclass_nms3": (
        "multiclass_nms",
        lambda boxes, scores: paddle._C_ops.multiclass_nms3(
            boxes[None], scores[None, None], None, 0.1, 9, 9, 0.5, False, 1.0, -1
        ),
    ),
    "legacy multiclass_nms3": (
        "multiclass_nms",
        lambda boxes, scores: legacy.multiclass_nms3(boxes[None], scores[None, None], None, *_NMS3),
    ),
    "matrix_nms": (
        "matrix_nms",
        lambda boxes, scores: paddle.vision.ops.matrix_nms(
            boxes[None], scores[None, None], 0.1, 0.2, 9, 9, background_label=-1, return_index=True
        ),
    ),
    "legacy matrix_nms": (
        "matrix_nms",
        lambda boxes, scores: legacy.matrix_nms(
            boxes[None], scores[None, None], *_NMS3[:6], "post_threshold", 0.2, "keep_top_k", 9
        ),
    ),
}


def described(result):
    """All that a program can see of a result."""
    if isinstance(result, (tuple, list)):
        return [described(item) for item in result]
    if 0 in result.shape:  # it has no memory, and so no place to speak of
        return result.shape, result.dtype, result.stop_gradient
    is_here = str(result.place) == f"Place({paddle.get_device()})"
    return result.numpy().tobytes(), result.shape, result.dtype, is_here, result.stop_gradient


def on_cpu(function, *args):
    """`function(*args)` with the CPU as the current device."""
    current = paddle.get_device()
    paddle.set_device("cpu")
    try:
        return function(*args)
    finally:
        paddle.set_device(current)


def outcome(function, *args):
    """The result of `function(table, *args)`, the table after it, and the table's gradient."""
    leaf = table()
    leaf.stop_gradient = False
    x = leaf * 1
    result = function(x, *args)
    if not result.stop_gradient and 0 not in result.shape:
        (result * result).sum().backward()
    return described([result, x]), result is x, None if leaf.grad is None else leaf.grad.numpy().tobytes()


# The simulated device has no float16 kernels for these. The last setting casts every other op, those of a check too.
_IN_FLOAT32 = {"softmax_with_cross_entropy", "cross_entropy_with_softmax", "bce_loss", "gather", "batch_norm"}
AUTOCASTS = {
    "O1": {"level": "O1"},
    "O2": {"level": "O2"},
    "O2 throughout": {"level": "O2", "use_promote": False, "custom_black_list": _IN_FLOAT32},
}
