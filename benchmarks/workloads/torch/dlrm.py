"""A recommender in DLRM's shape: little arithmetic for each guarded call, so the hardest case for a guard."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from benchmarks.workloads import Case, within
from benchmarks.workloads.torch import training

TABLES, ROWS, WIDTH, DENSE, BATCH, IDS_PER_BAG = 26, 1_000, 16, 13, 128, 4


def _perceptron(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.ReLU())))


class Recommender(nn.Module):
    def __init__(self, rows: int, width: int, bottom: Sequence[int], top: Sequence[int], sparse: bool) -> None:
        super().__init__()
        self.register_buffer("pairs", torch.tril_indices(TABLES + 1, TABLES + 1, -1))
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum", sparse=sparse) for _ in range(TABLES))
        self.bottom = _perceptron(DENSE, *bottom, width)
        self.top = nn.Sequential(_perceptron(width + self.pairs.shape[1], *top), nn.Linear(top[-1], 1), nn.Sigmoid())

    def forward(self, dense: Tensor, ids: Sequence[Tensor], offsets: Tensor) -> Tensor:
        dense = self.bottom(dense)
        features = torch.stack([dense, *(table(each, offsets) for table, each in zip(self.tables, ids))], 1)
        products = features @ features.transpose(1, 2)
        return self.top(torch.cat([dense, products[:, self.pairs[0], self.pairs[1]]], 1))


def step(device: str) -> Iterator[Case]:
    model = Recommender(ROWS, WIDTH, bottom=(256, 64), top=(512, 256), sparse=False).to(device)
    dense, clicks = torch.rand(BATCH, DENSE).to(device), torch.rand(BATCH, 1).round().to(device)
    ids = [torch.randint(ROWS, (BATCH * IDS_PER_BAG,)).to(device) for _ in range(TABLES)]
    offsets = torch.arange(0, BATCH * IDS_PER_BAG, IDS_PER_BAG).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    call = training(optimizer, lambda: nn.functional.binary_cross_entropy(model(dense, ids, offsets), clicks))
    yield Case(f"DLRM, {TABLES} embedding bags", call, lambda: all(within(each, ROWS) for each in ids))
