"""Ultralytics' YOLO11n with its own loss, built from its yaml file. It has BatchNorm throughout."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

from benchmarks.workloads import Case, within
from benchmarks.workloads.torch import training

CLASSES, IMAGES, SIDE, OBJECTS = 80, 2, 192, 7


def step(device: str) -> Iterator[Case]:
    model = DetectionModel("yolo11n.yaml", nc=CLASSES, verbose=False).to(device).train()
    model.args = get_cfg()
    count = IMAGES * OBJECTS
    batch = {
        "img": torch.rand(IMAGES, 3, SIDE, SIDE),
        "batch_idx": torch.arange(IMAGES).repeat_interleave(OBJECTS).float(),
        "cls": torch.randint(CLASSES, (count, 1)).float(),
        "bboxes": torch.cat([torch.rand(count, 2) * 0.5 + 0.25, torch.rand(count, 2) * 0.4 + 0.1], 1),
    }
    batch = {name: value.to(device) for name, value in batch.items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)
    call = training(optimizer, lambda: model(batch)[0].sum())
    yield Case("YOLO11n", call, lambda: within(batch["cls"], CLASSES))
