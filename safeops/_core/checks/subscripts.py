"""Which dimension each index in `t[a, ..., b]` selects along, and so which range it must keep."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable

from safeops._core.checks import rules

Placed = tuple[int, int, Any]
"""An item's position in the subscript, the first dimension that it selects along, and the item."""


def placed(items: Sequence[Any], dims: int, width: Callable[[Any], int]) -> Iterator[Placed]:
    """Each item that selects along a dimension. `width` says along how many: a mask spans several."""
    widths = [0 if item is None or item is ... or isinstance(item, bool) else width(item) for item in items]
    dim = 0
    for position, (item, span) in enumerate(zip(items, widths)):
        if span:
            yield position, dim, item
        dim += dims - sum(widths) if item is ... else span


def bounds(
    shape: Sequence[int], indices: Iterable[Placed], *, negative: bool = True, surely: Callable[[Any], bool] = bool
) -> list[rules.Bound]:
    """The ranges of a subscript's integer indices; none if it reads and writes nothing. `surely` is a backend's."""
    found = []
    for position, dim, index in indices:
        # An empty index broadcasts the others away.
        if surely(math.prod(index.shape) == 0) or (surely(math.prod(shape) == 0) and not surely(shape[dim] == 0)):
            return []
        found.append(rules.index(index, f"indices[{position}]", shape[dim], negative=negative, dim=dim))
    return found
