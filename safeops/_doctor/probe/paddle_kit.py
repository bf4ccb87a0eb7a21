"""The probe's calls in Paddle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import paddle
import paddle.nn.functional as F
from paddle.vision import ops

from safeops._backends.paddle import bindings
from safeops._backends.paddle.adapter import BACKEND
from safeops._core import catalog
from safeops._doctor.probe.kit import SUBSCRIPTS, AbsentError, Kit, Row, Variant, with_plain_calls
from safeops._ops.samples import FILL

_NEVER_EMPTY = ("roi_align", "roi_pool", "ps_roi_pool", "repeat_interleave", "masked_scatter")


def _logits_loss(logits: Any, target: Any) -> Any:
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none")


def _ctc_loss(logits: Any, targets: Any) -> Any:
    lengths = [paddle.to_tensor([length] * len(targets)) for length in (logits.shape[0], targets.shape[1])]
    return F.ctc_loss(logits, targets.astype("int32"), *lengths, reduction="none")


def _multiclass_nms(boxes: Any, scores: Any, iou: float) -> Any:
    """Paddle has no public function for it; its detection library calls this kernel."""
    # No count per image, no least score, no limits on the number of boxes, no adaptive threshold, no background.
    arguments = (None, 0.0, -1, -1, iou, True, 1.0, -1)
    return paddle._C_ops.multiclass_nms3(boxes[None], scores[None, None], *arguments)[1].reshape([-1])


def _matrix_nms(boxes: Any, scores: Any, _: float) -> Any:
    """Every score is above one half until an overlap decays it."""
    found = ops.matrix_nms(boxes[None], scores[None, None], 0.0, 0.5, -1, -1, background_label=-1, return_index=True)
    return found[2].reshape([-1])


def _regions(pool: Callable[..., Any]) -> Callable[..., Any]:
    return lambda images, boxes, counts: pool(images, boxes, counts.astype("int32"), 2)


def _ps_roi_pool(images: Any, boxes: Any, *rest: Any) -> Any:
    """Paddle wants more than one channel in the result, and counts a box's last pixel in."""
    inside = boxes - paddle.to_tensor([0, 0, 1, 1]).astype(boxes.dtype)
    return ops.psroi_pool(paddle.concat([images, images], 1), inside, *rest)[:, :1]


def _from_coordinates(rows: Any, columns: Any, values: Any, shape: Any) -> Any:
    return paddle.sparse.sparse_coo_tensor(paddle.stack([rows, columns]), values, list(shape)).to_dense()


def _from_rows(pointers: Any, columns: Any, values: Any, shape: Any) -> Any:
    return paddle.sparse.sparse_csr_tensor(pointers * 1, columns * 1, values * 1, list(shape)).to_dense()


_ROWS: tuple[Row, ...] = (
    Row("nonzero", "nonzero", lambda x: paddle.nonzero(x)),
    Row("masked_select", "masked_select", lambda x, mask: paddle.masked_select(x, mask)),
    Row("index_select", "index_select", lambda x, i: paddle.index_select(x, i)),
    Row("gather", "gather", lambda x, i: paddle.gather(x, i), "read rows"),
    Row("gather", "take_along_axis", lambda x, i: paddle.take_along_axis(x, i, 0)),
    Row("gather", "index_sample", lambda x, i: paddle.index_sample(x, i), "read across"),
    Row("gather_nd", "gather_nd", lambda x, i: paddle.gather_nd(x, i)),
    Row("scatter", "scatter", lambda x, i, v: paddle.scatter(x, i, v), "write rows"),
    Row("scatter", "put_along_axis", lambda x, i, v: paddle.put_along_axis(x, i, v, 0)),
    Row("scatter_add", "scatter_nd_add", lambda x, i, v: paddle.scatter_nd_add(x, i, v), "add coordinates"),
    Row("index_add", "index_add", lambda x, i, v: paddle.index_add(x, i, 0, v)),
    *SUBSCRIPTS,
    Row("index_put", "accumulating index_put", lambda x, i, j, v: paddle.index_put(x, (i, j), v, True), "add pairs"),
    Row("embedding", "embedding", lambda x, i: F.embedding(i, x)),
    Row("one_hot", "one_hot", lambda i, classes: F.one_hot(i, classes)),
    Row("nll_loss", "nll_loss", lambda x, i: F.nll_loss(x, i, reduction="none")),
    Row("cross_entropy", "cross_entropy", lambda x, i: F.cross_entropy(x, i, reduction="none").reshape([-1])),
    Row("binary_cross_entropy", "binary_cross_entropy", lambda x, y: F.binary_cross_entropy(x, y, reduction="none")),
    Row("binary_cross_entropy_with_logits", "binary_cross_entropy_with_logits", _logits_loss),
    Row("ctc_loss", "ctc_loss", _ctc_loss),
    Row("index_fill", "index_fill", lambda x, i: paddle.index_fill(x, i, 0, FILL)),
    Row("max_unpool", "max_unpool2d", lambda x, i: F.max_unpool2d(x, i.astype("int32"), 2)),
    Row("multi_margin_loss", "multi_margin_loss", lambda x, i: F.multi_margin_loss(x, i, reduction="none")),
    Row("segment_reduce", "segment_sum", lambda x, i: paddle.geometric.segment_sum(x, i), "ids"),
    Row("roi_align", "roi_align", _regions(lambda *args: ops.roi_align(*args, sampling_ratio=2)), "counted"),
    Row("roi_pool", "roi_pool", _regions(ops.roi_pool), "counted"),
    Row("ps_roi_pool", "psroi_pool", _regions(_ps_roi_pool), "counted"),
    Row("sparse_coo_tensor", "sparse_coo_tensor", _from_coordinates),
    Row("sparse_compressed_tensor", "sparse_csr_tensor", _from_rows),
    Row("nms", "nms", lambda boxes, scores, iou: ops.nms(boxes, iou, scores)),
    Row("multiclass_nms", "multiclass_nms3", _multiclass_nms),
    Row("matrix_nms", "matrix_nms", _matrix_nms),
)
if hasattr(paddle, "scatter_reduce"):
    _ROWS += (
        Row("scatter_reduce", "scatter_reduce", lambda x, i, v: paddle.scatter_reduce(x, 0, i, v, "amax")),
        Row(
            "multilabel_margin_loss",
            "multi_label_margin_loss",
            lambda x, i: F.multi_label_margin_loss(x, i, reduction="none"),
        ),
    )


def _devices() -> list[str]:
    """Such as `gpu:0` and `npu:1`. A build that has none returns None, or lists the CPU."""
    found = [*(paddle.device.get_available_device() or ()), *(paddle.device.get_available_custom_device() or ())]
    return [name for name in (paddle.get_device(), *found) if not name.startswith("cpu")]


class PaddleKit(Kit):
    backend = BACKEND
    rows = with_plain_calls(_ROWS, bindings.OPS, (paddle, F))

    def avoids(self, row: Row, variant: Variant) -> bool:
        if variant.shape == "empty" and row.op in _NEVER_EMPTY:
            return True
        # In 3.3 a write through a view corrupts the heap, and so does the gradient of one in half precision.
        return row.op in ("index_put", "index_fill") and (
            variant.strided or (variant.backward and variant.dtype == "float16")
        )

    def accelerator(self) -> str | None:
        return next(map(catalog.device_type, _devices()), None)

    def select(self, kind: str, number: int | None) -> None:
        wanted = (kind, str(number or 0))
        fitting = (name for name in _devices() if (catalog.device_type(name), name.partition(":")[2] or "0") == wanted)
        name = "cpu" if kind == "cpu" else next(fitting, None)
        if name is None:
            raise AbsentError
        self._place = paddle.set_device(name)

    def tensor(self, array: Any, dtype: str) -> Any:
        if dtype == "bfloat16":  # Paddle reads it from uint16, the upper half of a float32
            return paddle.to_tensor((array.astype("float32").view("uint32") >> 16).astype("uint16"), place=self._place)
        return paddle.to_tensor(array.astype(dtype), place=self._place)

    def gradients(self, function: Callable[..., Any], inputs: Sequence[Any], weights: Any) -> Sequence[Any]:
        for tensor in inputs:
            tensor.stop_gradient = False
        return tuple(paddle.grad(function(*[tensor.clone() for tensor in inputs]), list(inputs), weights))


KIT = PaddleKit()
