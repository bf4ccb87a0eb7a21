"""A small text classifier with BatchNorm. Paddle's is the same."""

from __future__ import annotations

from collections.abc import Iterator

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from benchmarks.workloads import Case, within
from benchmarks.workloads.mindspore import use_one_thread

VOCABULARY, TOKENS, CLASSES, BATCH = 5_000, 16, 10, 64


def step(device: str) -> Iterator[Case]:
    use_one_thread()
    model = nn.SequentialCell(
        *(nn.Embedding(VOCABULARY, 32), nn.Flatten()),
        *(nn.Dense(TOKENS * 32, 256), nn.BatchNorm1d(256), nn.ReLU()),
        *(nn.Dense(256, 256), nn.BatchNorm1d(256), nn.ReLU()),
        nn.Dense(256, CLASSES),
    ).set_train()
    random = np.random.default_rng(0)
    ids = ms.Tensor(random.integers(0, VOCABULARY, (BATCH, TOKENS)), ms.int32)
    labels = ms.Tensor(random.integers(0, CLASSES, BATCH), ms.int32)
    optimizer = nn.Momentum(model.trainable_params(), 1e-5, 0.9)

    def loss(ids: ms.Tensor, labels: ms.Tensor) -> ms.Tensor:
        return ops.cross_entropy(model(ids), labels)

    gradients = ms.grad(loss, None, optimizer.parameters)
    yield Case(
        "MindSpore text classifier",
        lambda: optimizer(gradients(ids, labels)),
        lambda: within(ids, VOCABULARY) and within(labels, CLASSES),
    )
