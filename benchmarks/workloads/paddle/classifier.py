"""A small text classifier with BatchNorm, in dynamic mode. MindSpore's is the same."""

from __future__ import annotations

from collections.abc import Iterator

import paddle
from paddle import nn

from benchmarks.workloads import Case, within

VOCABULARY, TOKENS, CLASSES, BATCH = 5_000, 16, 10, 64


def step(device: str) -> Iterator[Case]:
    model = nn.Sequential(
        *(nn.Embedding(VOCABULARY, 32), nn.Flatten()),
        *(nn.Linear(TOKENS * 32, 256), nn.BatchNorm1D(256), nn.ReLU()),
        *(nn.Linear(256, 256), nn.BatchNorm1D(256), nn.ReLU()),
        nn.Linear(256, CLASSES),
    )
    ids, labels = paddle.randint(0, VOCABULARY, [BATCH, TOKENS]), paddle.randint(0, CLASSES, [BATCH])
    optimizer = paddle.optimizer.Momentum(1e-5, 0.9, parameters=model.parameters())

    def call() -> None:
        optimizer.clear_grad()
        nn.functional.cross_entropy(model(ids), labels).backward()
        optimizer.step()

    yield Case("Paddle text classifier", call, lambda: within(ids, VOCABULARY) and within(labels, CLASSES))
