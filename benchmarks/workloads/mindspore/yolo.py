"""A detector like YOLOv7-tiny, trained in graph mode. Its loss assigns targets with static shapes, as a graph must."""

from __future__ import annotations

from collections.abc import Iterator

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from benchmarks.workloads import Case, within
from benchmarks.workloads.mindspore import use_one_thread

CLASSES, IMAGES, SIDE, OBJECTS = 80, 2, 128, 8
ANCHORS = ((1.5, 2.0), (3.0, 2.0), (3.0, 4.5))  # in cells, at every level
NEIGHBOURS = ((0.0, 0.0), (0.5, 0.0), (0.0, 0.5))


def _block(before: int, after: int, size: int = 1, stride: int = 1) -> nn.Cell:
    return nn.SequentialCell(nn.Conv2d(before, after, size, stride), nn.BatchNorm2d(after), nn.LeakyReLU(0.1))


class Stage(nn.Cell):
    """Two short paths and two long ones, joined."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        half = after // 2
        self.left, self.right = _block(before, half), _block(before, half)
        self.third, self.fourth, self.joined = _block(half, half, 3), _block(half, half, 3), _block(4 * half, after)

    def construct(self, features: Tensor) -> Tensor:
        right = self.right(features)
        third = self.third(right)
        return self.joined(ops.concat((self.left(features), right, third, self.fourth(third)), 1))


class Detector(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        widths = (128, 256, 512)
        self.stem = nn.SequentialCell(_block(3, 32, 3, 2), _block(32, 64, 3, 2), Stage(64, 64))
        self.stages = nn.CellList([nn.SequentialCell(nn.MaxPool2d(2, 2), Stage(w // 2, w)) for w in widths])
        self.necks = nn.CellList([nn.SequentialCell(Stage(w, w // 2), _block(w // 2, w, 3)) for w in widths])
        self.heads = nn.CellList([nn.Conv2d(w, len(ANCHORS) * (5 + CLASSES), 1, has_bias=True) for w in widths])

    def construct(self, images: Tensor) -> tuple[Tensor, ...]:
        """For each level: image, anchor, row, column, and then box, objectness and classes."""
        features, grids = self.stem(images), ()
        for level in range(3):
            features = self.stages[level](features)
            grid = self.heads[level](self.necks[level](features))
            grids += (grid.reshape(IMAGES, len(ANCHORS), 5 + CLASSES, *grid.shape[2:]).transpose(0, 1, 3, 4, 2),)
        return grids


class Loss(nn.Cell):
    """Each row of `targets` is an image, a class, and a box's centre and size as fractions of the image."""

    def __init__(self) -> None:
        super().__init__()
        anchor, neighbour, target = np.indices((len(ANCHORS), len(NEIGHBOURS), IMAGES * OBJECTS)).reshape(3, -1)
        self.anchor, self.target = Tensor(anchor, ms.int32), Tensor(target, ms.int32)
        self.sizes, self.shifts = (Tensor(np.float32(v)[k]) for v, k in ((ANCHORS, anchor), (NEIGHBOURS, neighbour)))
        self.entropy = nn.BCEWithLogitsLoss()

    def candidates(self, targets: Tensor, side: int) -> tuple[Tensor, ...]:
        """The cells at and beside each object's centre."""
        places = (targets[:, 2:4] * side - self.shifts).clip(0, side - 1).astype(ms.int32)
        return targets[:, 0].astype(ms.int32), places[:, 1], places[:, 0]

    def error(self, found: Tensor, targets: Tensor, side: int) -> Tensor:
        sizes = (ops.sigmoid(found[:, 2:4]) * 2) ** 2 * self.sizes
        return ((sizes - targets[:, 4:6] * side) ** 2).sum(-1) + (ops.sigmoid(found[:, :2]) ** 2).sum(-1)

    def construct(self, grids: tuple[Tensor, ...], targets: Tensor) -> Tensor:
        targets, total = targets[self.target], 0
        rows = ms.numpy.arange(targets.shape[0], dtype=ms.int32)
        for grid in grids:
            side = grid.shape[2]
            image, row, column = self.candidates(targets, side)
            costs = self.error(ops.stop_gradient(grid)[image, self.anchor, row, column], targets, side)
            best = ops.argmin(costs.reshape(-1, IMAGES * OBJECTS), 0).astype(ms.int32)
            limit = ops.gather_nd(costs.reshape(-1, IMAGES * OBJECTS), ops.stack((best, rows[: IMAGES * OBJECTS]), 1))
            matched = (costs <= 2 * limit[self.target]).astype(ms.float32)
            found = grid[image, self.anchor, row, column]
            objects, classes = ops.zeros_like(grid[..., 0]), ops.zeros_like(found[:, 5:])
            objects[image, self.anchor, row, column] = matched
            classes[rows, targets[:, 1].astype(ms.int32)] = 1.0
            total += (self.error(found, targets, side) * matched).mean() * 0.05
            total += self.entropy(found[:, 5:], classes) + self.entropy(grid[..., 4], objects)
        return total


def graph_step(device: str) -> Iterator[Case]:
    use_one_thread()
    ms.set_context(mode=ms.GRAPH_MODE)
    model, random = Detector(), np.random.default_rng(0)
    step = nn.TrainOneStepCell(nn.WithLossCell(model, Loss()), nn.SGD(model.trainable_params(), 1e-5, 0.9)).set_train()
    images = Tensor(random.random((IMAGES, 3, SIDE, SIDE), np.float32))
    labels = np.repeat(np.arange(IMAGES), OBJECTS), random.integers(0, CLASSES, IMAGES * OBJECTS)
    targets = Tensor(np.column_stack([*labels, random.uniform(0.2, 0.6, (IMAGES * OBJECTS, 4))]), ms.float32)
    yield Case(
        "MindSpore YOLOv7-tiny-like, graph mode",
        lambda: step(images, targets).asnumpy(),
        lambda: within(targets[:, 1], CLASSES),
    )
