"""Find the classes that override what a patch puts on their base."""

from __future__ import annotations

from typing import Any


def family(base: type) -> list[Any]:
    """`base` and every class that derives from it so far, each once."""
    children: list[type] = base.__subclasses__()
    return list(dict.fromkeys([base, *(member for child in children for member in family(child))]))
