"""`safeops.scan` over a dataset. A process that has not imported safeops makes a plain pass over clean data instead."""

from __future__ import annotations

import contextlib
import io
import resource
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks.workloads import Case
from benchmarks.workloads.torch import gpt2

ROWS, BATCH, LENGTH = 400, 16, 64


def _case(name: str, device: str, bad_rows: list[int]) -> Iterator[Case]:
    model, safeops = gpt2.small(device).eval(), sys.modules.get("safeops.auto") and sys.modules["safeops"]
    tokens = torch.randint(1, gpt2.VOCABULARY, (ROWS, LENGTH))
    labels = tokens.clone()
    labels[bad_rows if safeops else [], 9] = gpt2.VOCABULARY  # a label is refused last, which is the dearest case
    loader = DataLoader(TensorDataset(tokens, labels), BATCH)

    def step(batch: Any) -> Any:
        return model(batch[0].to(device), labels=batch[1].to(device)).loss

    @torch.no_grad()
    def plain() -> None:
        for batch in loader:
            step(batch)

    def scan() -> None:
        with contextlib.redirect_stderr(io.StringIO()):
            assert list(safeops.scan(loader, step)) == bad_rows

    yield Case(name, scan if safeops else plain)


def clean(device: str) -> Iterator[Case]:
    return _case("Small GPT-2, clean data", device, [])


def one_in_a_hundred(device: str) -> Iterator[Case]:
    return _case("Small GPT-2, 1% of bad rows", device, list(range(37, ROWS, 100)))


class _Made(Dataset):
    """Its rows take no memory of their own."""

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> Any:
        return torch.ones(256), index % 3


def peak_bytes(rows: int) -> int:
    """Of a process that scans so many clean rows. Linux counts it in KiB."""
    import safeops

    model, loader = torch.nn.Linear(256, 3), DataLoader(_Made(rows), 32, shuffle=True)
    safeops.scan(loader, lambda batch: functional.cross_entropy(model(batch[0]), batch[1]))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
