"""Steps that take their batch from a shuffled DataLoader, whose indices safeops notes to name a bad sample."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

from benchmarks.workloads import Case
from benchmarks.workloads.torch import gpt2, training


def _batches(dataset: Any, size: int) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(DataLoader(dataset, size, shuffle=True)))


def text(device: str) -> Iterator[Case]:
    model = gpt2.small(device).train()
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, gpt2.VOCABULARY, (1024, 64))]
    batches = _batches(rows, 4)

    def loss() -> torch.Tensor:
        return model(**{name: values.to(device) for name, values in next(batches).items()}).loss

    yield Case("Small GPT-2, from a DataLoader", training(torch.optim.AdamW(model.parameters(), lr=1e-5), loss))


def images(device: str) -> Iterator[Case]:
    model = resnet18(num_classes=10).to(device).train()
    batches = _batches(TensorDataset(torch.rand(1024, 3, 32, 32), torch.randint(10, (1024,))), 16)

    def loss() -> torch.Tensor:
        pixels, labels = next(batches)
        return functional.cross_entropy(model(pixels.to(device)), labels.to(device))

    yield Case("ResNet-18, from a DataLoader", training(torch.optim.SGD(model.parameters(), lr=1e-5), loss))
