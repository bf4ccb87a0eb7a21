"""The probe's calls in Paddle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import paddle
import paddle.nn.functional as F
from paddle.vision import ops

from safeops._backends.paddle.adapter import BACKEND
from safeops._core import catalog
from safeops._doctor.probe.kit import SUBSCRIPTS, AbsentError, Kit, Row, Variant
from safeops._doctor.probe.problems import CLASSES, FILL, IOU

_NEVER_EMPTY = ("roi_align", "roi_pool", "ps_roi_pool", "repeat_interleave", "masked_scatter")


def _logits_loss(logits: Any, target: Any) -> Any:
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none")


def _ctc_loss(logits: Any, targets: Any) -> Any:
    lengths = [paddle.to_tensor([length] * 2) for length in (logits.shape[0], targets.shape[1])]
    return F.ctc_loss(logits, targets.astype("int32"), *lengths, reduction="none")


def _multiclass_nms(boxes: Any, scores: Any) -> Any:
    """Paddle has no public function for it; its detection library calls this kernel."""
    # No count per image, no least score, no limits on the number of boxes, no adaptive threshold, no background.
    arguments = (None, 0.0, -1, -1, IOU, True, 1.0, -1)
    return paddle._C_ops.multiclass_nms3(boxes[None], scores[None, None], *arguments)[1].reshape([-1])


def _matrix_nms(boxes: Any, scores: Any) -> Any:
    """Every score is above one half until an overlap decays it."""
    found = ops.matrix_nms(boxes[None], scores[None, None], 0.0, 0.5, -1, -1, background_label=-1, return_index=True)
    return found[2].reshape([-1])


def _regions(pool: Callable[..., Any], shift: float = 0) -> Callable[..., Any]:
    """Paddle takes the boxes in the order of their images, and a count for each image."""

    def call(images: Any, rois: Any) -> Any:
        rows = BACKEND.to_numpy(rois.astype("float32"))
        order, counts = rows[:, 0].argsort(), [int((rows[:, 0] == image).sum()) for image in range(images.shape[0])]
        boxes = paddle.to_tensor(rows[order, 1:] - [0, 0, shift, shift]).astype(rois.dtype)
        pooled = pool(images, boxes, paddle.to_tensor(counts, "int32"), 2)
        return paddle.stack([pooled[int(row)] for row in order.argsort()])

    return call


def _ps_roi_pool(images: Any, *rest: Any) -> Any:
    """Paddle wants more than one channel in the result."""
    return ops.psroi_pool(paddle.concat([images, images], 1), *rest)[:, :1]


def _segment_sum(data: Any, lengths: Any) -> Any:
    ids = [segment for segment, length in enumerate(lengths.tolist()) for _ in range(length)]
    return paddle.geometric.segment_sum(data, paddle.to_tensor(ids, lengths.dtype))


def _from_coordinates(rows: Any, columns: Any, values: Any) -> Any:
    return paddle.sparse.sparse_coo_tensor(paddle.stack([rows, columns]), values, [4, CLASSES]).to_dense()


def _from_rows(*parts: Any) -> Any:
    return paddle.sparse.sparse_csr_tensor(*(part * 1 for part in parts), [4, CLASSES]).to_dense()


_ROWS: tuple[Row, ...] = (
    Row("nonzero", "nonzero", "nonzero", lambda x: paddle.nonzero(x)),
    Row("masked_select", "masked_select", "read mask", lambda x, mask: paddle.masked_select(x, mask)),
    Row("index_select", "index_select", "read rows", lambda x, i: paddle.index_select(x, i)),
    Row("gather", "gather", "read rows", lambda x, i: paddle.gather(x, i)),
    Row("gather", "take_along_axis", "read along", lambda x, i: paddle.take_along_axis(x, i, 0)),
    Row("gather", "index_sample", "read across", lambda x, i: paddle.index_sample(x, i)),
    Row("gather_nd", "gather_nd", "read coordinates", lambda x, i: paddle.gather_nd(x, i)),
    Row("scatter", "scatter", "write rows", lambda x, i, v: paddle.scatter(x, i, v)),
    Row("scatter", "put_along_axis", "write along", lambda x, i, v: paddle.put_along_axis(x, i, v, 0)),
    Row("scatter_add", "scatter_nd_add", "add coordinates", lambda x, i, v: paddle.scatter_nd_add(x, i, v)),
    Row("index_add", "index_add", "add rows", lambda x, i, v: paddle.index_add(x, i, 0, v)),
    *SUBSCRIPTS,
    Row("index_put", "accumulating index_put", "add pairs", lambda x, i, j, v: paddle.index_put(x, (i, j), v, True)),
    Row("embedding", "embedding", "read rows", lambda x, i: F.embedding(i, x)),
    Row("one_hot", "one_hot", "one hot", lambda i: F.one_hot(i, CLASSES)),
    Row("nll_loss", "nll_loss", "nll", lambda x, i: F.nll_loss(x, i, reduction="none")),
    Row(
        "cross_entropy",
        "cross_entropy",
        "cross entropy",
        lambda x, i: F.cross_entropy(x, i, reduction="none").reshape([-1]),
    ),
    Row(
        "binary_cross_entropy",
        "binary_cross_entropy",
        "binary",
        lambda x, y: F.binary_cross_entropy(x, y, reduction="none"),
    ),
    Row("binary_cross_entropy_with_logits", "binary_cross_entropy_with_logits", "binary logits", _logits_loss),
    Row("ctc_loss", "ctc_loss", "transcripts", _ctc_loss),
    Row("multinomial", "multinomial", "draw", lambda x: paddle.multinomial(x, 1)),
    Row("take", "take", "read flat", lambda x, i: paddle.take(x, i)),
    Row("index_fill", "index_fill", "fill rows", lambda x, i: paddle.index_fill(x, i, 0, FILL)),
    Row("masked_scatter", "masked_scatter", "write mask", lambda *args: paddle.masked_scatter(*args)),
    Row("bernoulli", "bernoulli", "coins", lambda x: paddle.bernoulli(x)),
    Row("poisson", "poisson", "no arrivals", lambda x: paddle.poisson(x)),
    Row("repeat_interleave", "repeat_interleave", "repeats", lambda x, n: paddle.repeat_interleave(x, n, 0)),
    Row("max_unpool", "max_unpool2d", "unpooling", lambda x, i: F.max_unpool2d(x, i.astype("int32"), 2)),
    Row("multi_margin_loss", "multi_margin_loss", "margins", lambda x, i: F.multi_margin_loss(x, i, reduction="none")),
    Row("segment_reduce", "segment_sum", "segments", _segment_sum),
    Row("roi_align", "roi_align", "roi mean", _regions(lambda *args: ops.roi_align(*args, sampling_ratio=2))),
    Row("roi_pool", "roi_pool", "roi max", _regions(ops.roi_pool)),
    Row("ps_roi_pool", "psroi_pool", "roi mean by position", _regions(_ps_roi_pool, shift=1)),
    Row("sparse_coo_tensor", "sparse_coo_tensor", "sparse coordinates", _from_coordinates),
    Row("sparse_compressed_tensor", "sparse_csr_tensor", "sparse rows", _from_rows),
    Row("nms", "nms", "nms", lambda boxes, scores: ops.nms(boxes, IOU, scores)),
    Row("multiclass_nms", "multiclass_nms3", "nms", _multiclass_nms),
    Row("matrix_nms", "matrix_nms", "nms", _matrix_nms),
)
if hasattr(paddle, "scatter_reduce"):
    _ROWS += (
        Row("scatter_reduce", "scatter_reduce", "max along", lambda x, i, v: paddle.scatter_reduce(x, 0, i, v, "amax")),
        Row(
            "multilabel_margin_loss",
            "multi_label_margin_loss",
            "margins of lists",
            lambda x, i: F.multi_label_margin_loss(x, i, reduction="none"),
        ),
    )


def _devices() -> list[str]:
    """Such as `gpu:0` and `npu:1`. A build that has none returns None, or lists the CPU."""
    found = [*(paddle.device.get_available_device() or ()), *(paddle.device.get_available_custom_device() or ())]
    return [name for name in (paddle.get_device(), *found) if not name.startswith("cpu")]


class PaddleKit(Kit):
    backend = BACKEND
    rows = tuple(row for row in _ROWS if row.op != "masked_scatter" or hasattr(paddle, row.op))  # 2.6 lacks it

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
