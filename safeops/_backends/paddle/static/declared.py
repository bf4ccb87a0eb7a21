"""`safeops.checked` on a function that becomes a part of a program."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import paddle
from paddle.jit.dy2static import program_translator

from safeops._backends.paddle.static import ir, notes
from safeops._core import patching
from safeops._core.runtime import declared as core
from safeops._core.runtime import decoration
from safeops._core.runtime.declared import Arguments, Declared


def _note(declared: Declared, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    if not notes.are_taken():
        decoration.say_unchecked(declared.guard, "only the programs of Paddle 3 can hold them")
        return args, kwargs
    given, is_saved = declared.arguments(args, kwargs), declared.is_saved_behind and core.in_custom_forward()
    guard = declared.at_once if is_saved or declared.writes() else declared.guard
    named = notes.referenced({name: given.get(name) for name in declared.used})
    notes.begin(call=notes.NotedCall(guard, (), named), lines=ir.current_lines())
    return args, kwargs


def _own(function: Any) -> Declared | None:
    """The declaration, if this is its wrapper and not another around that."""
    declared = decoration.declared(function)
    return declared if declared is not None and declared.function is getattr(function, "__wrapped__", None) else None


def _around(declared: Declared, converted: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        if not paddle.in_dynamic_mode():
            _note(declared, args, kwargs)
        return converted(*args, **kwargs)

    return checked


def _converted(original: Callable[..., Any], cache: Any, function: Any) -> Any:
    """Paddle compiles a function from its source, which would leave out our wrapper."""
    declared = _own(function)
    if declared is None:
        return original(cache, function)
    inner = cache.convert_with_cache(declared.function)
    if inspect.ismethod(declared.function):
        inner = functools.partial(inner, declared.function.__self__)
    return _around(declared, inner)


def _called(original: Callable[..., Any], function: Any) -> Any:
    """The same for a function or method that compiled code calls."""
    declared = _own(function)
    if declared is None:
        return original(function)
    inner = declared.function  # `Call` converts a function only if its module has it, and that now has our wrapper
    is_written_out = inspect.isfunction(inner) and inner.__name__ != "<lambda>"
    checked = _around(declared, program_translator.convert_to_static(inner) if is_written_out else original(inner))
    return functools.partial(checked, function.__self__) if inspect.ismethod(function) else checked


def install() -> None:
    core.traced_screens["paddle"] = _note
    if ir.IS_SUPPORTED:
        patching.wrap(program_translator.FunctionCache, "convert_with_cache", _converted)
        patching.wrap(paddle.jit.dy2static, "Call", _called)
