"""`guard` and `safe_loss`. Users' pickles name the classes here and their attributes, so those keep their names."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Callable, TypeVar, overload

from safeops import _backends
from safeops._core import settings
from safeops._core.errors import ConfigError
from safeops._core.policy.policy import Policy
from safeops._core.runtime import decoration, scopes
from safeops._core.runtime.loss import LossSpec
from safeops._core.runtime.state import state
from safeops._decorators import wrapping

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Target = TypeVar("_Target", bound=Callable[..., Any])
_open: ContextVar[tuple[AbstractContextManager[Any], ...]] = ContextVar("safeops_with", default=())
_held: weakref.WeakKeyDictionary[_Guard, Policy] = weakref.WeakKeyDictionary()  # outside the object, which must pickle


def _is_tracing() -> bool:
    # A plain loop, which torch.compile can fold away.
    for backend in state.backends:  # noqa: SIM110
        if backend.is_tracing():
            return True
    return False


def _traced(
    options: str, loss: LossSpec | None, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    for tracer in state.tracers:
        if tracer.enter(options):
            result = function(*args, **kwargs) if loss is None else loss.traced(tracer, options, function, args, kwargs)
            tracer.leave(options)
            return result
    return function(*args, **kwargs)


def _as_text(options: dict[str, Any]) -> str:
    import json

    return json.dumps(options, default=sorted)


class _Guard:
    """A scope's options. One object can serve many functions, `with` blocks and threads at once."""

    def __init__(self, options: settings.Options) -> None:
        self._off = _is_tracing() or settings.switched_off()
        self._options = {} if self._off else settings.parse_options(options)

    def __call__(self, target: _Target) -> _Target:
        if self._off:
            return target
        self._policy()  # a wrong setting fails here, and patches go in before threads start
        return wrapping.wrap(target, self._decorate)

    def __enter__(self) -> None:
        if _is_tracing():
            for tracer in state.tracers:
                tracer.note_block()
        elif not self._off:
            scope = self._scope()
            scope.__enter__()
            _open.set((*_open.get(), scope))

    def __exit__(self, *exception: Any) -> None:
        if not (_is_tracing() or self._off):
            *outer, scope = _open.get()
            _open.set(tuple(outer))
            scope.__exit__(*exception)

    def _policy(self) -> Policy:
        policy = scopes.policy_for(self._options)
        if policy.is_passing:
            _held[self] = policy
        return policy

    def _scope(self) -> AbstractContextManager[Any]:
        return nullcontext() if _is_tracing() else scopes.entered(self._policy())

    def _decorate(self, function: Callable[..., Any]) -> Callable[..., Any]:
        function = self._undecorated(function)
        if wrapping.runs_later(function):
            return self._finish(function, functools.partial(wrapping.within, scope=self._scope), None)
        return self._finish(function, self._guarded, None)

    def _undecorated(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorating again, as a notebook's cell does, replaces the earlier options."""
        earlier = decoration.find(function)
        is_direct = earlier is not None and earlier.wrapper is wrapping.called(function)
        return earlier.function if earlier is not None and is_direct and self._replaces(earlier) else function

    def _replaces(self, earlier: decoration.Decoration) -> bool:
        return earlier.loss is None

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        options = _as_text(self._options)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            if _is_tracing():
                return _traced(options, None, function, args, kwargs)
            with scopes.entered(self._policy()):
                return function(*args, **kwargs)

        return guarded

    def _finish(self, function: Callable[..., Any], around: wrapping.Decorator, loss: LossSpec | None) -> Any:
        copied = ("__dict__",) if type(function) is types.FunctionType else ()
        wrapper = functools.update_wrapper(around(function), function, updated=copied)
        # Marked whether or not a framework is imported yet: a compiler may meet this function much later.
        decoration.Decoration(function, loss, self._policy, around, wrapper).mark()
        for backend in state.backends:
            wrapper = backend.decorate(function, wrapper)
        return wrapper


class _SafeLoss(_Guard):
    def __init__(self, options: settings.Options, *loss: Any) -> None:
        super().__init__(options)
        self._loss = loss

    def __enter__(self) -> None:
        raise ConfigError("safe_loss needs a function to check. For a `with` block, use safeops.guard().")

    def _decorate(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if wrapping.runs_later(function):
            raise ConfigError("safe_loss needs a function that returns its loss. Use safeops.guard here.")
        function = self._undecorated(function)
        spec = LossSpec(function, *self._loss)
        return self._finish(function, functools.partial(self._checked, spec), spec)

    def _replaces(self, earlier: decoration.Decoration) -> bool:
        """Not one for other labels: a loss may have two kinds. Only a layer cannot be had afresh without its labels."""
        if earlier.loss is None:
            return False
        old, new = _identity(earlier.loss.labels), _identity(self._loss[0])
        return old is None or old == new or (new is None and type(earlier.function) is not types.FunctionType)

    def _checked(self, spec: LossSpec, function: Callable[..., Any]) -> Callable[..., Any]:
        options = _as_text(self._options)

        def checked(*args: Any, **kwargs: Any) -> Any:
            if _is_tracing():
                return _traced(options, spec, function, args, kwargs)
            policy = self._policy()
            training = policy.mode.votes and any(steps.step_follows() for steps in state.training.values())
            with scopes.entered(policy, loss=True, training=training) as scope:
                if not policy.mode.guards:
                    return function(*args, **kwargs)
                args, kwargs = spec.check_inputs(scope, _backends.backend_of, args, kwargs)
                result = function(*args, **kwargs)
                spec.check_result(scope, _backends.backend_of, result, (args, kwargs))
                return result

        return checked


def _identity(labels: Any) -> object:
    """A cell that is run again makes a new lambda with the same code."""
    code = getattr(labels, "__code__", None)
    return (
        labels
        if code is None or labels.__closure__
        else (code.co_code, code.co_names, code.co_consts, code.co_varnames)
    )


@overload
def guard(target: _Target, /, **options: Unpack[settings.Options]) -> _Target: ...
@overload
def guard(target: None = None, /, **options: Unpack[settings.Options]) -> _Guard: ...
def guard(target: Any = None, /, **options: Unpack[settings.Options]) -> Any:
    """Guard one function, class or `with` block; no `enable` is needed.

    The keywords are those of `enable`, and the rest is inherited from the enclosing scope, the process or
    the environment. Checks apply to this thread, inside the scope. Remedies stay on for the whole process
    until `disable`, because backward runs later and on other threads.
    """
    scope = _Guard(options)
    return scope if target is None else scope(target)


@overload
def safe_loss(
    target: _Target,
    /,
    *,
    labels: str | Callable[..., Any] | None = None,
    num_classes: int | Callable[..., Any] | None = None,
    ignore: float | Iterable[float] = (),
    **options: Unpack[settings.Options],
) -> _Target: ...
@overload
def safe_loss(
    target: None = None,
    /,
    *,
    labels: str | Callable[..., Any] | None = None,
    num_classes: int | Callable[..., Any] | None = None,
    ignore: float | Iterable[float] = (),
    **options: Unpack[settings.Options],
) -> Callable[[_Target], _Target]: ...
def safe_loss(
    target: Any = None,
    /,
    *,
    labels: str | Callable[..., Any] | None = None,
    num_classes: int | Callable[..., Any] | None = None,
    ignore: float | Iterable[float] = (),
    **options: Unpack[settings.Options],
) -> Any:
    """`guard` for a loss function, method, class or layer, which also refuses NaN inputs and non-finite results.

    `labels` is a parameter's name or a callable of the loss's arguments, and `num_classes` is a number or
    such a callable. Each label must be a whole number in [0, num_classes) or one of `ignore`.
    """
    scope = _SafeLoss(options, labels, num_classes, ignore)
    return scope if target is None else scope(target)
