"""`safeops.without`: a dataset less some of its rows."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from safeops._causes.scan.scanners import Scanner
from safeops._causes.scan.unwanted import Unwanted
from safeops._core.errors import ConfigError


def without(dataset: Any, unwanted: Unwanted, scanners: Iterable[Scanner]) -> Any:
    def kept() -> list[int]:
        return unwanted.kept(len(dataset), range(len(dataset)))

    def is_a(module: str, name: str) -> bool:
        return isinstance(dataset, getattr(sys.modules.get(module), name, ()))

    if is_a("datasets", "Dataset"):
        return dataset.select(kept())
    if is_a("torch_geometric.data", "Dataset") or isinstance(dataset, np.ndarray):
        return dataset[kept()]
    if type(dataset) in (list, tuple):
        return type(dataset)(map(dataset.__getitem__, kept()))
    if type(dataset) is dict:
        rows = unwanted.among(len(dataset))
        return {key: sample for key, sample in dataset.items() if key not in rows}
    for scanner in scanners:
        if (rest := scanner.without(dataset, unwanted)) is not None:
            return rest
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise ConfigError(f"without: expected a dataset, got {type(dataset).__name__}. Pass a loader's `.dataset`.")
    return _Selection(dataset, kept())


class _Selection:
    """For a plain sequence, where no framework's own subset fits."""

    def __init__(self, dataset: Any, indices: list[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[self.indices[index]]
