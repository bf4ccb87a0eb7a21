"""What a dataset can tell of one of its rows, after a fault: its index under any subsets, and its file."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

import numpy as np

from safeops._causes.rows.loaders import Loaders, Source
from safeops._causes.rows.reloading import Reloader
from safeops._core.checks.violations import Violation
from safeops._core.terminal import inert

# The frameworks' folders of images have the first, of paths or of (path, class).
_PATH_LISTS = ("samples", "im_files")
_MOST_NESTED = 256
_LONGEST_TEXT = 300
_LOADS_OF_A_CLASS = 16


class Sample(NamedTuple):
    key: Any  # its index in the dataset under any subsets
    path: str | None = None

    def __str__(self) -> str:
        return f"dataset[{shown(repr(self.key))}]{f' ({shown(self.path)})' if self.path else ''}"


def shown(text: str) -> str:
    """Inert, and short."""
    return inert(text if len(text) <= _LONGEST_TEXT else f"...{text[-_LONGEST_TEXT:]}")


def whole_length(loaders: Loaders, dataset: Any) -> int | None:
    """That of the dataset under any subsets."""
    subset: Any = loaders.subset
    while isinstance(dataset, subset):
        dataset = dataset.dataset
    return len(dataset) if hasattr(dataset, "__len__") else None


def under_subsets(loaders: Loaders, dataset: Any, key: Any) -> Any:
    subset: Any = loaders.subset
    while isinstance(dataset, subset):
        dataset, key = dataset.dataset, dataset.indices[key]
    return operator.index(key) if hasattr(key, "__index__") else key


def spread(source: Source, like: Sequence[Any], count: int) -> list[int]:
    """Indices from all over the dataset, if its keys are numbers."""
    size = len(source.dataset) if type(like[0]) is int and hasattr(source.dataset, "__len__") else 0
    return sorted({number * size // count for number in range(count if size else 0)})


def sample(reloader: Reloader, key: Any, load: Callable[[Any], Any]) -> Sample:
    """A row's file is the entry that the dataset takes from its list of files to load it, if it takes just one."""
    dataset, paths = reloader.source.dataset, set[str]()
    places = ((attributes, name, attributes.get(name)) for attributes in _nested(dataset) for name in _PATH_LISTS)
    lists: list[Any] = [place for place in places if type(place[2]) is list and place[2] and _path(place[2][0])]
    with contextlib.ExitStack() as stack:
        for attributes, name, entries in lists:
            stack.callback(attributes.__setitem__, name, entries)
            attributes[name] = _Watched(entries, paths)
        if lists:
            load(key)
    is_sure = len(paths) == 1 and os.path.isfile(min(paths))  # `samples` may hold sentences
    return Sample(under_subsets(reloader.loaders, dataset, key), min(paths) if is_sure else None)


class _Watched(list):  # type: ignore[type-arg]
    def __init__(self, entries: list[Any], paths: set[str]) -> None:
        super().__init__(entries)
        self._paths = paths

    def __getitem__(self, index: Any) -> Any:
        entry = super().__getitem__(index)
        self._paths.add(_path(entry) or "")
        return entry


def _nested(dataset: Any) -> Iterator[dict[str, Any]]:
    """The attributes of a dataset, and of those that it wraps or joins."""
    found = [dataset]
    for each in found:
        attributes = getattr(each, "__dict__", {})
        joined = attributes.get("datasets")
        inner = [attributes.get("dataset"), *(joined if isinstance(joined, (list, tuple)) else ())]
        found += [part for part in inner if part is not None and len(found) < _MOST_NESTED]
        yield attributes


def _path(entry: Any) -> str | None:
    path = entry[0] if isinstance(entry, (tuple, list)) and entry else entry
    return os.fsdecode(path) if isinstance(path, (str, os.PathLike)) else None


def _is_ultralytics(dataset: Any) -> bool:
    loads = getattr(type(dataset), "__getitem__", None)
    return getattr(loads, "__module__", "").startswith("ultralytics.") and hasattr(dataset, "im_files")


def of_rare_classes(dataset: Any) -> list[int]:
    """The rows of an Ultralytics dataset to load again, since a random crop may cut a class out of every sample."""
    holders: dict[float, list[int]] = {}
    for row, label in enumerate(dataset.labels if _is_ultralytics(dataset) and dataset.augment else ()):
        for value in np.unique(label["cls"]).tolist():
            holders.setdefault(value, []).append(row)
    return [rows[load % len(rows)] for rows in holders.values() for load in range(len(rows), _LOADS_OF_A_CLASS)]


def annotated(dataset: Any, violation: Violation) -> list[Sample]:
    """The rows of an Ultralytics dataset whose annotations have the refused class.

    Its mosaics mix several images into each sample, so loading a row alone proves nothing, but the annotations do.
    """
    if not _is_ultralytics(dataset):
        return []
    rule, classes = violation.rule, (getattr(dataset, "data", None) or {}).get("nc")
    if rule.kind not in ("label", "float_label") and not (rule.kind == "index" and rule.high == classes):
        return []
    holders = (row for row, label in enumerate(dataset.labels) if np.equal(label["cls"], violation.value).any())
    return [Sample(row, dataset.labels[row]["im_file"]) for row in holders]
