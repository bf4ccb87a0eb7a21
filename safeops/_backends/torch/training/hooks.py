"""Put the hooks on training. Those that only a waiting mode needs go in when one is first asked for."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
import wrapt
from torch.nn import Module

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.training import optimizer, scaler
from safeops._backends.torch.training.skip import buffers, phase
from safeops._backends.torch.training.steps import STEPS
from safeops._core.runtime import scopes
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.modes import Mode
from safeops._core.runtime.state import state


def _backward(original: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return internals.uncompiled(_run_backward, original, args, kwargs) if state.waits else original(*args, **kwargs)


def _run_backward(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if BACKEND.is_tracing() or BACKEND.in_backward():
        return original(*args, **kwargs)
    if STEPS.skipping:
        STEPS.before_backward(args[:1] or kwargs)
    with scopes.backward_pass():
        return original(*args, **kwargs)


def _load_state_dict(original: Callable[..., Any], model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return original(*args, **kwargs)
    finally:
        if STEPS.skipping:
            buffers.reloaded(model)


@functools.cache
def _install_for_waiting() -> None:
    with attempt("torch", ["gradient scaler"]):
        scaler.install()
    with attempt("torch", ["backward pass"]):
        for name in internals.BACKWARD_ENTRIES:
            wrapt.wrap_function_wrapper(torch.autograd, name, _backward)


@functools.cache
def _install_for_skipping() -> None:
    with attempt("torch", ["skip mode"]):
        wrapt.wrap_function_wrapper(Module, "load_state_dict", _load_state_dict)
        wrapt.wrap_function_wrapper(internals.loader_iterator(), "__next__", phase.loading)


def prepare(mode: Mode) -> None:
    if mode.waits:
        _install_for_waiting()
    if mode.votes:
        _install_for_skipping()


def install() -> None:
    with attempt("torch", ["optimizer step"]):
        optimizer.install()
        state.training["torch"] = STEPS
        STEPS.follow_policy()
