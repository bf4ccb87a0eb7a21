"""A step made of little but guarded calls, one of each common kind. It shows what a check costs."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import ROWS, WIDTH, Case
from benchmarks.workloads.torch import training

IDS_PER_BAG = 4


def step(device: str, size: int = 256) -> Iterator[Case]:
    """Each call has an index of its own with `size` values, so that none can reuse another's check."""
    table = nn.Parameter(torch.randn(ROWS, WIDTH).to(device))
    tokens, rows, chosen, members, groups = (torch.randint(ROWS, (size,)).to(device) for _ in range(5))
    picks, labels = torch.randint(WIDTH, (size, 1)).to(device), torch.randint(WIDTH, (size,)).to(device)
    offsets, clicks = torch.arange(0, size, IDS_PER_BAG).to(device), torch.rand(size, 1).round().to(device)

    def loss() -> Tensor:
        features = F.embedding(tokens, table) + table[rows] + table.index_select(0, chosen)
        totals = torch.zeros_like(table).scatter_add(0, groups[:, None].expand(-1, WIDTH), features)
        bags = F.embedding_bag(members, table, offsets, mode="sum")
        clicked = F.binary_cross_entropy(features.gather(1, picks).sigmoid(), clicks)
        return F.cross_entropy(features, labels) + clicked + totals.mean() + bags.mean()

    yield Case("A step of lookups and losses", training(torch.optim.SGD([table], lr=1e-4), loss))
