"""Whether safeops guards an op on this Paddle, found out by calling it. `graph` is `to_static(full_graph=True)`."""

import contextlib
import warnings

import paddle
import paddle.nn.functional as F
from paddle import to_tensor as T
from paddle.vision import ops

import safeops
from safeops._core.evidence.history import History
from safeops._core.runtime.state import state

MODES = ("eager", "graph")


def _nan_boxes(x):
    return (x[:, :1] - 9).sqrt().tile([1, 4]).unsqueeze(0)


def _scores(x):
    return x[:, 0].reshape([1, 1, 2])


def _multiclass_nms(x, i):
    if paddle.in_dynamic_mode() or paddle.framework.in_pir_mode():
        return paddle._C_ops.multiclass_nms3(_nan_boxes(x), _scores(x), None, 0.1, 9, 9, 0.5, False, 1.0, -1)[0]
    helper = paddle.base.layer_helper.LayerHelper("multiclass_nms3")  # how PaddleDetection builds an older graph
    kinds = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    outputs = {name: helper.create_variable_for_type_inference(kind) for name, kind in kinds.items()}
    attributes = {"score_threshold": 0.1, "nms_top_k": 9, "keep_top_k": 9, "background_label": -1}
    inputs = {"BBoxes": _nan_boxes(x), "Scores": _scores(x)}
    helper.append_op(type="multiclass_nms3", inputs=inputs, outputs=outputs, attrs=attributes)
    return outputs["Out"]


def _roi(function):
    return lambda x, i: function(x.reshape([1, 2, 1, 3]), paddle.ones([1, 4]), paddle.ones([1], "int32"), 1)


# Each takes a table of 2 by 3 and the indices [[0, 3]], and is refused or warned of. None can do harm unguarded:
# it meets a CPU kernel that checks, or column 3 of row 0, which is the start of row 1.
_CHECKED = {
    "index": lambda x, i: x[i[:, 0], i[:, 1]],
    "index_put": lambda x, i: paddle.index_put(x, (i[:, 0], i[:, 1]), x[0, :1]),
    "gather": lambda x, i: paddle.gather(x, i[0], 1),
    "gather_nd": lambda x, i: paddle.gather_nd(x, i),
    "scatter": lambda x, i: paddle.scatter(x, i[0], x),
    "scatter_add": lambda x, i: paddle.scatter_nd_add(x, i, x[0, :1]),
    "scatter_reduce": lambda x, i: paddle.put_along_axis(x, i.flip(1).T, x[:, :1], 1, "mul"),
    "index_select": lambda x, i: paddle.index_select(x, i[0], 1),
    "index_add": lambda x, i: paddle.index_add(x, i[0], 1, x[:, :2]),
    "take": lambda x, i: paddle.take(x, i + 6),
    "embedding": lambda x, i: F.embedding(i, x),
    "one_hot": lambda x, i: F.one_hot(i, 3),
    "nll_loss": lambda x, i: F.nll_loss(x, i[0]),
    "cross_entropy": lambda x, i: F.cross_entropy(x, i[0]),
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy(x + 1, x),
    "binary_cross_entropy_with_logits": lambda x, i: F.binary_cross_entropy_with_logits(x, -x),
    "multinomial": lambda x, i: paddle.multinomial(-x),
    "nms": lambda x, i: ops.nms(_nan_boxes(x)[0], 0.5),
    "multiclass_nms": _multiclass_nms,
    "matrix_nms": lambda x, i: ops.matrix_nms(_nan_boxes(x), _scores(x), 0.1, 0.1, 9, 9, background_label=-1)[0],
}

# These have nothing to check, or no bad input that is harmless. So the call is valid, and must meet the named guard.
_INTERCEPTED = {
    "nonzero": ("nonzero", lambda x, i: paddle.nonzero(x)),
    "masked_select": ("masked_select", lambda x, i: paddle.masked_select(x, x > 0)),
    "index_fill": ("index_put", lambda x, i: paddle.index_fill(x, i[:, 0], 0, 1.0)),
    "ctc_loss": (
        "ctc_loss",
        lambda x, i: F.ctc_loss(x.unsqueeze(1), (i[:, :1] + 1).astype("int32"), i[:, 0] + 2, i[:, 0] + 1),
    ),
    "roi_align": ("roi_align", _roi(ops.roi_align)),
    "roi_pool": ("roi_pool", _roi(ops.roi_pool)),
    "ps_roi_pool": ("ps_roi_pool", _roi(ops.psroi_pool)),
}
if hasattr(paddle, "masked_scatter"):
    _INTERCEPTED["masked_scatter"] = ("masked_scatter", lambda x, i: paddle.masked_scatter(x, x > 0, x))


class _Model(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, i):
        return self.function(x, i)


def guarded(op, mode):
    """True or False, or None if Paddle has no such op."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if op == "schedule":
            return _schedule_is_guarded()  # a scheduler runs in Python, whatever runs the model
        name, function = _INTERCEPTED.get(op) or (None, _CHECKED.get(op))
        if function is None:
            return None
        model, arguments = _Model(function), (paddle.full([2, 3], 0.5), T([[0, 3]]))
        if mode == "graph":
            model = paddle.jit.to_static(model, full_graph=True)
            if op == "ps_roi_pool":  # its graph crashes stock Paddle 2.6 on valid input, so it is only built
                return _is_intercepted(name, model.forward.get_concrete_program, arguments)
            model.forward.get_concrete_program(*arguments)  # so that a failure to compile is not taken for a refusal
        return _is_intercepted(name, model, arguments) if name else _is_checked(model, arguments)


def _is_checked(model, arguments):
    """Whether safeops speaks up. The name may be that of the kernel beneath, as `index_select` is beneath `take`."""
    state.history = History()
    with contextlib.suppress(ValueError, IndexError):
        safeops.safe_loss(lambda: model(*arguments).shape)()
    return any(event.kind in ("fault", "suspect") for event in safeops.events())


def _is_intercepted(name, model, arguments):
    with safeops.guard():
        state.plans.clear()
        model(*arguments)
        return any(key[1].op == name for key in state.plans)


def _schedule_is_guarded():
    try:
        with safeops.guard():
            paddle.optimizer.lr.OneCycleLR(0.1, 10).step(11)
    except ValueError as error:
        return isinstance(error, safeops.ScheduleError)
    return False
