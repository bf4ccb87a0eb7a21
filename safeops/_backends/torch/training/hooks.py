"""Put the hooks on training. Those that only a waiting mode needs go in when one is first asked for."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

import torch
from torch.nn import Module

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.training import compiled, layers, loader, optimizer, scaler, statistics
from safeops._backends.torch.training.skip import buffers, carried, phase
from safeops._backends.torch.training.steps import STEPS
from safeops._core import patching
from safeops._core.policy.policy import Policy
from safeops._core.runtime import nesting, workers
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state

_Original = Callable[..., Any]


def _backward(original: _Original, /, *args: Any, **kwargs: Any) -> Any:
    return internals.uncompiled(_run_backward, original, args, kwargs) if state.waits else original(*args, **kwargs)


def _run_backward(original: _Original, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if BACKEND.is_tracing():
        return original(*args, **kwargs)
    with STEPS.backward_pass(args[:1] or kwargs):
        return original(*args, **kwargs)


def _parallel_apply(original: _Original, /, *args: Any, **kwargs: Any) -> Any:
    with workers.on_behalf():
        return original(*args, **kwargs)


def _load_state_dict(original: _Original, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(model, *args, **kwargs)
    finally:
        statistics.reloaded(model)
        if STEPS.skipping:
            buffers.reloaded(model)


def _state_dict(original: _Original, /, *args: Any, **kwargs: Any) -> Any:
    if not internals.is_compiling() and STEPS.skipping and not kwargs.get("prefix"):  # a child's call has one
        STEPS.before_buffers_are_read()
    return original(*args, **kwargs)


def _named_buffers(original: _Original, /, *args: Any, **kwargs: Any) -> Any:
    # DDP lists them in each forward pass, which must not wait for the device.
    if not internals.is_compiling() and STEPS.skipping and not nesting.thread.learning:
        STEPS.before_buffers_are_read()
    return original(*args, **kwargs)


@functools.cache
def _install_for_waiting() -> None:
    with attempt("torch", ["optimizer step"]):
        optimizer.prepare_to_wait()
    with attempt("torch", ["gradient scaler"]):
        scaler.install()
    with attempt("torch", ["backward pass"]):
        for name in internals.BACKWARD_ENTRIES:
            patching.wrap(torch.autograd, name, _backward)
    with attempt("torch", ["norm statistics"]):
        layers.watch(internals.NORM_LAYER, statistics.save)
        patching.wrap(Module, "load_state_dict", _load_state_dict)
    with attempt("torch", ["DataParallel"]):
        for module in (torch.nn.parallel, sys.modules["torch.nn.parallel.data_parallel"]):
            patching.wrap(module, "parallel_apply", _parallel_apply)


@functools.cache
def _install_for_skipping() -> None:
    with attempt("torch", ["skip mode"]):
        patching.wrap(Module, "state_dict", _state_dict)
        patching.wrap(Module, "named_buffers", _named_buffers)
        patching.wrap(internals.loader_iterator(), "__next__", phase.loading)
        for family in (torch.nn.RNNBase, torch.nn.RNNCellBase):
            layers.watch(family, carried.refuse_spoilt, carried.note_result)


def prepare(policy: Policy) -> None:
    if policy.stops_steps:
        _install_for_waiting()
    if policy.mode.votes:
        _install_for_skipping()


def install() -> None:
    with attempt("torch", ["optimizer step"]):
        optimizer.install()
        state.training["torch"] = STEPS
        STEPS.follow_policy()
    with attempt("torch", ["DataLoader"]):
        loader.install()
    compiled.install()
