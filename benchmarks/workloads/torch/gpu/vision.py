"""A classifier and three detectors, with random weights."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torchvision import models

from benchmarks.workloads import Case
from benchmarks.workloads.torch import anchor_yolo as anchors
from benchmarks.workloads.torch import yolo11n as ultralytics
from benchmarks.workloads.torch.gpu import in_bfloat16, loader, sized, with_adamw


def resnet50(device: str) -> Iterator[Case]:
    count, side = sized(device, (128, 224), (2, 64))
    model = models.resnet50().to(device, memory_format=torch.channels_last)
    images = torch.rand(count, 3, side, side).to(device, memory_format=torch.channels_last)
    labels = loader(device, torch.randint(model.fc.out_features, (count,)))
    loss = in_bfloat16(device, lambda: F.cross_entropy(model(images), *labels()))
    yield Case("ResNet-50, 128 images", with_adamw(model, loss))


def yolo11n(device: str) -> Iterator[Case]:
    model, batch = ultralytics.detector(device), ultralytics.labelled(device, *sized(device, (16, 640), (2, 64)))
    yield Case("YOLO11n, 16 x 640", with_adamw(model, in_bfloat16(device, lambda: model(batch)[0].sum())))


def anchor_yolo(device: str) -> Iterator[Case]:
    """It stands in for YOLOv7-tiny with its OTA loss, which is in no package."""
    model = anchors.Detector().to(device)
    images, loss = anchors.labelled(device, *sized(device, (16, 640), (2, 64)), objects=7)
    yield Case("Anchor-based YOLO, 16 x 640", with_adamw(model, lambda: loss(model(images))))


def mask_rcnn(device: str) -> Iterator[Case]:
    side, objects, classes = sized(device, 800, 64), 8, 91
    fewer_regions = sized(device, {}, {"box_batch_size_per_image": 8})
    model = models.detection.maskrcnn_resnet50_fpn(
        weights_backbone=None, num_classes=classes, min_size=side, **fewer_regions
    ).to(device)
    corners = torch.rand(objects, 2) * side * 5 / 8
    target = {
        "boxes": torch.cat([corners, corners + side * 3 / 16], 1).to(device),
        "labels": torch.randint(1, classes, (objects,)).to(device),
        "masks": torch.ones(objects, side, side, dtype=torch.uint8).to(device),
    }
    images = [torch.rand(3, side, side).to(device) for _ in range(2)]
    yield Case("Mask R-CNN", with_adamw(model, lambda: sum(model(images, [target] * len(images)).values())))
