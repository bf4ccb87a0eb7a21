"""A wrapper of one of torch's built-in functions, which the rest of torch takes for the original."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import types
from typing import Any, Callable

from safeops._backends.torch import internals


class Wrapper:
    """It equals the original, so that tables of functions, as `__torch_function__` keeps them, still match.

    A plain function would not, and wrapt's proxies neither pickle nor copy.
    """

    __name__: str
    __wrapped__: Callable[..., Any]
    _call: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __deepcopy__(self, memo: Any) -> Wrapper:
        return self

    def __reduce__(self) -> Any:
        """By torch's own name, so that a checkpoint loads without safeops."""
        with contextlib.suppress(KeyError, AttributeError):
            if operator.attrgetter(self._path)(sys.modules[self.__module__]) is self:
                return self._path
        return self.__wrapped__.__reduce__()  # another library has since taken the name


class _Method(Wrapper):
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def replace(owner: Any, name: str, make: Callable[[Wrapper], Callable[..., Any]], op: str | None = None) -> None:
    """Send calls of `owner.name` to `make(wrapper)`. TorchScript will compile them as the op `op`."""
    original, is_method = getattr(owner, name), isinstance(owner, type)
    wrapper: Any = functools.update_wrapper(_Method() if is_method else Wrapper(), original, updated=())
    wrapper._path = f"{owner.__name__}.{name}" if is_method else name
    wrapper._call = make(wrapper)
    if is_method:
        wrapper.__module__ = owner.__module__
    else:
        internals.register_builtin(wrapper, op)  # first: if it fails, nothing has been replaced
        if owner.__name__ in sys.modules:
            wrapper.__module__ = owner.__name__
        if getattr(original, "__module__", "") is None:  # or else fx seeks it by identity, under the name we take
            original.__module__ = owner.__name__
    setattr(owner, name, wrapper)
