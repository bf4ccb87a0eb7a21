"""Put guards on MindSpore's eager calls. Its compiler looks through these wrappers to the original source."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any, Callable, Optional

from mindspore import Tensor, ops

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.adapter import BACKEND, device_types
from safeops._backends.mindspore.remedies import host
from safeops._core import classes
from safeops._core.checks.guards import Guard, Launch
from safeops._core.runtime import pipeline, programs
from safeops._core.runtime.installation import attempt

Wrap = Callable[[Launch], Launch]
Binding = tuple[Guard, Optional[Callable[..., bool]]]
"""A guard, and the condition on which it applies."""

# What has been guarded, so that compiled code can get the same guards.
_primitives: dict[type, Guard] = {}
methods: dict[str, Binding] = {}
functions: dict[Any, Binding] = {}  # by the wrapper


def guard_of_primitive(kind: type) -> Guard | None:
    return next((_primitives[base] for base in kind.__mro__ if base in _primitives), None)


def guard_of_function(callee: Any) -> Binding | None:
    """For a class, that of its constructor."""
    function = callee.__init__ if inspect.isclass(callee) else callee
    return functions.get(function) if inspect.isfunction(function) else None


def patch(owner: Any, name: str, wrap: Wrap) -> None:
    """Replace a function or method by `wrap(original)`, around whatever another library put there."""
    original = current = getattr(owner, name)
    if inspect.isclass(owner) and name not in vars(owner):

        def original(self: Any, *args: Any, **kwargs: Any) -> Any:  # a later patch on the base class still counts
            return getattr(super(owner, self), name)(*args, **kwargs)

    wrapper = functools.wraps(current)(wrap(original))
    if inspect.ismodule(owner):  # where pickle will find it
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    setattr(owner, name, wrapper)


def say_unchecked(capture_mode: str) -> None:
    if programs.policy_in_force() is not None:
        what = f'code that jit captures with capture_mode="{capture_mode}"'
        programs.say_unchecked(BACKEND.name, what, 'only the mode "ast" lets safeops put them in')


def call(guard: Guard, launch: Launch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if internals.is_recording():
        say_unchecked("trace")
        return launch(*args, **kwargs)
    return pipeline.run(BACKEND, guard, device_types(), launch, args, kwargs)


def guarding(guard: Guard, applies: Callable[..., bool] | None = None) -> Wrap:
    """For `patch`. A call that `applies` turns down is left to the guards on the primitives inside it."""

    def wrap(original: Launch) -> Launch:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if applies is not None and not applies(*args, **kwargs):
                return original(*args, **kwargs)
            return call(guard, original, args, kwargs)

        return guarded

    return wrap


def _guarding_primitive(guard: Guard) -> Wrap:
    def wrap(original: Launch) -> Launch:
        def launch(primitive: Any, *args: Any, **kwargs: Any) -> Any:
            return original(host.pinned(primitive) if host.thread.active else primitive, *args, **kwargs)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            if host.thread.active and guard.host is not None:
                return guard.host(*args, **kwargs)
            return call(guard, launch, args, kwargs)

        return guarded

    return wrap


@functools.cache
def primitives() -> dict[str, list[type]]:
    """MindSpore's primitive classes by name. Some names have both an old and a generated class."""
    found: dict[str, list[type]] = {}
    for subclass in classes.family(ops.Primitive):
        if subclass.__module__.startswith("mindspore.ops."):
            found.setdefault(subclass.__name__, []).append(subclass)
    return found


def guard_primitives(table: Mapping[str, Guard]) -> None:
    """Guard those of the named primitives that this release has. Their bindings list the primitive first.

    Functions, `mint` and most tensor methods end in a primitive's `__call__`, so early imports of them count too.
    """
    for names, guard in table.items():
        for primitive in (found for name in names.split() for found in primitives().get(name, ())):
            with attempt("mindspore", [guard.op]):
                patch(primitive, "__call__", _guarding_primitive(guard))
                _primitives[primitive] = guard


def guard_methods(table: Mapping[str, Guard], applies: Callable[..., bool] | None = None) -> None:
    """Guard those of the named tensor methods that this release writes in C++, where no Python primitive is called."""
    for names, guard in table.items():
        for name in names.split():
            if hasattr(Tensor.__base__, name):
                with attempt("mindspore", [guard.op]):
                    patch(Tensor, name, guarding(guard, applies))
                    methods[name] = guard, applies


def guard_functions(table: Mapping[str, Guard], applies: Callable[..., bool] | None = None) -> None:
    """Guard those that this release has, named `module:function` or `module:Class.method` under `mindspore`."""
    for paths, guard in table.items():
        for module, _, path in (each.partition(":") for each in paths.split()):
            holder, _, name = path.rpartition(".")
            owner = sys.modules.get(f"mindspore.{module}")
            owner = getattr(owner, holder, None) if holder else owner
            if owner is not None and hasattr(owner, name):
                with attempt("mindspore", [guard.op]):
                    patch(owner, name, guarding(guard, applies))
                    functions[getattr(owner, name)] = guard, applies
