"""`checked`, which ties a declaration to a function, a Triton kernel or a torch op."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any, Callable, TypeVar

from safeops import _backends
from safeops._core import catalog, settings
from safeops._core.checks.parameters import Declaration, ParameterCheck
from safeops._core.errors import ConfigError
from safeops._core.runtime import declared as core
from safeops._core.runtime import decoration
from safeops._core.runtime.declared import Arguments, Declared
from safeops._core.runtime.state import state
from safeops._decorators import wrapping, writes

_Target = TypeVar("_Target")
_Parameter = inspect.Parameter
_TO_SCRIPT = "__prepare_scriptable__"


def checked(**rules: ParameterCheck | Sequence[ParameterCheck]) -> Callable[[_Target], _Target]:
    """Declare what is valid input for a function, a `torch.library` op or a Triton kernel.

    Each keyword names a parameter, and its value comes from `safeops.checks`. The checks are in force wherever a
    built-in guard is: after `enable`, or inside `guard` or `safe_loss`.
    """
    if not rules:
        raise ConfigError('checked needs a rule for at least one parameter, such as ids=checks.index("table").')
    checks = []
    for name, rule in rules.items():
        several = isinstance(rule, (list, tuple)) and not isinstance(rule, ParameterCheck) and rule
        for check in several or [rule]:
            if not isinstance(check, ParameterCheck):
                raise ConfigError(
                    f"checked: {name} must be what checks.index(), checks.offsets() or checks.within() returns, "
                    f"got a {type(check).__name__}."
                )
            checks.append(check._replace(argument=name))
    return functools.partial(declare, Declaration(tuple(checks)))


def declare(declaration: Declaration, target: Any) -> Any:
    """Returns what takes the place of `target`. An op or a kernel stays the same object."""
    is_off = settings.switched_off()
    if "torch" in sys.modules and (isinstance(target, str) or type(target).__module__.startswith("torch._")):
        ops = importlib.import_module("safeops._backends.torch.intercept.declared")
        if ops.declare(declaration, target, install=not is_off):
            return target
    if writes.is_kernel(target):
        _declare_kernel(declaration, target, install=not is_off)
        return target
    if is_off and callable(wrapping.worker(target)):
        _bound(declaration, wrapping.worker(target))  # a wrong declaration is refused all the same
        return target
    return wrapping.wrap(target, functools.partial(decorate, declaration))


def _bound(declaration: Declaration, code: Any) -> Declared:
    function = writes.source_function(code) if writes.is_kernel(code) else code
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in that does not say
        found = {}.values()
    name = str(getattr(function, "__qualname__", type(function).__name__)).rpartition("<locals>.")[2]
    declared = Declared(
        declaration,
        name,
        declaration.parameters or [each.name for each in found if each.kind <= _Parameter.POSITIONAL_OR_KEYWORD],
        keywords=[each.name for each in found if each.kind is _Parameter.KEYWORD_ONLY],
        defaults={each.name: each.default for each in found if each.default is not each.empty},
        aliases=[f"{getattr(function, '__module__', None)}.{name}"],
        finds_writes=functools.partial(writes.may_write, code),
    )
    declared.function = function
    return declared


def decorate(declaration: Declaration, function: Callable[..., Any]) -> Any:
    declared = _bound(declaration, function)
    declared.describe()
    screened = _screened  # the wrapper cannot see this module's names

    def checked(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = screened(declared, args, kwargs)
        return function(*args, **kwargs)

    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:  # `skip` finds a custom gradient by this parameter
        args, kwargs = screened(declared, (ctx, *args), kwargs)
        return function(*args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await checked(*args, **kwargs)

    chosen: Any = awaited if inspect.iscoroutinefunction(function) else forward if declared.is_forward else checked
    # It needs a code object of its own, since torch.compile keeps only a few graphs for each. And it needs the
    # function's globals, where `custom_op` looks up the annotations.
    names = function.__globals__ if type(function) is types.FunctionType else globals()
    wrapper: Any = types.FunctionType(chosen.__code__.replace(), names, closure=chosen.__closure__)
    functools.update_wrapper(wrapper, function, updated=("__dict__",) if type(function) is types.FunctionType else ())
    setattr(wrapper, decoration.DECLARED_ATTRIBUTE, declared)
    for backend in _backends.loaded():
        wrapper = backend.decorate(function, wrapper)
    if hasattr(wrapper, _TO_SCRIPT):
        setattr(wrapper, _TO_SCRIPT, functools.partial(_to_script, declared))
    return wrapper


def _to_script(declared: Declared) -> Callable[..., Any]:
    decoration.say_unchecked(declared.guard, "TorchScript compiles it")
    return declared.function


def _declare_kernel(declaration: Declaration, kernel: Any, install: bool) -> None:
    declared = _bound(declaration, kernel)
    if not install:
        return
    # Go in front of the autotuner's trial runs, unless a check needs an argument that such a layer supplies.
    layer = place = kernel
    while writes.is_kernel(layer.fn):
        supplied = [
            *vars(layer).get("values", ()),
            *(n for each in vars(layer).get("configs", ()) for n in each.kwargs),
        ]
        layer = layer.fn
        place = place if set(supplied).isdisjoint(declared.used) else layer
    declared.describe()
    place.run = _Launch(declared, place.run)
    vars(layer).setdefault(core.ON_KERNEL, []).append(declared)


class _Launch:
    """Takes the place of a Triton kernel's `run`, which `kernel[grid](...)` calls."""

    def __init__(self, declared: Declared, run: Callable[..., Any]) -> None:
        self._declared, self._run = declared, run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("warmup"):  # that only compiles it, with placeholders for tensors
            args, kwargs = _screened(self._declared, args, kwargs)
        return self._run(*args, **kwargs)


def _screened(declared: Declared, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """A compiler may trace this, up to `_eagerly`."""
    for backend in state.backends:
        if backend.is_tracing():
            recorded = _in_graph(backend.name, declared, args, kwargs)
            if recorded is not None:
                return recorded
    if state.outside is None and not state.open_scopes:
        return args, kwargs
    return _eagerly(declared, args, kwargs)


def _in_graph(framework: str, declared: Declared, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    if framework in core.traced_screens:
        return core.traced_screens[framework](declared, args, kwargs)
    decoration.say_unchecked(declared.guard, f"{framework} compiles it")
    return args, kwargs


def _eagerly(declared: Declared, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    scope = state.current()
    if scope is None or not scope.checks or not scope.policy.mode.guards:
        return args, kwargs
    given, backends = declared.arguments(args, kwargs), []
    for name in declared.checked:
        value = given.get(name)
        backend = None if value is None else _backends.backend_of(value)
        if backend is None and value is not None:
            _screen_plain(declared, name, args, kwargs)
        elif backend is not None and backend not in backends:
            backends.append(backend)
    for backend in backends:
        if backend.name in core.eager_screens:
            args, kwargs = core.eager_screens[backend.name](declared, given, args, kwargs)
        elif devices := _devices(declared, backend, given):
            may_wait = scope.policy.mode.waits and _is_replaceable(declared, given, devices)
            guard = declared.guard if may_wait else declared.at_once
            args, kwargs = declared.put(declared.replacements(backend, guard, devices, args, kwargs), args, kwargs)
    return args, kwargs


def _is_replaceable(declared: Declared, given: Mapping[str, Any], devices: tuple[str, ...]) -> bool:
    # On a device, Paddle's valid values are replaced too, and those at the end of a range would lose their gradient.
    if devices != ("cpu",) and not all(getattr(given.get(name), "stop_gradient", True) for name in declared.checked):
        return False
    return not (declared.writes() or (declared.is_saved_behind and core.in_custom_forward()))


def _devices(declared: Declared, backend: Any, given: Mapping[str, Any]) -> tuple[str, ...]:
    """Those of the tensors that the checks name, an accelerator first. None if the values cannot be read."""
    if not all(backend.has_values(given[name]) for name in declared.checked if backend.is_tensor(given.get(name))):
        declared.say_unchecked("the values of a checked argument cannot be read")
        return ()
    tensors = [given[name] for name in declared.used if backend.is_tensor(given.get(name))]
    return tuple(sorted({catalog.device_type(backend.device(each)) for each in tensors}, key="cpu".__eq__))


def _screen_plain(declared: Declared, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A number, or a list of them, is on the host already and is checked at once."""
    import numpy as np

    value = declared.arguments(args, kwargs)[name]
    items = value if type(value) in (list, tuple, range) else [value]
    if not all(isinstance(item, (int, float, np.number)) for item in items):
        declared.say_unchecked(f"{name} is a {type(value).__name__} that is neither a tensor nor numbers")
        return
    array = np.asarray(value)
    array = array if array.dtype.kind in "biuf" else array.astype(float)  # an integer beyond 64 bits
    backend = _backends.backend_of(array)
    assert backend is not None
    declared.replacements(backend, declared.at_once, ("cpu",), *declared.put({name: array}, args, kwargs))
