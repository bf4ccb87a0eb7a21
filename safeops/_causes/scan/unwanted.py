"""The rows that `safeops.without` is to leave out, as a scan's result or a report gives them."""

from __future__ import annotations

import copy
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any

from safeops._causes.rows import datasets
from safeops._causes.rows.loaders import Loaders
from safeops._core.errors import ConfigError
from safeops._core.evidence import report


class Unwanted:
    """The rows to leave out. Those of a report depend on the dataset's length, since a run may read several."""

    def __init__(self, rows: Any) -> None:
        self._name, self._by_length = "", dict[Any, set[Any]]()
        if not isinstance(rows, (str, os.PathLike)):
            self._by_length[None] = set(map(_key, rows))
            return
        self._name = os.fspath(rows)
        for line in report.read(rows):
            if line["kind"] == report.SCAN_BEGAN:  # a later scan replaces an earlier one of the same dataset
                self._by_length[line.get(report.LENGTH)] = set()
            elif line.get("samples"):
                self._by_length.setdefault(line.get(report.LENGTH), set()).update(map(_key, line["samples"]))

    def among(self, length: int | None) -> set[Any]:
        """`length` is None for a stream."""
        stated = sorted(each for each in self._by_length if each is not None)
        if stated and length not in self._by_length:
            has = "is a stream" if length is None else f"has {length:,}"
            made_for = " and ".join(f"{each:,}" for each in stated)
            raise ConfigError(f"without: {self._name!r} was made for a dataset of {made_for} rows, and this one {has}.")
        return self._by_length.get(length if stated else None, set())

    def kept(self, length: int, indices: Sequence[Any]) -> list[int]:
        """The places in `indices` to keep, where those point into a dataset of `length` rows."""
        rows = self.among(length)
        for row in rows:
            if not isinstance(row, int) or not 0 <= row < length:
                raise ConfigError(f"without: {row!r} is no index into a dataset of {length:,} rows.")
        return [place for place, index in enumerate(indices) if index not in rows]

    def subset(self, loaders: Loaders, dataset: Any) -> Any:
        """The framework's own, which knows each row by its index under any subsets."""
        subset: Any = loaders.subset
        indices = [datasets.under_subsets(loaders, dataset, place) for place in range(len(dataset))]
        places = self.kept(datasets.whole_length(loaders, dataset) or 0, indices)
        if not isinstance(dataset, subset):
            return subset(dataset, places)
        rest = copy.copy(dataset)
        rest.indices = [operator.index(dataset.indices[place]) for place in places]
        return rest


class RestOfStream:
    """A base for each framework's stream less some positions."""

    def __init__(self, dataset: Any, rows: set[Any]) -> None:
        self.dataset, self._rows = dataset, rows

    def is_split_among_workers(self) -> bool:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        if self._rows and self.is_split_among_workers():
            raise ConfigError("without: a row of a stream is its position, so read the stream with one worker at most.")
        return (sample for position, sample in enumerate(self.dataset) if position not in self._rows)


def _key(row: Any) -> Any:
    """A sampler's key may have several parts, which JSON keeps as a list."""
    return row if isinstance(row, str) else tuple(row) if isinstance(row, (list, tuple)) else operator.index(row)
