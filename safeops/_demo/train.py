"""Train a small grid detector to find squares, rings and crosses. It knows nothing of safeops's guards.

With --bad-label, one annotation counts its class from 1, as many labelling tools do.
"""

from __future__ import annotations

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from safeops.testing import simulate

DEVICE = "npu"
CLASSES, SIZE, CELL = 3, 32, 8
BATCH, STEPS = 16, 180


def draw(kind: int, side: int) -> Tensor:
    shape = torch.ones(side, side)
    if kind == 1:
        shape[1:-1, 1:-1] = 0
    elif kind == 2:
        shape = torch.maximum(torch.eye(side), torch.eye(side).flip(0))
    return shape


def make_shapes(count: int) -> tuple[Tensor, Tensor]:
    """Noisy images of one shape each, and for each a label: class, centre x, centre y, side."""
    images, labels = 0.1 * torch.randn(count, 1, SIZE, SIZE), []
    for image in images:
        kind, side = int(torch.randint(CLASSES, ())), int(torch.randint(6, 11, ()))
        left, top = torch.randint(SIZE - side, (2,)).tolist()
        image[0, top : top + side, left : left + side] += draw(kind, side)
        labels.append([kind, left + side / 2, top + side / 2, side])
    return images, torch.tensor(labels)


def make_detector() -> nn.Module:
    """For each cell of the grid: objectness, a box, and a score for each class."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((1, 12, 2), (12, 24, 2), (24, 32, 2), (32, 32, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU()]
    return nn.Sequential(*layers, nn.Conv2d(32, 4 + CLASSES, 1))


def detection_loss(grid: Tensor, labels: Tensor) -> Tensor:
    rows = torch.arange(len(labels), device=DEVICE)
    classes, boxes = labels[:, 0].long(), labels[:, 1:] / CELL
    x, y = boxes[:, :2].long().unbind(1)
    matched = grid[rows, :, y, x]

    wanted = torch.zeros_like(matched[:, 4:])
    wanted[rows, classes] = 1.0
    return (
        F.cross_entropy(grid[:, 0].flatten(1), y * grid.shape[-1] + x)
        + F.l1_loss(matched[:, 1:4], boxes - F.pad(boxes[:, :2].floor(), (0, 1)))
        + F.binary_cross_entropy_with_logits(matched[:, 4:], wanted)
    )


def main() -> None:
    simulate(DEVICE, faulting=["index_put"])
    torch.manual_seed(0)
    detector = make_detector().to(DEVICE)
    optimizer = torch.optim.Adam(detector.parameters(), lr=0.01)
    images, labels = make_shapes(BATCH * STEPS)
    if "--bad-label" in sys.argv:
        labels[37, 0] = CLASSES
    loader = DataLoader(TensorDataset(images, labels), BATCH, shuffle=True)
    for step, (images, labels) in enumerate(loader, 1):
        loss = detection_loss(detector(images.to(DEVICE)), labels.to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, STEPS):
            print(f"step {step:3}  loss {loss.item():.3f}")

    images, labels = make_shapes(BATCH)
    with torch.no_grad():
        cells = detector.eval()(images.to(DEVICE)).flatten(2).cpu()
    best = cells[:, 0].argmax(1)
    named = cells[torch.arange(BATCH), 4:, best].argmax(1) == labels[:, 0]
    print(f"finished: {int(named.sum())} of {BATCH} unseen shapes classified correctly")


if __name__ == "__main__":
    main()
