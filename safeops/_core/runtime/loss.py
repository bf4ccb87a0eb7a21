"""The checks of `safe_loss`: labels in range, no NaN in, and a finite result."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Callable

from safeops._core import catalog, containers
from safeops._core.backend import Backend
from safeops._core.checks import rules
from safeops._core.errors import ConfigError
from safeops._core.evidence.arguments import BackendOf
from safeops._core.runtime import nesting, screening
from safeops._core.runtime.state import Scope, Tracer, state

OP = "safe_loss"
_Parameter = inspect.Parameter
_SELF = {"self", "cls"}
_Bounds = list[tuple[Backend, rules.Bound]]


class LossSpec:
    """What `safe_loss` was told about one loss function."""

    def __init__(
        self,
        function: Callable[..., Any],
        labels: str | Callable[..., Any] | None,
        num_classes: int | Callable[..., Any] | None,
        ignore: float | Iterable[float],
    ) -> None:
        try:
            self.signature = inspect.signature(function)
        except ValueError:  # a built-in that does not say
            self.signature = inspect.signature(lambda *args, **kwargs: None)
        self.labels, self.num_classes = labels, num_classes
        self.ignore = tuple(ignore) if isinstance(ignore, Iterable) else (ignore,)
        parameters = self.signature.parameters
        self._layer = getattr(inspect.unwrap(function), "__self__", None)
        self._takes_self = next(iter(parameters), None) in _SELF
        open_ended = any(parameter.kind is _Parameter.VAR_KEYWORD for parameter in parameters.values())
        if isinstance(labels, str) and labels not in parameters and not open_ended:
            raise ConfigError(
                f"safe_loss: labels={labels!r} is not a parameter of the loss."
                f"{catalog.suggestion(labels, parameters)} It has: {', '.join(parameters)}."
            )
        if not (labels is None or isinstance(labels, str) or callable(labels)):
            raise ConfigError(f"safe_loss: labels must be a parameter's name or a callable, got {labels!r}.")
        if labels is None and (num_classes is not None or self.ignore):
            raise ConfigError("safe_loss: num_classes and ignore need labels, to say which argument they are for.")
        if not all(isinstance(value, numbers.Real) for value in self.ignore):
            raise ConfigError(f"safe_loss: ignore must hold numbers, got {ignore!r}.")
        self.ignore = tuple(int(value) if value % 1 == 0 else float(value) for value in self.ignore)
        if num_classes is not None and not callable(num_classes):
            class_count(num_classes)
        self._wanted = {
            callback: inspect.signature(callback).parameters for callback in (labels, num_classes) if callable(callback)
        }

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            named.update(value if self.signature.parameters[name].kind is _Parameter.VAR_KEYWORD else {name: value})
        return named

    def _call(
        self, callback: Callable[..., Any], named: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        args, kwargs = self.arguments_for(callback, args, kwargs, named)
        return callback(*args, **kwargs)

    def arguments_for(
        self,
        callback: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        named: dict[str, Any] | None = None,
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A callback may name the arguments it wants, or take them in order, with or without `self`."""
        wanted, named = self._wanted[callback], named or self._arguments(args, kwargs)
        if any(parameter.kind is _Parameter.VAR_POSITIONAL for parameter in wanted.values()):
            skip_self = self._takes_self and next(iter(wanted), None) not in _SELF
            takes_keywords = any(parameter.kind is _Parameter.VAR_KEYWORD for parameter in wanted.values())
            return args[skip_self:], kwargs if takes_keywords else {}
        plain = [name for name, parameter in wanted.items() if parameter.kind is not _Parameter.VAR_KEYWORD]
        required = [name for name in plain if wanted[name].default is _Parameter.empty]
        if all(name in named for name in required):
            return (), {name: named[name] for name in plain if name in named}
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        skip_self = self._takes_self and next(iter(wanted), None) not in _SELF and len(required) < len(bound.args)
        return bound.args[skip_self:][: len(required)], {}

    def check_inputs(
        self, scope: Scope, backend_of: BackendOf, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments to call the loss with: the same, unless a waiting mode replaced bad labels."""
        try:
            named = self._arguments(args, kwargs)
        except TypeError:  # the call itself will say what is wrong with it
            return args, kwargs
        replacements = _apply(scope, backend_of, self._input_bounds(backend_of, named, args, kwargs), named)
        return screening.substitute(replacements, (args, kwargs)) if replacements else (args, kwargs)

    def traced(
        self, tracer: Tracer, options: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The call with all its checks, as a compiler can trace it. Plain numbers, its constants, are left out."""
        bounds = self._input_bounds(tracer.backend_of, self._arguments(args, kwargs), args, kwargs, traced=True)
        args, kwargs = tracer.check(options, bounds, (args, kwargs))
        result = function(*args, **kwargs)
        tracer.check(options, _result_bounds(tracer.backend_of, result, traced=True), ())
        return result

    def ignored(self, named: Mapping[str, Any]) -> tuple[float, ...]:
        """`ignore`, and the loss's own `ignore_index`."""
        own = named.get("ignore_index", getattr(named.get("self", self._layer), "ignore_index", None))
        return (*self.ignore, own) if isinstance(own, int) and own not in self.ignore else self.ignore

    def _input_bounds(
        self,
        backend_of: BackendOf,
        named: dict[str, Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        traced: bool = False,
    ) -> _Bounds:
        bounds = [
            (backend, rules.loss_input(tensor, name))
            for argument, value in named.items()
            if argument != "self"
            for backend, name, tensor in _tensors(backend_of, value, argument, traced)
            if backend.is_floating(tensor)
        ]
        if self.labels is None:
            return bounds
        if isinstance(self.labels, str):
            argument, labels = self.labels, named.get(self.labels)
        else:
            argument, labels = "labels", self._call(self.labels, named, args, kwargs)
        count = self.num_classes
        classes = class_count(self._call(count, named, args, kwargs) if callable(count) else count)
        if not traced:
            labels = _in_arrays(labels)
            if labels is not None and not any(backend_of(leaf) for _, leaf in containers.leaves(labels)):
                raise ConfigError(f"safe_loss: labels gave a {type(labels).__name__}, which holds no tensor or number.")
        return bounds + [
            (backend, rules.label(tensor, name, classes, self.ignored(named), floating=backend.is_floating(tensor)))
            for backend, name, tensor in _tensors(backend_of, labels, argument, traced)
        ]

    def check_result(self, scope: Scope, backend_of: BackendOf, result: Any, inputs: Any) -> None:
        _apply(scope, backend_of, _result_bounds(backend_of, _in_arrays(result)), inputs)
        if state.busy:
            screening.note_result(result)


def _result_bounds(backend_of: BackendOf, result: Any, traced: bool = False) -> _Bounds:
    return [
        (backend, rules.loss(tensor, name))
        for backend, name, tensor in _tensors(backend_of, result, "result", traced)
        if backend.is_floating(tensor)
    ]


def class_count(value: Any) -> float:
    if value is None:
        return math.inf
    try:
        if type(value) is int and value >= 1:  # a compiler's symbolic size too, which `int` would fix
            return value
        if value >= 1 and int(value) == value:
            return int(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(f"safe_loss: num_classes must be a whole number, 1 or more, got {value!r}.")


def _in_arrays(value: Any) -> Any:
    """`value` with its plain numbers, alone or in flat lists, as arrays."""
    if isinstance(value, Mapping):
        return {key: _in_arrays(item) for key, item in value.items()}
    items = value if isinstance(value, (list, tuple)) else [value]
    if all(isinstance(item, (int, float)) for item in items):
        import numpy as np

        return np.asarray(value)
    return [_in_arrays(item) for item in items] if items is value else value


def _tensors(backend_of: BackendOf, value: Any, name: str, traced: bool) -> Iterator[tuple[Backend, str, Any]]:
    for path, leaf in containers.leaves(value, name):
        backend = backend_of(leaf)
        if backend is not None and (traced or backend.has_values(leaf)):
            yield backend, path, leaf


def _apply(scope: Scope, backend_of: BackendOf, bounds: _Bounds, inputs: Any) -> screening.Replacements:
    devices = [(backend, catalog.device_type(backend.device(bound.values))) for backend, bound in bounds]
    if not any(scope.policy.guards_device(device) for _, device in devices):
        return {}
    captured = [(backend, device) for backend, device in devices if not backend.may_sync(device)]
    if not all(screening.is_carried(backend, scope, device) for backend, device in captured):
        return {}
    screen = screening.capture if captured else screening.apply
    replacements: screening.Replacements = {}
    with nesting.at_level(nesting.CHECKED):
        for backend in dict.fromkeys(backend for backend, _ in bounds):
            own = [bound for owner, bound in bounds if owner is backend]
            replacements.update(screen(screening.Call(backend, scope, OP, inputs, backend_of), own))
    return replacements
