"""Search the objects of the process, but for those that `gc.freeze` hides. It is too slow for a clean step."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from itertools import chain, compress, repeat, starmap
from typing import Any, Callable


def instances(kind: type) -> list[Any]:
    return _search(lambda objects: map(issubclass, map(type, objects), repeat(kind)))


def at(address: int) -> Any:
    """The object with this `id`, or None."""
    return next(iter(_search(lambda objects: map(address.__eq__, map(id, objects)))), None)


def _search(matches: Callable[[list[Any]], Iterator[bool]]) -> list[Any]:
    """A thread that finishes building a tuple while we hold it gets a SystemError.

    So the three stages are lazy, and run in one call into C, during which no other thread does.
    """
    objects: list[Any] = []
    fill = map(objects.extend, starmap(gc.get_objects, [()]))
    let_go = starmap(objects.clear, [()])
    return list(chain(fill, compress(objects, matches(objects)), let_go))[1:-1]
