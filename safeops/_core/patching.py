"""Wrap a framework's function or method in a plain function, which copies and pickles as the original did."""

from __future__ import annotations

import ctypes
import functools
import gc
import inspect
import operator
from types import MethodType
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
    try:
        setattr(owner, name, wrapped)
    except TypeError:
        _set_on_built_in(owner, name, wrapped)


def _set_on_built_in(owner: type, name: str, value: Any) -> None:
    """A class that is written in C refuses `setattr`. Its namespace is the dict behind its read-only view."""
    (namespace,) = gc.get_referents(vars(owner))
    namespace[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


class Interposed:
    """A wrapped method of a class that may be the user's. It pickles as the method alone.

    cloudpickle copies a script's classes whole, and the copy must not need safeops.
    """

    __slots__ = ("__dict__", "__weakref__", "_original", "_wrapper")  # so that `functools.wraps` copies neither

    def __init__(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._wrapper = original, wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        return operator.getitem, ((self._original,), 0)
