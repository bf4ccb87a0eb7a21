"""Whether safeops guards an op on this Paddle, found out by calling it. `graph` is `to_static(full_graph=True)`."""

import contextlib
import re
import warnings

import paddle
import paddle.nn.functional as F
from paddle import to_tensor as T
from paddle.vision import ops

import safeops
from safeops._core.evidence.history import History
from safeops._core.runtime.state import state
from safeops._doctor.probe import cases
from safeops._doctor.probe.paddle_kit import KIT
from safeops._ops.samples import SampleDraw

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
    """Two boxes are given, and one is counted."""
    return lambda x, i: function(x.reshape([1, 2, 1, 3]), paddle.ones([2, 4]), (i[:, 0] + 1).astype("int32"), 1)


# Each takes a table of 2 by 3 and the indices [[0, 3]], and is refused or warned of. None can do harm unguarded:
# it meets a CPU kernel that checks, or column 3 of row 0, which is the start of row 1.
_CHECKED = {
    "index": lambda x, i: x[i[:, 0], i[:, 1]],
    "index_put": lambda x, i: paddle.index_put(x, (i[:, 0], i[:, 1]), x[0, :1]),
    "gather": lambda x, i: paddle.gather(x, i[0], 1),
    "gather_nd": lambda x, i: paddle.gather_nd(x, i),
    "scatter": lambda x, i: paddle.scatter(x, i[0], x),
    "scatter_add": lambda x, i: paddle.scatter_nd_add(x, i, x[0, :1]),
    "scatter_reduce": lambda x, i: paddle.scatter_reduce(x, 1, i.flip(1).T, x[:, :1], "prod"),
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
    "bernoulli": lambda x, i: paddle.bernoulli(x + 1),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x, i[0]),
    "segment_reduce": lambda x, i: paddle.geometric.segment_sum(x, i[0].flip(0)),
    "nms": lambda x, i: ops.nms(_nan_boxes(x)[0], 0.5),
    "multiclass_nms": _multiclass_nms,
    "matrix_nms": lambda x, i: ops.matrix_nms(_nan_boxes(x), _scores(x), 0.1, 0.1, 9, 9, background_label=-1)[0],
}

# Unguarded, these could go out of bounds, and so could the bad sample of an op that has no call here.
_HARMFUL = {
    "index_fill": lambda x, i: paddle.index_fill(x, i[0], 1, 1.0),
    "ctc_loss": lambda x, i: F.ctc_loss(x.unsqueeze(1), i[:, 1:].astype("int32"), i[:, 0] + 2, i[:, 0] + 1),
    "roi_align": _roi(ops.roi_align),
    "roi_pool": _roi(ops.roi_pool),
    "ps_roi_pool": _roi(ops.psroi_pool),
    "max_unpool": lambda x, i: F.max_unpool2d(
        x[:1, :2].reshape([1, 1, 1, 2]), i.astype("int32").reshape([1, 1, 1, 2]), 1
    ),
    "sparse_coo_tensor": lambda x, i: paddle.sparse.sparse_coo_tensor(i - 1, x[0, :2], [3]),
    "sparse_compressed_tensor": lambda x, i: paddle.sparse.sparse_csr_tensor(i[0].clip(0, 2), i[0], x[0, :2], [1, 3]),
}
if hasattr(F, "multi_label_margin_loss"):
    _HARMFUL["multilabel_margin_loss"] = lambda x, i: F.multi_label_margin_loss(x[:1, :2], i)
# Paddle gives a result for what torch would refuse.
_SAFE = {
    "normal": lambda x, i: paddle.normal(x, -x),
    "grid_sample": lambda x, i: F.grid_sample(
        x[None, None], _nan_boxes(x).reshape([1, 2, 2, 2]), padding_mode="border"
    ),
}
# These have nothing to check. So the call is valid, and must meet the guard that applies their remedy.
_REMEDIED = {"nonzero": lambda x, i: paddle.nonzero(x), "masked_select": lambda x, i: paddle.masked_select(x, x > 0)}
_OTHER_NAMES = {
    "ps_roi_align": "ps_?roi_align",
    "_grouped_mm": "_?grouped_(mm|matmul)",
    "_assert_async": "_?assert_async",
    "fractional_max_pool": "fractional_max_pool[23]d",
}


class _Model(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, arguments):
        return self.function(*arguments)


def guarded(op, mode):
    """True or False, or None if Paddle has no such op."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if op == "schedule":
            return _schedule_is_guarded()  # a scheduler runs in Python, whatever runs the model
        function = {**_CHECKED, **_HARMFUL, **_SAFE, **_REMEDIED}.get(op)
        row = next((row for row in KIT.rows if row.op == op), None)
        if function is None and row is None:
            names = [name for owner in (paddle, paddle.Tensor, F, ops, paddle.nn.utils) for name in dir(owner)]
            return False if any(re.fullmatch(f"{_OTHER_NAMES.get(op, op)}_?", name) for name in names) else None
        function, arguments = (function, (paddle.full([2, 3], 0.5), T([[0, 3]]))) if function else _on_bad_sample(row)
        model, arguments = _Model(function), (arguments,)
        if mode == "graph":
            model = paddle.jit.to_static(model, full_graph=True)
            try:
                model.forward.get_concrete_program(
                    *arguments
                )  # so that a failure to compile is not taken for a refusal
            except Exception:
                return None  # it has no static form
        if op in _SAFE:
            with safeops.guard():
                return "safe" if model(*arguments).numpy().size else False
        if op in _REMEDIED:  # a program gets no remedies
            return mode == "eager" and _is_intercepted(op, model, arguments)
        return _is_checked(op, model, arguments)


def _on_bad_sample(row):
    KIT.select("cpu", None)
    case = cases.usual_case(row, SampleDraw()).spoiled()
    return row.call, (*case.tensors(KIT), *case.sample.constants)


def _is_checked(op, model, arguments):
    """Whether safeops speaks up, under this op's name."""
    state.history = History()
    with contextlib.suppress(ValueError, IndexError):
        safeops.safe_loss(lambda: model(*arguments).shape)()
    return any(event.kind in ("fault", "suspect") and event.op == op for event in safeops.events())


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
