"""What `skip` must know of the step in progress: what its forward passes changed, and whether it can be undone."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from typing import Any, Callable

import paddle
import wrapt
from paddle import Tensor

from safeops._backends import attempt
from safeops._backends.paddle import kernels, tensors
from safeops._core import scopes, skipping
from safeops._core.backend import IN_LOADER_WORKER

_BATCH_NORMS = ("batch_norm", "batch_norm_", "sync_batch_norm", "sync_batch_norm_")


class _Step:
    def __init__(self) -> None:
        self.statistics: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}  # each buffer, and its earlier values
        self.compiled = False  # a static graph ran, and changed we know not what


class _Thread(threading.local):
    in_optimizer = False


_step = _Step()
verdict = skipping.Verdict()
thread = _Thread()


def why_not_wait(mode: str) -> str | None:
    if paddle.io.get_worker_info() is not None:
        return IN_LOADER_WORKER
    if thread.in_optimizer:
        return "an optimizer is running its closure, and may have moved the weights already"
    if mode == "skip" and os.environ.get("PADDLE_TRAINERS_NUM", "1") != "1":  # `get_world_size` would cache it
        return "Paddle's steps can be skipped in a single process only, since its ranks do not vote"
    if mode == "skip" and _step.compiled:
        return "this step ran a to_static function, whose changes to BatchNorm's statistics cannot be undone"
    return None


def finish(*, dropped: bool) -> None:
    """End the step. A dropped one leaves BatchNorm's statistics as they were before it."""
    saved = _step.statistics.copy()
    _step.statistics.clear()
    _step.compiled = False
    if dropped:
        for reference, earlier in saved.values():
            buffer = reference()
            if buffer is not None:
                buffer.copy_(earlier, False)


def _is_skipping() -> bool:
    return scopes.skip_policy() is not None and bool(paddle.in_dynamic_mode())


def _save(buffer: Tensor) -> None:
    """On a CPU, inside a training step, `clone` is several times cheaper than `tensors.copy`."""
    key, saved = id(buffer), _step.statistics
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
    verdict.expire()
    return original(*args, **kwargs)


def _static_call(original: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _is_skipping() and paddle.is_grad_enabled():
        _step.compiled = True
    return original(*args, **kwargs)


@functools.cache
def watch() -> None:
    """Start to follow steps. Only `skip` needs this, so no other mode pays for it."""
    with attempt("paddle", ["skipped steps"]):
        scopes.on_change.append(verdict.expire)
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
