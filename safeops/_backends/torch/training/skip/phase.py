"""Whether an optimizer step will follow what torch is running now, so that a fault can wait for its vote.

Gradients being on is the rule. This module holds the exceptions, in both directions.
"""

from __future__ import annotations

import sys
import threading
import weakref
from types import FrameType
from typing import Any, Callable

import torch

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._core.runtime import nesting


class _Model:
    """A module that the training loop calls itself, not through another module."""

    def __init__(self, module: torch.nn.Module) -> None:
        key = id(module)
        self.module = weakref.ref(module, lambda _, pop=models.pop: pop(key, None))  # type: ignore[misc]
        self.training = False  # its mode at its latest call
        self.learning = False  # that call was in training mode, with gradients on, and no backward pass has followed
        self.called = False  # with gradients on, since the last backward pass
        self.always_trains: bool | None = None  # it was in training mode for every backward pass so far


class _Phase:
    has_optimizer = False
    learning = False  # of any model
    evaluated: _Model | None = None  # trained in training mode, but last called in eval mode with gradients on


class _Thread(threading.local):
    loading = False


phase = _Phase()
_thread = _Thread()
models: dict[int, _Model] = {}


def note_call(module: torch.nn.Module, gradients: bool) -> None:
    model = models.get(id(module)) or models.setdefault(id(module), _Model(module))
    model.training = module.training
    model.learning = gradients and module.training
    model.called = model.called or gradients
    phase.learning = phase.learning or model.learning
    if model.always_trains and gradients and not module.training:
        phase.evaluated = model
    nesting.thread.learning = phase.learning and why_no_vote() is None


def note_backward() -> None:
    for model in list(models.values()):
        if model.called:
            model.always_trains = model.training and model.always_trains is not False
        model.called = model.learning = False
    phase.learning, phase.evaluated, nesting.thread.learning = False, None, False


def forget() -> None:
    models.clear()
    phase.learning, phase.evaluated, nesting.thread.learning = False, None, False


def loading(original: Callable[..., Any], iterator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wraps a DataLoader's `__next__`."""
    outer, _thread.loading = _thread.loading, True
    nesting.thread.learning = False
    try:
        return original(*args, **kwargs)
    finally:
        _thread.loading = outer


def why_no_vote() -> str | None:
    """Why no optimizer step can be counted on to drop this call's result, even if gradients are on."""
    if not phase.has_optimizer:
        return "this process has no torch.optim optimizer, whose step could be dropped"
    if _thread.loading:
        return "a DataLoader may be fetching the batch of a later step"
    evaluated = phase.evaluated.module() if phase.evaluated else None
    if evaluated is not None and not evaluated.training and any(p.requires_grad for p in evaluated.parameters()):
        return "the model is in eval mode, so this is an evaluation"
    return None


def step_follows() -> bool:
    return bool(torch.is_grad_enabled() or BACKEND.in_backward() or _is_within_training_pass())


def _is_within_training_pass() -> bool:
    """Whether gradients are off only for a part of a training forward pass.

    Detectors assign targets under `no_grad`, and reentrant checkpointing runs in a custom function's `forward`.
    """
    # A custom function turns forward-mode gradients off too, which `no_grad` does not.
    in_function = not internals.is_forward_grad_enabled()
    if not (phase.learning or in_function) or torch.is_inference_mode_enabled():
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        first = frame.f_code.co_varnames[:1]
        if first == ("self",) and phase.learning:
            model = models.get(id(frame.f_locals.get("self")))
            if model is not None and model.learning:
                return True
        elif first == ("ctx",) and getattr(frame.f_locals.get("ctx"), "next_functions", None):
            return True  # a function has edges only if autograd is recording it
        frame = frame.f_back
    return False
