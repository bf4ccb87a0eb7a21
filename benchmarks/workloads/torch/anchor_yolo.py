"""An anchor-based detector that assigns targets image by image, as YOLOv7 does: many small indexed reads and writes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou, complete_box_iou_loss

from benchmarks.workloads import Case, within
from benchmarks.workloads.torch import training

CLASSES, IMAGES, SIDE, OBJECTS = 80, 4, 320, 12
ANCHORS = ((1.5, 2.0), (3.0, 2.0), (3.0, 4.5))  # in cells, at every level
NEIGHBOURS = ((0.0, 0.0), (0.5, 0.0), (-0.5, 0.0), (0.0, 0.5), (0.0, -0.5))


def _block(before: int, after: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.LeakyReLU(0.1))


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = (64, 128, 256)
        self.stem = nn.Sequential(_block(3, 16, 2), _block(16, 32, 2), _block(32, 32))
        self.stages = nn.ModuleList(nn.Sequential(_block(w // 2, w, 2), _block(w, w), _block(w, w)) for w in widths)
        self.heads = nn.ModuleList(nn.Conv2d(w, len(ANCHORS) * (5 + CLASSES), 1) for w in widths)

    def forward(self, images: Tensor) -> list[Tensor]:
        """For each level: image, anchor, row, column, and then box, objectness and classes."""
        features, grids = self.stem(images), []
        for stage, head in zip(self.stages, self.heads):
            features = stage(features)
            grids.append(head(features).unflatten(1, (len(ANCHORS), -1)).permute(0, 1, 3, 4, 2).contiguous())
        return grids


class Cells(NamedTuple):
    image: Tensor
    anchor: Tensor
    row: Tensor
    column: Tensor

    def where(self, chosen: Tensor) -> Cells:
        return Cells(*(part[chosen] for part in self))


class Loss:
    """Each row of `targets` is an image, a class, and a box's centre and size as fractions of the image."""

    def __init__(self, targets: Tensor) -> None:
        self.targets = targets
        self.anchors, self.neighbours = targets.new_tensor(ANCHORS), targets.new_tensor(NEIGHBOURS)

    def candidates(self, side: int) -> Cells:
        """The cells at and beside each object's centre, with each anchor of a fitting shape."""
        stretch = self.targets[None, :, 4:] * side / self.anchors[:, None]
        anchor, target = (torch.maximum(stretch, 1 / stretch).amax(2) < 4).nonzero().T
        fitting = self.targets[target]
        column, row = (
            (fitting[None, :, 2:4] * side + self.neighbours[:, None]).long().clamp(0, side - 1).flatten(0, 1).T
        )
        return Cells(fitting[:, 0].long().repeat(len(NEIGHBOURS)), anchor.repeat(len(NEIGHBOURS)), row, column)

    def decode(self, grid: Tensor, cells: Cells) -> tuple[Tensor, Tensor]:
        """The corners and the class logits that some cells predict."""
        raw = grid[tuple(cells)]
        centres = raw[:, :2].sigmoid() * 2 - 0.5 + torch.stack([cells.column, cells.row], 1)
        sizes = (raw[:, 2:4].sigmoid() * 2) ** 2 * self.anchors[cells.anchor]
        return box_convert(torch.cat([centres, sizes], 1) / grid.shape[2], "cxcywh", "xyxy"), raw[:, 5:]

    @torch.no_grad()
    def assign(self, grids: list[Tensor], candidates: list[Cells], image: int) -> Iterator[tuple[Cells, Tensor]]:
        """For each level, the cells that win an object of this image, and those objects."""
        objects = self.targets[self.targets[:, 0] == image]
        levels = [cells.where(cells.image == image) for cells in candidates]
        boxes, logits = map(torch.cat, zip(*map(self.decode, grids, levels)))
        overlap = box_iou(box_convert(objects[:, 2:], "cxcywh", "xyxy"), boxes)
        wanted = F.one_hot(objects[:, 1].long(), CLASSES).float()
        cost = F.softplus(logits).sum(1) - wanted @ logits.T - 3 * (overlap + 1e-8).log()
        claims = torch.zeros_like(cost)
        for number, quota in enumerate(overlap.topk(10).values.sum(1).clamp(min=1).long().tolist()):
            claims[number][cost[number].topk(quota, largest=False).indices] = 1.0
        won, owner = claims.sum(0) > 0, cost.masked_fill(claims == 0, torch.inf).argmin(0)
        counts = [len(cells.image) for cells in levels]
        for cells, chosen, owners in zip(levels, won.split(counts), owner.split(counts)):
            yield cells.where(chosen), objects[owners[chosen]]

    def __call__(self, grids: list[Tensor]) -> Tensor:
        candidates = [self.candidates(grid.shape[2]) for grid in grids]
        by_image = [list(self.assign(grids, candidates, image)) for image in range(len(grids[0]))]
        total = grids[0].new_zeros(())
        for grid, matches in zip(grids, zip(*by_image)):
            cells = Cells(*map(torch.cat, zip(*(cells for cells, _ in matches))))
            objects = torch.cat([objects for _, objects in matches])
            objectness = torch.zeros_like(grid[..., 4])
            if len(objects):
                boxes, logits = self.decode(grid, cells)
                misfit = complete_box_iou_loss(boxes, box_convert(objects[:, 2:], "cxcywh", "xyxy"))
                objectness[tuple(cells)] = (1 - misfit).detach().clamp(min=0)
                wanted = torch.zeros_like(logits)
                wanted[range(len(objects)), objects[:, 1].long()] = 1.0
                total = total + misfit.mean() + F.binary_cross_entropy_with_logits(logits, wanted)
            total = total + F.binary_cross_entropy_with_logits(grid[..., 4], objectness)
        return total


def labelled(device: str, images: int, side: int, objects: int) -> tuple[Tensor, Loss]:
    """A batch with so many objects in each image, and its loss."""
    pixels, count = torch.rand(images, 3, side, side).to(device), images * objects
    owners, classes = torch.arange(count)[:, None] % images, torch.randint(CLASSES, (count, 1))
    targets = torch.cat(
        [owners, classes, torch.rand(count, 2) * 0.5 + 0.25, torch.rand(count, 2) ** 2 * 0.45 + 0.04], 1
    )
    return pixels, Loss(targets.to(device))


def step(device: str) -> Iterator[Case]:
    model, (images, loss) = Detector().to(device), labelled(device, IMAGES, SIDE, OBJECTS)
    call = training(torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9), lambda: loss(model(images)))
    yield Case("Anchor-based YOLO", call, lambda: within(loss.targets[:, 1], CLASSES))
