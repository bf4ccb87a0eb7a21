"""Lookups as a server makes them: small, with no gradient, and read at the end."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from benchmarks.workloads import ROWS, WIDTH, Case

LOOKUPS = 64


def lookups(device: str) -> Iterator[Case]:
    """The read is the sync point of `async`, so each lookup pays its share of that."""
    table = torch.randn(ROWS, WIDTH).to(device)
    batches = [torch.randint(ROWS, (64,)).to(device) for _ in range(LOOKUPS)]

    def serve() -> None:
        for ids in batches:
            rows = torch.nn.functional.embedding(ids, table)
        rows.cpu()

    yield Case(f"{LOOKUPS} lookups and a read", serve)
