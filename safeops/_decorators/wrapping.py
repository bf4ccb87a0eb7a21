"""Wrap a function, class or callable object so that it keeps its signature and still pickles."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from contextlib import AbstractContextManager
from typing import Any, Callable

from safeops import _backends
from safeops._core.errors import ConfigError

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
# Where a layer does its work: torch and Paddle, then MindSpore.
_LAYER_METHODS = ("forward", "construct")


def wrap(target: Any, decorator: Decorator) -> Any:
    """Apply `decorator`, which must pickle, to the function that does the work of `target`."""
    if isinstance(target, (staticmethod, classmethod)):
        return type(target)(decorator(target.__func__))
    if not callable(target):
        raise ConfigError(f"safeops can decorate a function, a class or a callable object, not {target!r}.")
    method = next((name for name in _LAYER_METHODS if callable(getattr(target, name, None))), None)
    if inspect.isclass(target):
        if method is None and not any("__call__" in vars(base) for base in target.__mro__):
            raise ConfigError(f"{target.__name__} has no forward, construct or __call__ for safeops to wrap.")
        method = method or "__call__"
        setattr(target, method, wrap_method(inspect.getattr_static(target, method), decorator))
        return target
    if method is not None and not inspect.isroutine(target):  # a layer stays a layer, with its parameters
        setattr(target, method, _Wrapped(_BoundMethod(target, method), decorator))
        return target
    if type(target) is types.FunctionType and _find(target) is not target:
        return decorator(target)  # under `@`, where the wrapper takes the name that pickle will look up
    return _Wrapped(target, decorator)


def worker(target: Any) -> Any:
    """The function that `wrap` would decorate."""
    if isinstance(target, (staticmethod, classmethod)):
        return target.__func__
    names = () if inspect.isroutine(target) else _LAYER_METHODS + ("__call__",) * inspect.isclass(target)
    return next((getattr(target, name) for name in names if callable(getattr(target, name, None))), target)


def wrap_method(method: Any, decorator: Decorator) -> Any:
    return wrap(method, decorator) if isinstance(method, (staticmethod, classmethod)) else decorator(method)


def _find(function: Any) -> Any:
    found: Any = sys.modules.get(getattr(function, "__module__", None) or "")
    for name in getattr(function, "__qualname__", "<none>").split("."):
        found = getattr(found, name, None)
    return found


class _BoundMethod:
    """A layer's method as its class defines it, even once an attribute of the instance hides it."""

    def __init__(self, layer: Any, name: str) -> None:
        self.layer, self.name = layer, name
        self.hidden = vars(layer).get(name)

    def resolve(self) -> Any:
        method = self.hidden or types.MethodType(getattr(type(self.layer), self.name), self.layer)
        inner = _backends.inner_layer(self.layer)
        if inner is None or isinstance(method, _Wrapped):
            return method
        # This one takes `*args`. The inner layer's method has the names, and the layer its `ignore_index`.
        return functools.update_wrapper(functools.partial(method), _BoundMethod(inner, self.name).resolve(), updated=())


class _Wrapped:
    """A wrapper for something that keeps its own name, so pickle must store the pair instead."""

    def __init__(self, target: Any, decorator: Decorator) -> None:
        function = target.resolve() if isinstance(target, _BoundMethod) else target
        functools.update_wrapper(self, function, updated=())
        self._recipe = (target, decorator)
        self._call = decorator(function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """MindSpore compiles only what passes for a function or a method; it would call anything else as it is."""
        if "mindspore" not in sys.modules or "_recipe" not in vars(self):
            return _Wrapped
        return types.MethodType if isinstance(self._recipe[0], _BoundMethod) else types.FunctionType

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        binds = instance is not None and inspect.isfunction(self._recipe[0])
        return types.MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        if name in ("__wrapped__", "_call"):
            raise AttributeError(name)
        return getattr(self._call if hasattr(self._call, name) else self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return self.__qualname__ if _find(self) is self else (_Wrapped, self._recipe)


def called(function: Any) -> Any:
    return function._call if type(function) is _Wrapped else function


def runs_later(function: Callable[..., Any]) -> bool:
    """Whether its body runs after the call has returned."""
    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    return any(is_kind(function) for is_kind in kinds)


def within(function: Callable[..., Any], scope: Callable[[], AbstractContextManager[Any]]) -> Callable[..., Any]:
    """`function` inside `scope()`, for one that `runs_later`."""
    if inspect.iscoroutinefunction(function):

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with scope():
                return await function(*args, **kwargs)

        return coroutine

    def generator(*args: Any, **kwargs: Any) -> Any:
        body = function(*args, **kwargs)
        resume, value = body.send, None
        while True:
            with scope():  # for each step, so that the scope never covers the consumer's code
                try:
                    item = resume(value)
                except StopIteration as stop:
                    return stop.value
            try:
                resume, value = body.send, (yield item)
            except BaseException as error:
                resume, value = body.throw, error

    async def stream(*args: Any, **kwargs: Any) -> Any:
        body = function(*args, **kwargs)
        resume, value = body.asend, None
        while True:
            with scope():
                try:
                    item = await resume(value)
                except StopAsyncIteration:
                    return
            try:
                resume, value = body.asend, (yield item)
            except BaseException as error:
                resume, value = body.athrow, error

    return stream if inspect.isasyncgenfunction(function) else generator
