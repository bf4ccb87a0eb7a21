"""Which row of a batch, and so which sample, each value of a field belongs to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from safeops._core.samples.batches import Batch, Field, Path

if TYPE_CHECKING:
    from numpy.typing import NDArray

_OWNERS = "batch_idx"  # Ultralytics joins the labels of a batch, and gives the row of each under this key
_ENOUGH_BATCHES = 3


def holding(batch: Batch, field: Field, marked: NDArray[Any], others: Sequence[Batch]) -> list[int] | None:
    """The rows that hold the marked values, or None if that is in doubt. `others` are the same loader's batches."""
    import numpy as np

    collation, count = batch.feed.collation, _count(batch)
    if count == 1 and batch.indices is not None:
        return [0]
    firsts = np.unique(np.nonzero(marked)[0]).tolist() if marked.ndim else None
    leads = bool(field.shape) and count in (None, field.shape[0])
    if not collation.custom:
        return firsts if leads else None
    if collation.reorders and batch.indices is not None:
        return None
    owners = next((other for other in batch.fields if other.path == (*field.path[:-1], _OWNERS)), None)
    if owners is not None and _is_by_object(field, owners):
        values = batch.read(owners)
        rows = [] if values is None else sorted({int(row) for row in values.reshape(-1)[firsts]})
        return rows if rows and rows[0] >= 0 and (count is None or rows[-1] < count) else None
    listed = _places_in_lists(batch, field.path, count)
    if listed:
        stacked = all(other.shape[:1] == (count,) for other in batch.fields)
        return listed[:1] if len(set(listed)) == 1 and (not stacked or firsts == listed[:1]) else None
    if not leads or (collation.transposes and field.shape[1:2] == (count,) and _always(others, field, 1)):
        return None
    is_steady = _always(others, field, 0) and (len(others) >= _ENOUGH_BATCHES or not collation.joins)
    return firsts if is_steady or count is None else None


def _count(batch: Batch) -> int | None:
    return None if batch.indices is None else len(batch.indices)


def _is_by_object(field: Field, owners: Field) -> bool:
    return 0 < len(field.shape) < 3 and field.shape[:1] == owners.shape[:1]  # an image has more dimensions


def _always(batches: Sequence[Batch], field: Field, dim: int) -> bool:
    """Whether that dimension has had the batch's size every time, which chance would hardly give."""
    fields = ((batch, other) for batch in batches for other in batch.fields if other.path == field.path)
    return all(other.shape[dim : dim + 1] == (_count(batch),) for batch, other in fields if batch.indices)


def _places_in_lists(batch: Batch, path: Path, count: int | None) -> list[int]:
    """The path's place in each list that has one item for each sample, all of one form."""
    places = []
    for depth, key in enumerate(path):
        if isinstance(key, int) and key >= 0:
            forms: dict[Any, set[Any]] = {}
            for other in batch.fields:
                if other.path[:depth] == path[:depth]:
                    form = (family(other.path[depth + 1 :], True), len(other.shape))
                    forms.setdefault(other.path[depth], set()).add(form)
            if len(forms) == count and all(form == forms[key] for form in forms.values()):
                places.append(key)
    return places


def family(path: Path, custom: bool) -> Path:
    """The same for `targets[0]['labels']` and `targets[1]['labels']`."""
    return tuple(None if custom and isinstance(key, int) and key >= 0 else key for key in path)
