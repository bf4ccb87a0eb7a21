"""The arrays in a batch, each with the path that leads to it."""

from __future__ import annotations

import collections
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from safeops._causes.rows.loaders import Loaders

_MOST_PARTS = 4096
_MOST_DEPTH = 8
_MOST_COPIED = 256 * 2**10  # bytes, of one batch
_MOST_COPIES = 32
_CHARGE = 512  # bytes, for a copy's own objects


class Hop(NamedTuple):
    """One step on the way from a batch to one of its arrays."""

    key: int | str
    text: str  # as in `['labels']` or `.labels`
    per_sample: bool = False  # a position in a list that may have one item for each sample


Path = tuple[Hop, ...]


class Field(NamedTuple):
    path: Path
    values: Any
    dtype: str

    @property
    def name(self) -> str:
        return "batch" + "".join(hop.text for hop in self.path)

    @property
    def key(self) -> str:
        """The innermost name on its path."""
        return next((hop.key for hop in reversed(self.path) if isinstance(hop.key, str)), "")

    def is_like(self, other: Field) -> bool:
        """Whether they are the same field of two batches, or of two samples, as `targets[0]` and `targets[1]` are."""
        if len(self.path) != len(other.path) or not all(
            ours.key == theirs.key or (ours.per_sample and theirs.per_sample)
            for ours, theirs in zip(self.path, other.path)
        ):
            return False
        return self.name == other.name or (self.dtype, self.values.ndim) == (other.dtype, other.values.ndim)


class Contents(NamedTuple):
    fields: list[Field]
    whole: bool  # `fields` has all the numbers in the batch


def _dtype(value: Any) -> str:
    return str(value.dtype).rpartition(".")[2].lower()


def read(loaders: Loaders, batch: Any, rows: int | None) -> Contents:
    """After a fault: this runs the batch's own code. `rows` counts its samples, if a list may have one for each."""
    backend, found, whole = loaders.backend, [], True
    waiting: collections.deque[tuple[Path, Any]] = collections.deque([((), batch)])
    for _ in range(_MOST_PARTS):
        if not waiting:
            break
        path, value = waiting.popleft()
        if isinstance(value, (list, tuple)) and value and type(value[0]) in (int, float):
            value = np.array(value) if len(set(map(type, value))) == 1 else value
        if backend.is_tensor(value) and backend.has_values(value):
            found.append(Field(path, backend.to_numpy(value), _dtype(value)))
        elif isinstance(value, (np.ndarray, numbers.Real)) and (array := np.asarray(value)).dtype.kind in "biuf":
            found.append(Field(path, array, _dtype(array)))
        elif value is not None and not isinstance(value, (str, bytes)):
            parts = [] if len(path) >= _MOST_DEPTH or backend.is_tensor(value) else list(_parts(value, rows))
            waiting += [((*path, hop), part) for hop, part in parts]
            whole &= len(path) < _MOST_DEPTH and isinstance(value, (list, tuple, Mapping))
    return Contents(found, whole and not waiting)


def _parts(value: Any, rows: int | None) -> Iterable[tuple[Hop, Any]]:
    if isinstance(value, (list, tuple)):
        is_text = bool(value) and all(isinstance(item, str) for item in value)
        return () if is_text else ((Hop(at, f"[{at}]", len(value) == rows), item) for at, item in enumerate(value))
    if not isinstance(value, Mapping) and callable(getattr(type(value), "to_dict", None)):  # as PyG's graphs have
        value = value.to_dict()
    if isinstance(value, Mapping):
        return ((Hop(str(key), f"[{key!r}]"), item) for key, item in value.items())
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return ((Hop(name, f".{name}"), getattr(value, name, None)) for name in names if not name.startswith("_"))


def small_copies(loaders: Loaders, batch: Any) -> tuple[list[Field], int]:
    """For a stream, which cannot be read twice: copies of the small tensors of a batch, and their size in bytes.

    This runs while nothing is wrong, so it opens only the built-in containers, which run no code of the user's.
    """
    copies: list[Field] = []
    size = 0
    waiting: collections.deque[tuple[Path, Any]] = collections.deque([((), batch)])
    for _ in range(_MOST_COPIES):
        if not waiting:
            break
        path, value = waiting.popleft()
        if any(base is collections.UserDict for base in type(value).__mro__):  # as Hugging Face's batches are
            value = object.__getattribute__(value, "__dict__").get("data")
        kind = type(value)
        if kind is loaders.tensor and (copy := loaders.copy(value, _MOST_COPIED - size)) is not None:
            copies.append(Field(path, copy, _dtype(value)))
            size += math.prod(value.shape) * value.element_size() + _CHARGE
        elif kind is dict or kind is list or kind is tuple:
            for _, (key, item) in zip(range(_MOST_COPIES), value.items() if kind is dict else enumerate(value)):
                if type(key) is str or type(key) is int:
                    waiting.append(((*path, Hop(key, f"[{key!r}]")), item))
    return copies, size


def differing(first: Contents, second: Contents) -> set[str]:
    """The names of the fields that are not the same in two loads of one batch."""
    ours, theirs = ({field.name: field.values for field in contents.fields} for contents in (first, second))
    same = {name for name in ours if name in theirs and np.array_equal(ours[name], theirs[name], equal_nan=True)}
    return {*ours, *theirs} - same
