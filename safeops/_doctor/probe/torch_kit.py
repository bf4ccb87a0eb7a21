"""The probe's calls in PyTorch."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from safeops._backends.torch.adapter import BACKEND
from safeops._doctor.probe.kit import SUBSCRIPTS, AbsentError, Kit, Row, assign
from safeops._doctor.probe.problems import CLASSES, FILL, IOU


def _ctc_loss(logits: Any, targets: Any) -> Any:
    return F.ctc_loss(logits.log_softmax(2), targets, [len(logits)] * 2, [targets.shape[1]] * 2, reduction="none")


def _asserted(condition: Any) -> Any:
    torch._assert_async(condition)
    return condition


def _from_coordinates(rows: Any, columns: Any, values: Any) -> Any:
    return torch.sparse_coo_tensor(torch.stack([rows, columns]), values, (4, CLASSES)).to_dense()


def _from_rows(*parts: Any) -> Any:
    return torch.sparse_csr_tensor(*(part.contiguous() for part in parts), size=(4, CLASSES)).to_dense()  # type: ignore[call-arg]


def _grouped(left: Any, right: Any, ends: Any) -> Any:
    return torch._grouped_mm(left.contiguous(), right.contiguous(), ends.int().contiguous())


_ROWS = (
    Row("nonzero", "nonzero", "nonzero", torch.nonzero),
    Row("index_select", "index_select", "read rows", lambda x, i: x.index_select(0, i)),
    Row("gather", "gather", "read along", lambda x, i: x.gather(0, i)),
    Row("scatter", "scatter_", "write along", lambda x, i, v: x.scatter_(0, i, v)),
    Row("scatter", "scatter of a number", "fill along", lambda x, i: x.scatter(0, i, FILL)),
    Row("scatter_add", "scatter_add", "add along", lambda x, i, v: x.scatter_add(0, i, v)),
    Row("scatter_reduce", "scatter_reduce", "max along", lambda x, i, v: x.scatter_reduce(0, i, v, "amax")),
    *SUBSCRIPTS,
    Row("index", "x[negative]", "read negative rows", lambda x, i: x[i]),
    Row("index_put", "x[negative] = v", "write negative rows", assign),
    Row("index_put", "x[mask] = v", "write mask", assign),
    Row("index_put", "accumulating index_put", "add pairs", lambda x, i, j, v: x.index_put((i, j), v, True)),
    Row("index_add", "index_add_", "add rows", lambda x, i, v: x.index_add_(0, i, v)),
    Row("index_copy", "index_copy_", "write rows", lambda x, i, v: x.index_copy_(0, i, v)),
    Row("index_fill", "index_fill", "fill rows", lambda x, i: x.index_fill(0, i, FILL)),
    Row("take", "take", "read flat", torch.take),
    Row("put", "put_", "write flat", lambda x, i, v: x.put_(i, v)),
    Row("put", "accumulating put_", "add flat", lambda x, i, v: x.put_(i, v, accumulate=True)),
    Row("masked_select", "masked_select", "read mask", torch.masked_select),
    Row("masked_scatter", "masked_scatter", "write mask", torch.masked_scatter),
    Row("embedding", "embedding", "read rows", lambda x, i: F.embedding(i, x)),
    Row("embedding_bag", "embedding_bag", "bags", lambda x, i, starts: F.embedding_bag(i, x, starts, mode="sum")),
    Row("one_hot", "one_hot", "one hot", lambda i: F.one_hot(i, CLASSES)),
    Row("nll_loss", "nll_loss", "nll", lambda x, i: F.nll_loss(x, i, reduction="none")),
    Row("cross_entropy", "cross_entropy", "cross entropy", lambda x, i: F.cross_entropy(x, i, reduction="none")),
    Row(
        "binary_cross_entropy",
        "binary_cross_entropy",
        "binary",
        lambda x, y: F.binary_cross_entropy(x, y, reduction="none"),
    ),
    Row(
        "binary_cross_entropy_with_logits",
        "binary_cross_entropy_with_logits",
        "binary logits",
        lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none"),
    ),
    Row("multinomial", "multinomial", "draw", lambda x: x.multinomial(1)),
    Row("ctc_loss", "ctc_loss", "transcripts", _ctc_loss),
    Row("bernoulli", "bernoulli", "coins", torch.bernoulli),
    Row("poisson", "poisson", "no arrivals", torch.poisson),
    Row("normal", "normal", "no spread", torch.normal),
    Row("repeat_interleave", "repeat_interleave", "repeats", lambda x, repeats: x.repeat_interleave(repeats, 0)),
    Row("max_unpool", "max_unpool2d", "unpooling", lambda x, i: F.max_unpool2d(x, i, (2, 2))),
    Row("multi_margin_loss", "multi_margin_loss", "margins", lambda x, i: F.multi_margin_loss(x, i, reduction="none")),
    Row(
        "multilabel_margin_loss",
        "multilabel_margin_loss",
        "margins of lists",
        lambda x, i: F.multilabel_margin_loss(x, i, reduction="none"),
    ),
    Row("segment_reduce", "segment_reduce", "segments", lambda x, n: torch.segment_reduce(x, "sum", lengths=n)),
    Row("grid_sample", "grid_sample", "pixels", lambda x, grid: F.grid_sample(x, grid, "bilinear", "border", True)),
    Row(
        "pack_padded_sequence", "pack_padded_sequence", "sequences", lambda x, n: pack_padded_sequence(x, n.cpu()).data
    ),
    Row("sparse_coo_tensor", "sparse_coo_tensor", "sparse coordinates", _from_coordinates),
    Row("sparse_compressed_tensor", "sparse_csr_tensor", "sparse rows", _from_rows),
    Row("_assert_async", "_assert_async", "truth", _asserted),
    *([Row("_grouped_mm", "_grouped_mm", "groups", _grouped)] if hasattr(torch, "_grouped_mm") else []),
)


def _vision_rows() -> tuple[Row, ...]:
    from torchvision import ops

    return (
        Row("roi_align", "roi_align", "roi mean", lambda x, rois: ops.roi_align(x, rois, 2, 1.0, 2, aligned=True)),
        Row("roi_pool", "roi_pool", "roi max", lambda x, rois: ops.roi_pool(x, rois, 2)),
        Row("ps_roi_align", "ps_roi_align", "roi mean by position", lambda x, rois: ops.ps_roi_align(x, rois, 2, 1, 2)),
        Row("ps_roi_pool", "ps_roi_pool", "roi mean by position", lambda x, rois: ops.ps_roi_pool(x, rois, 2)),
        Row("nms", "nms", "nms", lambda *args: ops.nms(*args, IOU)),
        Row("batched_nms", "batched_nms", "nms by class", lambda *args: ops.batched_nms(*args, IOU)),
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
        self.rows = _ROWS + (_vision_rows() if importlib.util.find_spec("torchvision") else ())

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
