"""Walk the lists, tuples and dicts in which tensors are passed."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Iterator
from typing import Any, Callable


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each item that is not a container, with the expression that reaches it, such as `batch['cls']`.

    Only what a mapping has stored counts. One that makes its values on demand may draw random numbers to do so.
    """
    if isinstance(value, (list, tuple)):
        for position, item in enumerate(value):
            yield from leaves(item, f"{name}[{position}]")
    elif isinstance(value, (dict, UserDict)):
        for key, item in dict.items(value if isinstance(value, dict) else value.data):
            yield from leaves(item, f"{name}[{key!r}]")
    else:
        yield name, value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to each leaf. Subclasses of the containers count as leaves."""
    container = type(value)
    if container is list or container is tuple:
        return container([mapped(function, item) for item in value])
    if container is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value)
