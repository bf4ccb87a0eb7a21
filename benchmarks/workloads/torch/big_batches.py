"""Loaders of tabular data with nothing else to do, where noting a batch's indices costs the most."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from benchmarks.workloads import Case

ROWS, BATCH = 2_000_000, 131_072


def _case(name: str, sampler: Iterable[Any]) -> Iterator[Case]:
    batches = iter(DataLoader(TensorDataset(torch.rand(ROWS, 4)), batch_size=None, sampler=sampler))
    yield Case(name, lambda: next(batches))


def by_tensor(device: str) -> Iterator[Case]:
    return _case("A tensor of indices", (torch.randint(ROWS, (BATCH,)) for _ in itertools.count()))


def by_list(device: str) -> Iterator[Case]:
    rows = RandomSampler(range(ROWS), replacement=True, num_samples=2**40)
    return _case("A list from `BatchSampler`", BatchSampler(rows, BATCH, drop_last=True))
