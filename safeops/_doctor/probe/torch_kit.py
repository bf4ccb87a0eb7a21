"""The probe's calls in PyTorch."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from safeops._backends.torch import bindings
from safeops._backends.torch.adapter import BACKEND
from safeops._doctor.probe.kit import SUBSCRIPTS, AbsentError, Kit, Row, assign, with_plain_calls
from safeops._ops.samples import FILL


def _ctc_loss(logits: Any, targets: Any) -> Any:
    lengths = [[length] * len(targets) for length in (len(logits), targets.shape[1])]
    return F.ctc_loss(logits.log_softmax(2), targets, *lengths, reduction="none")


def _asserted(condition: Any) -> Any:
    torch._assert_async(condition)
    return condition


def _from_coordinates(rows: Any, columns: Any, values: Any, shape: Any) -> Any:
    return torch.sparse_coo_tensor(torch.stack([rows, columns]), values, shape).to_dense()


def _from_rows(pointers: Any, columns: Any, values: Any, shape: Any) -> Any:
    return torch.sparse_csr_tensor(pointers.contiguous(), columns.contiguous(), values.contiguous(), shape).to_dense()


def _grouped(left: Any, right: Any, ends: Any) -> Any:
    return torch._grouped_mm(left.contiguous(), right.contiguous(), ends.int().contiguous())


_ROWS = (
    Row("nonzero", "nonzero", lambda *args: torch.nonzero(*args)),
    Row("index_select", "index_select", lambda x, i: x.index_select(0, i)),
    Row("gather", "gather", lambda x, i: x.gather(0, i)),
    Row("scatter", "scatter_", lambda x, i, v: x.scatter_(0, i, v)),
    Row("scatter", "scatter of a number", lambda x, i: x.scatter(0, i, FILL), "fill along"),
    Row("scatter_add", "scatter_add", lambda x, i, v: x.scatter_add(0, i, v)),
    Row("scatter_reduce", "scatter_reduce", lambda x, i, v: x.scatter_reduce(0, i, v, "amax")),
    *SUBSCRIPTS,
    Row("index", "x[negative]", lambda x, i: x[i], "read negative_rows"),
    Row("index_put", "x[negative] = v", assign, "write negative_rows"),
    Row("index_put", "x[mask] = v", assign, "write mask"),
    Row("index_put", "accumulating index_put", lambda x, i, j, v: x.index_put((i, j), v, True), "add pairs"),
    Row("index_add", "index_add_", lambda x, i, v: x.index_add_(0, i, v)),
    Row("index_copy", "index_copy_", lambda x, i, v: x.index_copy_(0, i, v)),
    Row("index_fill", "index_fill", lambda x, i: x.index_fill(0, i, FILL)),
    Row("take", "take", lambda *args: torch.take(*args)),
    Row("put", "put_", lambda x, i, v: x.put_(i, v)),
    Row("put", "accumulating put_", lambda x, i, v: x.put_(i, v, accumulate=True), "add flat"),
    Row("masked_select", "masked_select", lambda *args: torch.masked_select(*args)),
    Row("masked_scatter", "masked_scatter", lambda *args: torch.masked_scatter(*args)),
    Row("embedding", "embedding", lambda x, i: F.embedding(i, x)),
    Row("embedding_bag", "embedding_bag", lambda x, i, starts: F.embedding_bag(i, x, starts, mode="sum")),
    Row("one_hot", "one_hot", lambda i, classes: F.one_hot(i, classes)),
    Row("nll_loss", "nll_loss", lambda x, i: F.nll_loss(x, i, reduction="none")),
    Row("cross_entropy", "cross_entropy", lambda x, i: F.cross_entropy(x, i, reduction="none")),
    Row("binary_cross_entropy", "binary_cross_entropy", lambda x, y: F.binary_cross_entropy(x, y, reduction="none")),
    Row(
        "binary_cross_entropy_with_logits",
        "binary_cross_entropy_with_logits",
        lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none"),
    ),
    Row("ctc_loss", "ctc_loss", _ctc_loss),
    Row("max_unpool", "max_unpool2d", lambda x, i: F.max_unpool2d(x, i, (2, 2))),
    Row("fractional_max_pool", "fractional_max_pool2d", lambda *args: F.fractional_max_pool2d(*args)),
    Row("multi_margin_loss", "multi_margin_loss", lambda x, i: F.multi_margin_loss(x, i, reduction="none")),
    Row(
        "multilabel_margin_loss",
        "multilabel_margin_loss",
        lambda x, i: F.multilabel_margin_loss(x, i, reduction="none"),
    ),
    Row("segment_reduce", "segment_reduce", lambda x, n: torch.segment_reduce(x, "sum", lengths=n)),
    Row("grid_sample", "grid_sample", lambda x, grid: F.grid_sample(x, grid, "bilinear", "border", True)),
    Row("pack_padded_sequence", "pack_padded_sequence", lambda x, n: pack_padded_sequence(x, n.cpu()).data),
    Row("sparse_coo_tensor", "sparse_coo_tensor", _from_coordinates),
    Row("sparse_compressed_tensor", "sparse_csr_tensor", _from_rows),
    Row("_assert_async", "_assert_async", _asserted),
    *([Row("_grouped_mm", "_grouped_mm", _grouped)] if hasattr(torch, "_grouped_mm") else []),
)


def _vision_rows(ops: Any) -> tuple[Row, ...]:
    return (
        Row("roi_align", "roi_align", lambda x, rois: ops.roi_align(x, rois, 2, 1.0, 2, aligned=True)),
        Row("roi_pool", "roi_pool", lambda x, rois: ops.roi_pool(x, rois, 2)),
        Row("ps_roi_align", "ps_roi_align", lambda x, rois: ops.ps_roi_align(x, rois, 2, 1, 2)),
        Row("ps_roi_pool", "ps_roi_pool", lambda x, rois: ops.ps_roi_pool(x, rois, 2)),
    )


def _count(kind: str) -> int:
    module = getattr(torch, kind, None)
    if not hasattr(module, "is_available") or not module.is_available():  # type: ignore[union-attr]
        return 0
    return int(getattr(module, "device_count", lambda: 1)())


class TorchKit(Kit):
    backend = BACKEND

    def __init__(self) -> None:
        if not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu"):  # torch loads it itself since 2.5
            importlib.import_module("torch_npu")
        vision = importlib.import_module("torchvision.ops") if importlib.util.find_spec("torchvision") else None
        rows = _ROWS + (_vision_rows(vision) if vision else ())
        self.rows = with_plain_calls(rows, bindings.OPS, (torch, F, vision))

    def accelerator(self) -> str | None:
        added = getattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")()  # private, since 2.1
        # An added device first: torch_npu's `transfer_to_npu` makes it answer for CUDA too.
        return next((kind for kind in (added, "npu", "cuda", "xpu", "hpu", "mps") if _count(kind)), None)

    def select(self, kind: str, number: int | None) -> None:
        if kind != "cpu" and (number or 0) >= _count(kind):
            raise AbsentError
        self._device = torch.device(kind)
        if kind != "cpu" and number:
            self._device = torch.device(kind, number)
            getattr(torch, kind).set_device(number)  # `synchronize` waits for the current one

    def tensor(self, array: Any, dtype: str) -> Any:
        return torch.from_numpy(array.copy()).to(getattr(torch, dtype)).to(self._device)

    def gradients(self, function: Callable[..., Any], inputs: Sequence[Any], weights: Any) -> Sequence[Any]:
        leaves = [tensor.requires_grad_() for tensor in inputs]
        return tuple(torch.autograd.grad(function(*[leaf.clone() for leaf in leaves]), leaves, weights))


KIT = TorchKit()
