"""The probe's calls in MindSpore, in PyNative mode."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Sequence
from typing import Any, Callable

import mindspore as ms
from mindspore import nn, ops

from safeops._backends.mindspore import bindings, internals
from safeops._backends.mindspore.adapter import BACKEND
from safeops._core import catalog
from safeops._doctor.probe.kit import SUBSCRIPTS, AbsentError, Kit, Row, Variant, with_plain_calls
from safeops._ops.samples import FILL

_TARGETS = {"cpu": "CPU", "cuda": "GPU", "npu": "Ascend"}
_NEVER_EMPTY = ("bernoulli", "poisson", "masked_scatter", "repeat_interleave", "roi_align")


@functools.cache
def _layer_without_table(rows: int, width: int, dtype: Any) -> Any:
    layer = nn.Embedding(rows, width, dtype=dtype)
    del layer.embedding_table  # a plain tensor in the parameter's place is reached by the gradient
    return layer


atexit.register(_layer_without_table.cache_clear)  # a layer that outlives MindSpore's modules prints an error


def _embedding(table: Any, ids: Any) -> Any:
    layer = _layer_without_table(*table.shape, table.dtype)
    layer.embedding_table = table
    return layer(ids)


def _nll_loss(scores: Any, labels: Any) -> Any:
    return ops.NLLLoss("none")(scores, labels.astype(ms.int32), ops.ones(scores.shape[1:], scores.dtype))[0]


def _binary_loss(loss: Callable[..., Any], weights: int) -> Callable[..., Any]:
    return lambda x, y: loss(x, y, *[ops.ones_like(y)] * weights, reduction="none")


def _ctc_loss(logits: Any, targets: Any) -> Any:
    lengths = [ms.Tensor([length] * len(targets), ms.int32) for length in (logits.shape[0], targets.shape[1])]
    return ops.ctc_loss(ops.log_softmax(logits, 2), targets.astype(ms.int32), *lengths, reduction="none")[0]


def _roi_align(images: Any, rois: Any) -> Any:
    """MindSpore puts a pixel's centre at a whole number."""
    return ops.ROIAlign(2, 2, 1.0, 2, 0)(images, rois - ms.Tensor([0, 0.5, 0.5, 0.5, 0.5], rois.dtype))


def _from_coordinates(rows: Any, columns: Any, values: Any, shape: Any) -> Any:
    return ms.COOTensor(ops.stack([rows, columns], 1), values, shape).to_dense()


_ROWS = (
    Row("nonzero", "nonzero", lambda x: ops.nonzero(x)),
    Row("masked_select", "masked_select", lambda x, mask: ops.masked_select(x, mask)),
    Row("gather", "gather", lambda x, i: ops.gather(x, i, 0), "read rows"),
    Row("gather", "gather_elements", lambda x, i: ops.gather_elements(x, 0, i)),
    Row("gather_nd", "gather_nd", lambda x, i: ops.gather_nd(x, i)),
    Row("scatter", "tensor_scatter_elements", lambda *args: ops.tensor_scatter_elements(*args)),
    Row("scatter", "TensorScatterUpdate", lambda *args: ops.TensorScatterUpdate()(*args), "write coordinates"),
    Row("scatter_add", "tensor_scatter_add", lambda *args: ops.tensor_scatter_add(*args), "add coordinates"),
    Row("scatter_reduce", "tensor_scatter_max", lambda *args: ops.tensor_scatter_max(*args), "max coordinates"),
    Row("index_add", "index_add", lambda x, i, v: ops.index_add(ms.Parameter(x), i.astype(ms.int32), v, 0)),
    Row("index_fill", "index_fill", lambda x, i: ops.index_fill(x, 0, i.astype(ms.int32), FILL)),
    Row("index_select", "Tensor.index_select", lambda x, i: x.index_select(0, i)),
    *SUBSCRIPTS,
    Row("index_put", "accumulating index_put", lambda x, i, j, v: x.index_put((i, j), v, True), "add pairs"),
    Row("embedding", "nn.Embedding", _embedding),
    Row("nll_loss", "NLLLoss", _nll_loss),
    Row("cross_entropy", "cross_entropy", lambda x, i: ops.cross_entropy(x, i, reduction="none")),
    Row(
        "cross_entropy",
        "SoftmaxCrossEntropyWithLogits",
        lambda x, i: nn.SoftmaxCrossEntropyWithLogits(sparse=True)(x, i),
    ),
    Row("binary_cross_entropy", "binary_cross_entropy", _binary_loss(ops.binary_cross_entropy, 1)),
    Row(
        "binary_cross_entropy_with_logits",
        "binary_cross_entropy_with_logits",
        _binary_loss(ops.binary_cross_entropy_with_logits, 2),
    ),
    Row("multinomial", "multinomial", lambda x, count: ops.multinomial(x, count)),
    Row("bernoulli", "bernoulli", lambda x: ops.bernoulli(x, x)),
    Row("poisson", "random_poisson", lambda x: ops.random_poisson(ms.Tensor([1]), x)[0]),
    Row("masked_scatter", "MaskedScatter", lambda *args: ops.operations.array_ops.MaskedScatter()(*args)),
    Row("max_unpool", "max_unpool2d", lambda x, i: ops.max_unpool2d(x, i, 2)),
    Row("multi_margin_loss", "multi_margin_loss", lambda x, i: ops.multi_margin_loss(x, i, reduction="none")),
    Row("ctc_loss", "ctc_loss", _ctc_loss),
    Row("roi_align", "ROIAlign", _roi_align),
    Row("segment_reduce", "SegmentSum", lambda *args: ops.operations.array_ops.SegmentSum()(*args), "ids"),
    Row("sparse_coo_tensor", "COOTensor", _from_coordinates),
    Row("nms", "NMSWithMask", lambda rows, iou: ops.NMSWithMask(iou)(rows)[2], "rows"),
)
# These have no kernel for the CPU, in some releases or in all.
_DEVICE_ROWS = (
    Row(
        "multilabel_margin_loss",
        "multilabel_margin_loss",
        lambda x, i: ops.multilabel_margin_loss(x, i.astype(ms.int32), "none"),
    ),
    Row("sparse_compressed_tensor", "CSRTensor", lambda *parts: ms.CSRTensor(*parts).to_dense()),
)
# Recent releases have these too, most of them with kernels for Ascend alone.
_MINT_ROWS = (
    Row("index_select", "mint.index_select", lambda x, i: ms.mint.index_select(x, 0, i)),
    Row("scatter", "mint.scatter", lambda x, i, v: ms.mint.scatter(x, 0, i, v)),
    Row("scatter_add", "mint.scatter_add", lambda x, i, v: ms.mint.scatter_add(x, 0, i, v)),
    Row("index_add", "mint.index_add", lambda x, i, v: ms.mint.index_add(x, 0, i, v)),
    Row("index_copy", "index_copy_", lambda x, i, v: x.index_copy_(0, i, v)),
    Row("normal", "mint.normal", lambda mean, std: ms.mint.normal(mean, std)),
    Row("repeat_interleave", "Tensor.repeat_interleave", lambda x, n, dim: x.repeat_interleave(n, dim)),
    Row("take", "Tensor.take", lambda x, i: x.take(i)),
    Row("take", "mint.take", lambda x, i: ms.mint.take(x, i)),
    Row("put", "put_", lambda x, i, v: x.put_(i, v)),
    Row("embedding", "mint embedding", lambda x, i: ms.mint.nn.functional.embedding(i, x)),
)
_GENERATED_ROWS = (
    Row("gather_nd", "GatherNdExt", lambda x, i: ops.auto_generate.GatherNdExt()(x, i)),
    Row("cross_entropy", "CrossEntropyLoss", lambda x, i: ops.auto_generate.CrossEntropyLoss()(x, i, None, "none")[0]),
)


def _rows() -> tuple[Row, ...]:
    generated = tuple(row for row in _GENERATED_ROWS if hasattr(getattr(ops, "auto_generate", None), row.label))
    recent = (*_MINT_ROWS, *generated) if hasattr(ms, "mint") else ()
    listed = {row.op for row in _MINT_ROWS}  # an older release's function of such a name is built from other ops
    return with_plain_calls((*_ROWS, *_DEVICE_ROWS, *recent), bindings.OPS - listed, [ops])


class MindSporeKit(Kit):
    backend = BACKEND
    rows = _rows()
    one_device = True

    def avoids(self, row: Row, variant: Variant) -> bool:
        if variant.shape == "empty":  # these read an index that is not there, in 2.0 and in 2.10
            return row.label in ("accumulating index_put", "index_fill") or row.op in _NEVER_EMPTY
        # `index_add` needs a new parameter, which ends the gradient. The CPU's for `ROIAlign` misses the known answer.
        return variant.backward and row.label in ("index_add", "ROIAlign")

    def accelerator(self) -> str | None:
        kind = catalog.device_type(ms.get_context("device_target"))  # it defaults to the best one that loads
        return None if kind == "cpu" else kind

    def select(self, kind: str, number: int | None) -> None:
        try:
            ms.set_context(mode=ms.PYNATIVE_MODE, device_target=_TARGETS[kind])
            if number is not None:
                ms.set_context(device_id=number)
        except (KeyError, RuntimeError, ValueError) as error:
            raise AbsentError from error
        internals.block_on_launches()

    def tensor(self, array: Any, dtype: str) -> Any:
        if dtype == "bfloat16":
            return ms.Tensor(array.astype("float32"), ms.bfloat16)
        return ms.Tensor(array.astype(dtype))

    def gradients(self, function: Callable[..., Any], inputs: Sequence[Any], weights: Any) -> Sequence[Any]:
        def of_copies(*tensors: Any) -> Any:
            return function(*[tensor * 1 for tensor in tensors])

        return tuple(ops.GradOperation(get_all=True, sens_param=True)(of_copies)(*inputs, weights))


KIT = MindSporeKit()
