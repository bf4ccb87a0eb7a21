"""Whether a call is part of one training step alone, so that its fault can wait for that step's vote.

That is so for a differentiable call, and for any call inside a model that is training. Between such a model's forward
and backward passes, the other calls are taken for its loss. Anything else may prepare data for later steps.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, Callable

import torch
from torch.nn import Module

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.training import passes
from safeops._core import containers
from safeops._core.runtime import location, nesting
from safeops._core.runtime.state import state

_MOST_FIRST_CALLS = 4096


class _Model:
    """A module that the training loop calls itself, not through another module."""

    def __init__(self, module: Module) -> None:
        key = id(module)
        self.module = weakref.ref(module, lambda _, pop=models.pop: pop(key, None))  # type: ignore[misc]
        self.training = False  # its mode at its latest call
        self.learning = False  # that call was for training, and no backward pass has followed
        self.always_trains: bool | None = None  # it was in training mode for every backward pass so far
        self.is_part = False  # this step reached it through a larger model


class _Process:
    has_optimizer = False
    first_calls: list[tuple[int, int]] | None = None
    """Until the first vote: when each call of a model began, by the count of checks and by that of autograd's nodes."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.loading = False
        self.called: dict[int, _Model] = {}  # with gradients on, since the last backward pass
        self.evaluated: _Model | None = None  # last called in eval mode with gradients on, and not trained that way


process = _Process()
_thread = _Thread()
models: dict[int, _Model] = {}


def note_call(module: Module, gradients: bool) -> bool:
    """Returns whether the call is for training."""
    model = models.get(id(module)) or models.setdefault(id(module), _Model(module))
    model.training, model.learning = module.training, False
    if not gradients or not any(weight.requires_grad for weight in module.parameters()):
        return False
    _thread.called[id(module)] = model
    state.feeding_threads.add(threading.get_ident())
    model.learning = module.training or model.always_trains is False
    if not model.learning:
        _thread.evaluated, nesting.thread.learning = model, False
    elif model.always_trains is not None:  # its first call may be no more than a trial
        nesting.thread.learning = why_no_vote() is None
    if process.first_calls is not None and internals.next_node_number and len(process.first_calls) < _MOST_FIRST_CALLS:
        process.first_calls.append((next(state.clock), internals.next_node_number()))
    return model.learning


def note_entered(module: Module) -> None:
    """Its buffers were saved without a call, so a call that follows must still be observed."""
    if id(module) not in models:
        models[id(module)] = _Model(module)


def note_parts(whole: Module, parts: Iterable[Module]) -> None:
    """A layer that was once called by itself, as when a model probes its own strides, need not stay a model."""
    for key in filter(models.__contains__, map(id, parts)):
        if model := models.get(key):  # another thread may have collected it
            model.is_part = key != id(whole)


def note_backward() -> None:
    for model in _thread.called.values():
        model.always_trains = model.training and model.always_trains is not False
        model.learning = False
    _thread.called, _thread.evaluated, nesting.thread.learning = {}, None, False


def note_vote() -> None:
    process.first_calls = None


def is_stray(order: int, backward: Sequence[passes.Pass]) -> bool:
    """Whether a check belongs to an early call of a model that no backward pass went through, as for features."""
    calls = process.first_calls or []
    for (began, start), (ended, end) in zip(calls, calls[1:]):
        if began < order < ended:
            return start < end and not any(each.went_through(range(start, end)) for each in backward)
    return False


def trained_models() -> Iterator[Module]:
    """Whole ones first."""
    ordered = sorted(models.values(), key=lambda model: model.is_part)
    return filter(lambda module: module is not None, (model.module() for model in ordered))


def begin() -> None:
    process.first_calls = []


def forget() -> None:
    note_backward()
    models.clear()


def loading(original: Callable[..., Any], iterator: Any) -> Any:
    """Wraps a DataLoader's `__next__`. What follows a fetch may prepare that batch, for a later step."""
    outer, _thread.loading, nesting.thread.learning = _thread.loading, True, False
    try:
        return original(iterator)
    finally:
        _thread.loading = outer


def why_no_vote() -> str | None:
    """Why no optimizer step can be counted on to drop this call's result, even if gradients are on."""
    if not process.has_optimizer:
        return "this process has no torch.optim optimizer, whose step could be dropped"
    if _thread.loading:
        return "a DataLoader may be fetching the batch of a later step"
    evaluated = _thread.evaluated.module() if _thread.evaluated else None
    if evaluated is not None and not evaluated.training:
        return "the model is in eval mode, so this is an evaluation"
    return None


def is_differentiable(inputs: Any) -> bool:
    leaves = containers.leaves(inputs) if torch.is_grad_enabled() else ()
    return any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for _, leaf in leaves)


def step_follows(inputs: Any) -> bool:
    if torch.is_grad_enabled() and (inputs is None or nesting.thread.learning or is_differentiable(inputs)):
        return True
    return bool(BACKEND.in_backward() or _is_within_training_pass())


def _is_within_training_pass() -> bool:
    """Detectors assign targets under `no_grad`, and reentrant checkpointing runs in a custom function's `forward`."""
    # A custom function turns forward-mode gradients off too, which `no_grad` does not.
    in_function = not internals.is_forward_grad_enabled()
    if not (_thread.called or in_function) or torch.is_inference_mode_enabled():
        return False
    running = (_thread.called.get(id(module)) for module in (location.selves(Module) if _thread.called else ()))
    if any(model is not None and model.learning for model in running):
        return True
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("ctx",) and getattr(frame.f_locals.get("ctx"), "next_functions", None):
            return True  # a function has edges only if autograd is recording it
        frame = frame.f_back
    return False
