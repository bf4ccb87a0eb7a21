"""Paddle's part in the step protocol: what a step's forward passes changed, and whether that can be undone."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from typing import Any, Callable

import paddle
import wrapt
from paddle import Tensor

from safeops._backends.paddle import tensors
from safeops._backends.paddle.intercept import kernels
from safeops._core.errors import SafeOpsError
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state
from safeops._core.runtime.steps import Steps, undroppable

_BATCH_NORMS = ("batch_norm", "batch_norm_", "sync_batch_norm", "sync_batch_norm_")


class PaddleSteps(Steps):
    def __init__(self) -> None:
        super().__init__()
        self.statistics: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}  # each buffer, and its earlier values
        self.compiled = False  # a static graph ran, and changed we know not what

    def step_follows(self) -> bool:
        return bool(paddle.is_grad_enabled())

    def why_no_vote(self) -> str | None:
        if os.environ.get("PADDLE_TRAINERS_NUM", "1") != "1":  # `get_world_size` would cache it
            return "Paddle's steps can be skipped in a single process only, since its ranks do not vote"
        if self.compiled:
            return "this step ran a to_static function, whose changes to BatchNorm's statistics cannot be undone"
        return None

    def follow_policy(self) -> None:
        super().follow_policy()
        if not self.skipping:
            self.end(None, dropped=False)

    def wait(self, optimizer: Any) -> None:
        try:
            super().wait(optimizer)
        except SafeOpsError:
            self.drop(optimizer)  # a loop that catches this must not apply its gradients later
            raise

    def vote(self, optimizer: Any) -> SafeOpsError | None:
        fault = super().vote(optimizer)
        reason = fault and self.why_no_vote()
        if fault and reason:  # the reason arose after the fault
            self.end(optimizer, dropped=True)
            self.drop(optimizer)
            raise undroppable(fault, reason)
        return fault

    def end(self, optimizer: Any, *, dropped: bool) -> None:
        saved = self.statistics.copy()
        self.statistics.clear()
        self.compiled = False
        for reference, earlier in saved.values() if dropped else ():
            buffer = reference()
            if buffer is not None:
                buffer.copy_(earlier, False)

    def drop(self, optimizer: Any) -> None:
        optimizer.clear_grad()


STEPS = PaddleSteps()


def _is_skipping() -> bool:
    return state.skip_policy() is not None and bool(paddle.in_dynamic_mode())


def _save(buffer: Tensor) -> None:
    """On a CPU, inside a training step, `clone` is several times cheaper than `tensors.copy`."""
    key, saved = id(buffer), STEPS.statistics
    if key not in saved:
        saved[key] = (weakref.ref(buffer, lambda _: saved.pop(key, None)), buffer.clone())


def _batch_norm(is_legacy: bool, kernel: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    if _is_skipping():
        # Legacy kernels, and all of them in 2.4, take the scale and the bias before the statistics.
        is_test = kernels.split_legacy(args)[1].get("is_test") if is_legacy else args[5] is True
        with tensors.without_autocast():
            for buffer in () if is_test else args[1:5]:
                if isinstance(buffer, Tensor) and buffer.stop_gradient:
                    _save(buffer)
    return kernel(*args, **kwargs)


def _backward(original: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    STEPS.note_backward()
    return original(*args, **kwargs)


def _static_call(original: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _is_skipping() and paddle.is_grad_enabled():
        STEPS.compiled = True
    return original(*args, **kwargs)


@functools.cache
def watch() -> None:
    """Start to follow steps. Only `skip` needs this, so no other mode pays for it."""
    with attempt("paddle", ["skipped steps"]):
        for module, is_legacy in kernels.modules():
            for name in _BATCH_NORMS:
                if hasattr(module, name):
                    wrapt.wrap_function_wrapper(module, name, functools.partial(_batch_norm, is_legacy))
        wrapt.wrap_function_wrapper(Tensor, "backward", _backward)
        wrapt.wrap_function_wrapper(paddle.autograd, "backward", _backward)
        # Private, since 2.5. In earlier releases a compiled step goes unnoticed.
        translator = sys.modules.get("paddle.jit.dy2static.program_translator")
        if translator is not None:
            wrapt.wrap_function_wrapper(translator.StaticFunction, "__call__", _static_call)
