"""Ultralytics' YOLO11n with its own loss, built from its yaml file. It has BatchNorm throughout."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

from benchmarks.workloads import Case, within
from benchmarks.workloads.torch import training

CLASSES, IMAGES, SIDE, OBJECTS = 80, 2, 192, 7


def detector(device: str) -> DetectionModel:
    model = DetectionModel("yolo11n.yaml", nc=CLASSES, verbose=False).to(device).train()
    model.args = get_cfg()
    return model


def labelled(device: str, images: int, side: int) -> dict[str, torch.Tensor]:
    count = images * OBJECTS
    batch = {
        "img": torch.rand(images, 3, side, side),
        "batch_idx": torch.arange(images).repeat_interleave(OBJECTS).float(),
        "cls": torch.randint(CLASSES, (count, 1)).float(),
        "bboxes": torch.cat([torch.rand(count, 2) * 0.5 + 0.25, torch.rand(count, 2) * 0.4 + 0.1], 1),
    }
    return {name: value.to(device) for name, value in batch.items()}


def step(device: str) -> Iterator[Case]:
    model, batch = detector(device), labelled(device, IMAGES, SIDE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)
    call = training(optimizer, lambda: model(batch)[0].sum())
    yield Case("YOLO11n", call, lambda: within(batch["cls"], CLASSES))
