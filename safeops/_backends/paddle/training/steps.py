"""Paddle's part in the step protocol: what a step's forward passes changed, and whether that can be undone."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Callable

import paddle
import wrapt
from paddle import Tensor

from safeops._backends.paddle import tensors
from safeops._backends.paddle.adapter import BACKEND
from safeops._backends.paddle.intercept import kernels
from safeops._backends.paddle.training import spoilt
from safeops._core import containers, patching
from safeops._core.errors import SafeOpsError
from safeops._core.runtime import location, nesting, sync_points
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.modes import Mode
from safeops._core.runtime.state import state
from safeops._training.gradients import Pairs
from safeops._training.steps import Steps, decode, encode, undroppable

_BATCH_NORMS = ("batch_norm", "batch_norm_", "sync_batch_norm", "sync_batch_norm_")


def _model() -> Any:
    """The outermost layer that is running and has weights, or None."""
    layers: Any = (layer for layer in reversed(location.selves()) if BACKEND.named_layers(layer) is not None)
    return next((layer for layer in layers if any(not weight.stop_gradient for weight in layer.parameters())), None)


def _weights(optimizer: Any) -> list[Tensor]:
    given = getattr(optimizer, "_parameter_list", None) or ()  # private, since 2.0
    return [weight for item in given for weight in (item["params"] if isinstance(item, dict) else [item])]


def _any_ranks(own: SafeOpsError | None) -> SafeOpsError | None:
    """This rank's fault, or else the first that another has. A good step costs one `all_reduce` of one number."""
    with nesting.unguarded(), tensors.eagerly(), tensors.without_autocast():
        count = paddle.full([1], own is not None, "int32")
        paddle.distributed.all_reduce(count)
        if not count.item():
            return None
        texts: list[str] = []
        paddle.distributed.all_gather_object(texts, "" if own is None else encode(own))
    return own or next(decode(text, rank) for rank, text in enumerate(texts) if text)


class PaddleSteps(Steps):
    backend = BACKEND

    def __init__(self) -> None:
        super().__init__()
        self.undos: dict[int, Callable[[], None]] = {}
        """These put back what this step's forward passes changed. Each thing has only its earliest."""

    def has_peers(self) -> bool:
        return os.environ.get("PADDLE_TRAINERS_NUM", "1") != "1"  # `get_world_size` would cache it

    def ranks_vote(self) -> bool:
        return self.has_peers() and bool(paddle.distributed.is_initialized())

    def needs_own_vote(self, optimizer: Any) -> bool:
        """Every rank must make the same collective calls, whatever its own checks have found."""
        return self.ranks_vote() or super().needs_own_vote(optimizer)

    def is_differentiable(self, inputs: Any) -> bool:
        leaves = containers.leaves(inputs) if paddle.is_grad_enabled() else ()
        return any(isinstance(leaf, Tensor) and not leaf.stop_gradient for _, leaf in leaves)

    def step_follows(self, inputs: Any = None) -> bool:
        return bool(paddle.is_grad_enabled() and (inputs is None or self.is_differentiable(inputs) or _model()))

    def before_write(self, tensor: Any, op: str, mode: Mode) -> str | None:
        return "it writes to a weight, which could not be undone" if getattr(tensor, "persistable", False) else None

    def gradients_of(self, optimizer: Any) -> Pairs:
        pairs = ((weight, weight.grad) for weight in _weights(optimizer) if not weight.stop_gradient)
        return [(weight, gradient) for weight, gradient in pairs if gradient is not None and tensors.is_dense(gradient)]

    def totals(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        groups: dict[str, list[Tensor]] = {}
        with tensors.without_autocast(), paddle.no_grad():
            for gradient in gradients:
                groups.setdefault(tensors.device(gradient), []).append(gradient.sum(dtype="float32"))
            return [paddle.stack(sums) for sums in groups.values()]

    def why_no_vote(self) -> str | None:
        if self.has_peers() and not self.ranks_vote():
            return "its ranks cannot vote before paddle.distributed.init_parallel_env() has been called"
        model = _model()
        if model is not None and not model.training:
            return "the model is in eval mode, so this is an evaluation"
        return None

    def follow_policy(self) -> None:
        super().follow_policy()
        if not self.skipping:
            self.end(None, dropped=False)

    def wait(self, optimizer: Any) -> None:
        try:
            super().wait(optimizer)
            if not self.skipping:
                sync_points.refuse(spoilt.take_reused())
        except SafeOpsError:
            self.drop(optimizer)  # a loop that catches this must not apply its gradients later
            raise

    def vote(self, optimizer: Any) -> SafeOpsError | None:
        own, reused = self.own_fault(), spoilt.take_reused()
        inherited = self.round().fault or reused
        fault = _any_ranks(own or inherited) if self.ranks_vote() else own or inherited
        spoilt.settle(own or (None if inherited else fault))
        reason = fault and self.why_no_vote()
        if fault and reason:  # the reason arose after the fault
            self.end(optimizer, dropped=True)
            self.drop(optimizer)
            raise undroppable(fault, reason)
        return fault

    def end(self, optimizer: Any, *, dropped: bool) -> None:
        undos = list(self.undos.values())
        self.undos.clear()
        for undo in reversed(undos) if dropped else ():
            undo()

    def drop(self, optimizer: Any) -> None:
        optimizer.clear_grad()

    def note_result(self, result: Any) -> None:
        spoilt.watch(result)

    def discard_gradients(self, fault: SafeOpsError) -> None:
        spoilt.settle(fault)

    def trust_gradients(self) -> None:
        if not self.skipping:
            spoilt.settle(None)


STEPS = PaddleSteps()


class _Thread(threading.local):
    undos: dict[int, Callable[[], None]] | None = None


in_compiled_call = _Thread()
"""While `to_static` code runs, this has the undos of that call, which apply in every mode."""


def open_undos() -> list[dict[int, Callable[[], None]]]:
    """Where to note how to put back a buffer that is about to change."""
    found = [] if in_compiled_call.undos is None else [in_compiled_call.undos]
    return [*found, STEPS.undos] if state.skip_policy() is not None else found


def _save(buffer: Tensor, undos: dict[int, Callable[[], None]]) -> None:
    """On a CPU, inside a training step, `clone` is several times cheaper than `tensors.copy`."""
    key = id(buffer)
    if key not in undos:
        undos[key] = functools.partial(_put_back, weakref.ref(buffer, lambda _: undos.pop(key, None)), buffer.clone())


def _put_back(reference: weakref.ref[Tensor], earlier: Tensor) -> None:
    buffer = reference()
    if buffer is not None:
        buffer.copy_(earlier, False)


def _batch_norm(is_legacy: bool, kernel: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    for undos in open_undos() if paddle.in_dynamic_mode() else ():
        # Legacy kernels, and all of them in 2.4, take the scale and the bias before the statistics.
        is_test = kernels.split_legacy(args)[1].get("is_test") if is_legacy else args[5] is True
        with tensors.without_autocast():
            for buffer in () if is_test else args[1:5]:
                if isinstance(buffer, Tensor) and buffer.stop_gradient:
                    _save(buffer, undos)
    return kernel(*args, **kwargs)


def _backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    spoilt.watch(args[:1] or kwargs.get("tensors"))
    STEPS.note_backward()
    return original(*args, **kwargs)


@functools.cache
def watch_backward() -> None:
    with attempt("paddle", ["backward pass"]):
        for owner in (Tensor, paddle.autograd):
            patching.wrap(owner, "backward", _backward)


@functools.cache
def watch() -> None:
    """Start to save norm statistics. Only `skip` and the eager parts of a `to_static` call need that."""
    with attempt("paddle", ["skipped steps"]):
        for module, is_legacy in kernels.modules():
            for name in _BATCH_NORMS:
                if hasattr(module, name):
                    wrapt.wrap_function_wrapper(module, name, functools.partial(_batch_norm, is_legacy))
