"""What a dataset says of one of its samples, without loading it."""

from __future__ import annotations

import bisect
import operator
import os
from typing import Any, NamedTuple

from safeops._core.samples.batches import Feed
from safeops._core.terminal import inert

_LONGEST_TEXT = 300
# Ultralytics has the first. The frameworks' folders of images have the second, of paths or of (path, class).
_PATH_LISTS = ("im_files", "samples")


class Sample(NamedTuple):
    key: int | str  # its index in the dataset under any subsets
    path: str | None = None
    classes: Any = None  # as its annotation has them, if the dataset may mix other samples into it


def look_up(feed: Feed, index: Any) -> Sample | None:
    """None if the index is a subset's, and that is gone."""
    dataset = feed.dataset and feed.dataset()
    if dataset is None:
        return None if feed.is_subset else Sample(index)
    dataset, index = _under_subsets(feed, dataset, index)
    place = index
    while isinstance(place, int) and (ends := _attribute(dataset, "cumulative_sizes")):
        part = bisect.bisect_right(ends, place)
        dataset, place = _under_subsets(feed, dataset.datasets[part], place - (ends[part - 1] if part else 0))
    path = next(filter(None, (_path(_entry(dataset, name, place)) for name in _PATH_LISTS)), None)
    annotation = _entry(dataset, "labels", place) if _attribute(dataset, "im_files") else None
    return Sample(index, path, annotation.get("cls") if isinstance(annotation, dict) else None)


def _under_subsets(feed: Feed, dataset: Any, index: Any) -> tuple[Any, Any]:
    subset: Any = feed.loaders.subset
    while isinstance(dataset, subset):
        dataset, index = dataset.dataset, dataset.indices[index]
    return dataset, index if isinstance(index, str) else operator.index(index)


def _attribute(dataset: Any, name: str) -> list[Any] | None:
    found = getattr(dataset, "__dict__", {}).get(name)
    return found if isinstance(found, list) else None


def _entry(dataset: Any, name: str, index: Any) -> Any:
    entries = _attribute(dataset, name)
    fits = entries is not None and isinstance(index, int) and 0 <= index < len(entries) == len(dataset)
    return entries[index] if entries and fits else None


def _path(entry: Any) -> str | None:
    path = entry[0] if isinstance(entry, tuple) and entry else entry
    if not isinstance(path, (str, os.PathLike)) or not os.path.isfile(path):  # `samples` may hold sentences
        return None
    return shown(os.fsdecode(path))


def shown(text: str) -> str:
    """Inert, and short."""
    return inert(text if len(text) <= _LONGEST_TEXT else f"...{text[-_LONGEST_TEXT:]}")
