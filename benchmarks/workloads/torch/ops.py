"""Single calls of PyTorch's ops."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torchvision import ops

from benchmarks.workloads import NMS_SIZES, ROWS, SIZES, WIDTH, Case, inputs, scored_boxes, within


def _inputs(size: int, device: str) -> SimpleNamespace:
    return inputs(size, lambda array: torch.tensor(array).to(device))


def _indexing(x: SimpleNamespace) -> Iterator[Case]:
    rows, picks = partial(within, x.rows, ROWS), partial(within, x.picks, WIDTH)
    table, values, flat = x.table.clone(), x.values.clone(), x.flat.clone()
    yield Case("index_put", lambda: table.__setitem__(x.rows, x.values), rows)
    yield Case("index", lambda: x.table[x.rows], rows)
    yield Case("gather", lambda: x.values.gather(1, x.picks), picks)
    yield Case("scatter", lambda: values.scatter_(1, x.picks, x.column), picks)
    yield Case("scatter_add", lambda: values.scatter_add_(1, x.picks, x.column), picks)
    yield Case("scatter_reduce", lambda: values.scatter_reduce_(1, x.picks, x.column, "amax"), picks)
    yield Case("index_select", lambda: x.table.index_select(0, x.rows), rows)
    yield Case("index_add", lambda: table.index_add_(0, x.rows, x.values), rows)
    yield Case("index_copy", lambda: table.index_copy_(0, x.rows, x.values), rows)
    yield Case("index_fill", lambda: table.index_fill_(0, x.rows, 1.0), rows)
    yield Case("take", lambda: x.table.take(x.rows), rows)
    yield Case("put", lambda: table.put_(x.rows, x.flat), rows)
    yield Case("masked_scatter", lambda: flat.masked_scatter_(x.mask, x.flat), lambda: x.mask.sum() <= len(flat))


def _layers(x: SimpleNamespace) -> Iterator[Case]:
    rows, labels = partial(within, x.rows, ROWS), partial(within, x.labels, WIDTH)
    offsets, targets = torch.arange(0, len(x.rows), 8, device=x.rows.device), x.mask.float()
    yield Case("embedding", lambda: F.embedding(x.rows, x.table), rows)
    yield Case("embedding_bag", lambda: F.embedding_bag(x.rows, x.table, offsets, mode="sum"), rows)
    yield Case("one_hot", lambda: F.one_hot(x.labels, WIDTH), labels)
    yield Case("nll_loss", lambda: F.nll_loss(x.values, x.labels), labels)
    yield Case("cross_entropy", lambda: F.cross_entropy(x.values, x.labels), labels)
    probabilities = partial(within, x.flat, 1)
    yield Case("binary_cross_entropy", lambda: F.binary_cross_entropy(x.flat, targets), probabilities)
    with_logits = partial(F.binary_cross_entropy_with_logits, x.flat, targets)
    yield Case("binary_cross_entropy_with_logits", with_logits, partial(within, targets, 2))
    yield Case("multinomial", lambda: torch.multinomial(x.flat, 1), lambda: x.flat.min() >= 0)
    texts = x.labels.clamp(min=1).reshape(-1, 4)
    scores = torch.randn(8, len(texts), WIDTH).log_softmax(2).to(texts.device)
    lengths = [torch.full((len(texts),), length) for length in (8, 4)]
    yield Case("ctc_loss", lambda: F.ctc_loss(scores, texts, *lengths), partial(within, texts, WIDTH))


def _draws(x: SimpleNamespace) -> Iterator[Case]:
    yield Case("bernoulli", lambda: torch.bernoulli(x.flat), partial(within, x.flat, 1))
    yield Case("poisson", lambda: torch.poisson(x.flat), lambda: x.flat.min() >= 0)
    yield Case("normal", lambda: torch.normal(x.flat, x.flat), lambda: x.flat.min() >= 0)
    image, grid = x.table[None, None].clone().requires_grad_(), x.values[None, None, :, :2]
    sample = partial(F.grid_sample, image, grid, padding_mode="border", align_corners=False)
    yield Case("grid_sample", sample, lambda: grid.isfinite().all())


def _parts(x: SimpleNamespace) -> Iterator[Case]:
    size, labels = len(x.rows), partial(within, x.labels, WIDTH)
    ones, ends = torch.ones_like(x.rows), torch.arange(size + 1, device=x.rows.device)
    lists, holds = F.pad(x.picks, (0, WIDTH - 1), value=-1), x.rows[0] >= 0
    yield Case(
        "repeat_interleave", lambda: x.flat.repeat_interleave(ones, output_size=size), lambda: ones.sum() == size
    )
    yield Case("segment_reduce", lambda: torch.segment_reduce(x.flat, "sum", offsets=ends), lambda: ends.max() <= size)
    planes, places = x.flat.view(-1, 1, 1, 1), x.labels.view(-1, 1, 1, 1)
    yield Case("max_unpool", lambda: F.max_unpool2d(planes, places, (1, WIDTH)), labels)
    yield Case("multi_margin_loss", lambda: F.multi_margin_loss(x.values, x.labels), labels)
    yield Case("multilabel_margin_loss", lambda: F.multilabel_margin_loss(x.values, lists), labels)
    lengths = torch.full((size,), WIDTH)
    pack = partial(torch.nn.utils.rnn.pack_padded_sequence, x.values, lengths, batch_first=True)
    yield Case("pack_padded_sequence", pack, partial(within, lengths, WIDTH + 1))
    experts, groups = x.table[:WIDTH].repeat(2, 1, 1), ends[[size // 2, size]].int()
    yield Case("_grouped_mm", lambda: torch._grouped_mm(x.values, experts, groups), partial(within, groups, size + 1))
    yield Case("_assert_async", lambda: torch._assert_async(holds), lambda: holds)
    if x.rows.device.type in ("cpu", "cuda"):  # few other devices have sparse tensors
        yield Case("sparse_coo_tensor", lambda: torch.sparse_coo_tensor(x.labels[None], x.flat, (WIDTH,)), labels)
        by_rows = partial(torch.sparse_csr_tensor, ends, x.labels, x.flat, (size, WIDTH))
        yield Case("sparse_compressed_tensor", by_rows, labels)


def _regions(x: SimpleNamespace) -> Iterator[Case]:
    images = torch.rand(WIDTH, 4, 16, 16).to(x.values.device)
    rois = torch.cat([x.picks, x.values[:, :2] * 12, x.values[:, :2] * 12 + 2], 1)
    for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"):
        yield Case(name, partial(getattr(ops, name), images, rois, 1), lambda: within(rois[:, 0], WIDTH))


def _detections(count: int, device: str) -> Iterator[Case]:
    boxes, scores = (torch.tensor(array).to(device) for array in scored_boxes(count))
    classes = torch.arange(count, device=device) % 4
    yield Case("nms", lambda: ops.nms(boxes, scores, 0.5), lambda: boxes.isfinite().all(), count)
    yield Case(
        "batched_nms", lambda: ops.batched_nms(boxes, scores, classes, 0.5), lambda: boxes.isfinite().all(), count
    )


def guarded(device: str) -> Iterator[Case]:
    for size, count in zip(SIZES, NMS_SIZES):
        x = _inputs(size, device)
        families = (_indexing, _layers, _draws, _parts, _regions)
        yield from (case._replace(size=size) for family in families for case in family(x))
        yield from _detections(count, device)


def unguarded(device: str) -> Iterator[Case]:
    x, layer = _inputs(SIZES[0], device), torch.nn.Linear(WIDTH, WIDTH).to(device)
    yield Case("x + y", lambda: x.values + x.values)
    yield Case("x[2:9]", lambda: x.values[2:9])
    yield Case("softmax", lambda: x.values.softmax(1))
    yield Case("a linear layer", lambda: layer(x.values))


def _writes(x: SimpleNamespace) -> Iterator[Case]:
    table, flat, chosen = x.table.clone(), x.flat.clone(), x.flat[x.mask]
    yield Case("x[i] = v", lambda: table.__setitem__(x.rows, x.values))
    yield Case("x[i, j] = v", lambda: table.__setitem__((x.rows, x.labels), x.flat))
    yield Case("x[mask] = v", lambda: flat.__setitem__(x.mask, chosen))
    yield Case("index_put_, accumulating", lambda: table.index_put_((x.rows,), x.values, accumulate=True))


def rewritten(device: str) -> Iterator[Case]:
    for size in SIZES:
        yield from (case._replace(size=size) for case in _writes(_inputs(size, device)))


def sent_to_host(device: str) -> Iterator[Case]:
    return (case for case in guarded(device) if case.name in ("index_put", "index", "gather", "embedding", "nms"))
