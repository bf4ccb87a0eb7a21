"""Wrap a framework's function or method in a plain function, which copies and pickles as the original did."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Send each call of `owner.name` to `wrapper(original, *args, **kwargs)`. A method's `self` is among the args."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    # Where pickle will look for it.
    if inspect.isclass(owner):
        wrapped.__module__, wrapped.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    else:
        wrapped.__module__, wrapped.__qualname__ = owner.__name__, name
    setattr(owner, name, wrapped)
