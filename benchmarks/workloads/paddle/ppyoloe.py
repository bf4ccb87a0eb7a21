"""A training step of a small detector in the manner of PP-YOLOE, with its assigner and its loss under `to_static`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from benchmarks.workloads import Case, within

BATCH, SIDE, OBJECTS, CLASSES, BINS, CANDIDATES = 2, 192, 8, 80, 17, 13
WIDTHS, STRIDES = (16, 32, 64, 128, 256), (8, 16, 32)


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Layer:
    return nn.Sequential(
        nn.Conv2D(inputs, outputs, size, stride, size // 2, bias_attr=False), nn.BatchNorm2D(outputs), nn.Swish()
    )


class _Stage(nn.Layer):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.down, self.join = _convolution(inputs, outputs, stride=2), _convolution(outputs, outputs, 1)
        self.left, self.right = _convolution(outputs, half, 1), _convolution(outputs, half, 1)
        self.block = nn.Sequential(_convolution(half, half), _convolution(half, half))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        right = self.right(x)
        return self.join(paddle.concat([self.left(x), right + self.block(right)], 1))


def _overlaps(first: Tensor, second: Tensor) -> Tensor:
    sides = paddle.minimum(first[..., 2:], second[..., 2:]) - paddle.maximum(first[..., :2], second[..., :2])
    shared = sides.clip(0).prod(-1)
    areas = (first[..., 2:] - first[..., :2]).prod(-1) + (second[..., 2:] - second[..., :2]).prod(-1)
    return shared / (areas - shared + 1e-9)


def _assign(scores: Tensor, predicted: Tensor, labels: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each anchor: the class that it should find, that object's box, and how well it already fits."""
    anchors, images = scores.shape[1], paddle.arange(BATCH).unsqueeze(1)
    overlaps = _overlaps(boxes.unsqueeze(2), predicted.unsqueeze(1))
    own_scores = paddle.gather_nd(scores.transpose([0, 2, 1]), paddle.stack([images.tile([1, OBJECTS]), labels], -1))
    chosen = F.one_hot((own_scores * overlaps**6).topk(CANDIDATES)[1], anchors).sum(2)
    fit = chosen * overlaps
    objects = (fit.argmax(1) + images * OBJECTS).flatten()
    classes = paddle.gather(labels.flatten(), objects).reshape([BATCH, anchors])
    classes = paddle.where(chosen.sum(1) > 0, classes, paddle.full_like(classes, CLASSES))
    return classes, paddle.gather(boxes.reshape([-1, 4]), objects).reshape([BATCH, anchors, 4]), fit.max(1)


class Detector(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.stem = _convolution(3, WIDTHS[0], stride=2)
        self.stages = nn.LayerList(map(_Stage, WIDTHS, WIDTHS[1:]))
        self.heads = nn.LayerList(
            nn.Sequential(_convolution(width, width, 1), nn.Conv2D(width, CLASSES + 4 * BINS, 3, padding=1))
            for width in WIDTHS[2:]
        )
        grid = [(x, y, step) for step in STRIDES for y, x in np.ndindex(SIDE // step, SIDE // step)]
        places = paddle.to_tensor(grid, "float32")
        self.register_buffer("strides", places[:, 2:].clone())
        self.register_buffer("centres", (places[:, :2] + 0.5) * places[:, 2:])

    def forward(self, images: Tensor, labels: Tensor, boxes: Tensor) -> Tensor:
        x, outputs = self.stages[0](self.stem(images)), []
        for level in range(len(STRIDES)):
            x = self.stages[level + 1](x)
            outputs.append(self.heads[level](x).flatten(2))
        logits, bins = paddle.concat(outputs, -1).transpose([0, 2, 1]).split([CLASSES, 4 * BINS], -1)
        scores, bins = F.sigmoid(logits), bins.reshape([BATCH, -1, 4, BINS])
        reach = (F.softmax(bins) * paddle.arange(BINS, dtype="float32")).sum(-1) * self.strides
        predicted = paddle.concat([self.centres - reach[..., :2], self.centres + reach[..., 2:]], -1)
        classes, targets, quality = _assign(scores.detach(), predicted.detach(), labels, boxes)

        wanted = paddle.index_select(F.one_hot(classes, CLASSES + 1), paddle.arange(CLASSES), -1)
        wanted = wanted * quality.unsqueeze(-1)
        weights = 0.75 * scores.detach() ** 2 * (wanted == 0).astype("float32") + wanted
        loss = F.binary_cross_entropy(scores, wanted, weights, reduction="sum")
        distances = paddle.concat([self.centres - targets[..., :2], targets[..., 2:] - self.centres], -1) / self.strides
        distances = distances.clip(0, BINS - 1.01)
        below = distances.floor()
        for target, share in ((below, below + 1 - distances), (below + 1, distances - below)):
            each = F.cross_entropy(bins, target.astype("int64"), reduction="none").reshape(share.shape)
            loss += ((each * share).mean(-1) * quality).sum()
        return (loss + ((1 - _overlaps(predicted, targets)) * quality).sum()) / quality.sum().clip(1)


def step(device: str) -> Iterator[Case]:
    model = paddle.jit.to_static(Detector(), full_graph=True, backend=None)
    optimizer = paddle.optimizer.Momentum(1e-5, 0.9, parameters=model.parameters())
    images, labels = paddle.randn([BATCH, 3, SIDE, SIDE]), paddle.randint(0, CLASSES, [BATCH, OBJECTS])
    corners = paddle.rand([BATCH, OBJECTS, 2]) * SIDE / 2
    boxes = paddle.concat([corners, corners + SIDE / 3], -1)

    def call() -> None:
        optimizer.clear_grad()
        model(images, labels, boxes).backward()
        optimizer.step()

    yield Case("PP-YOLOE-like detector under to_static", call, lambda: within(labels, CLASSES))
