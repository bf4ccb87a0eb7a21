"""How the core reads Paddle's tensors and asks what Paddle is doing."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Callable

import numpy as np
import paddle

from safeops._backends.paddle import reading, tensors, writes
from safeops._backends.paddle.remedies import host
from safeops._core.backend import IN_LOADER_WORKER, Backend
from safeops._core.checks import violations
from safeops._core.checks.guards import Cancel, Guard, Launch
from safeops._core.checks.rules import Bound, Number, Rule
from safeops._core.runtime import nesting
from safeops._core.runtime.modes import Mode
from safeops._core.runtime.records import SMALL

if TYPE_CHECKING:
    from numpy.typing import NDArray

_is_capturing = getattr(tensors.core, "is_cuda_graph_capturing", lambda: False)  # private, since 2.2


class PaddleBackend(Backend):
    """An index may be a NumPy array, so the methods that checks use take one in place of a tensor."""

    name = "paddle"
    device_ops = reading.PaddleOps()

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, paddle.Tensor)

    def read(self, flat: Sequence[Any]) -> Sequence[NDArray[Any]]:
        return [self.to_numpy(each) for each in flat] if self.device(flat[0]) == "cpu" else super().read(flat)

    def is_floating(self, tensor: Any) -> bool:
        return tensor.dtype in tensors.FLOATS

    def device(self, tensor: Any) -> str:
        return "cpu" if isinstance(tensor, np.ndarray) else tensors.device(tensor)

    def has_values(self, tensor: Any) -> bool:
        is_complex = tensor.dtype in (paddle.complex64, paddle.complex128)
        return bool(tensors.is_dense(tensor) and tensor._is_initialized() and not is_complex)

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        return tensor if isinstance(tensor, np.ndarray) else tensors.to_numpy(tensor)

    def from_numpy(self, array: NDArray[Any], like: Any) -> Any:
        return paddle.to_tensor(array, place=like.place)

    def is_integer(self, tensor: Any) -> bool:
        return tensor.dtype.kind == "i" if type(tensor) is np.ndarray else tensor.dtype in tensors.INTEGERS

    def is_mask(self, tensor: Any) -> bool:
        return bool(tensor.dtype.kind == "b" if isinstance(tensor, np.ndarray) else tensor.dtype == paddle.bool)

    def operand(self, tensor: Any) -> Any:
        return tensor

    def without_padding(self, rows: Any, lengths: Any) -> Any:
        return tensors.without_padding(rows, lengths)

    def replacement(self, array: NDArray[Any], like: Any) -> Any:
        if isinstance(like, np.ndarray):
            return array
        replacement = paddle.to_tensor(array, dtype=like.dtype, place=like.place)
        replacement.stop_gradient = like.stop_gradient  # so that the loss still has a backward pass
        return replacement

    def harmless(self, bound: Bound, source: Any, value: Number) -> Any:
        if self.device(source) == "cpu":
            return super().harmless(bound, source, value)
        return reading.harmless(bound, source, value)

    def suspects(self, bounds: Sequence[Bound]) -> list[Bound]:
        found, remote = [], []
        for bound in bounds:
            if self.device(bound.values) != "cpu":
                remote.append(bound)
            elif not _holds(bound.rule, self.to_numpy(bound.values)):
                found.append(bound)
        if not remote:
            return found
        broken = {*map(id, found), *map(id, self._broken([bound for bound in remote if 0 not in bound.values.shape]))}
        return [bound for bound in bounds if id(bound) in broken]

    def _broken(self, remote: list[Bound]) -> list[Bound]:
        if len(remote) > 1 or (remote and math.prod(remote[0].values.shape) > SMALL):
            try:
                return list(itertools.compress(remote, reading.are_broken(remote)))
            except RuntimeError as error:  # the device may lack a kernel that the check is made of
                if not self.is_missing_kernel(error):
                    raise
        return [bound for bound in remote if not _holds(bound.rule, self.to_numpy(bound.values))]

    def canceller(self, target: Any) -> Cancel | None:
        return writes.cancel if writes.can_cancel(target) else None

    def on_host(self, guard: Guard, launch: Launch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return host.run(guard, launch, args, kwargs)

    def is_missing_kernel(self, error: Exception) -> bool:
        return isinstance(error, RuntimeError) and "(NotFound)" in str(error) and "kernel" in str(error)

    def synchronize(self, device: str) -> None:
        if device == "cuda":
            paddle.device.cuda.synchronize()
        elif device != "cpu":
            current = paddle.get_device()
            paddle.device.synchronize(current if current.startswith(f"{device}:") else device)

    def device_names(self, device: str) -> Iterable[str]:
        if device == "cuda":
            return map(paddle.device.cuda.get_device_name, range(paddle.device.cuda.device_count()))
        return [paddle.device.get_device_name(device)]  # recent releases only

    def may_sync(self, device: str) -> bool:
        return device == "cpu" or not _is_capturing()

    def is_tracing(self) -> bool:
        return not paddle.in_dynamic_mode()

    def why_not_wait(self, mode: Mode) -> str | None:
        if paddle.io.get_worker_info() is not None:
            return IN_LOADER_WORKER
        if nesting.thread.stepping:
            return "an optimizer is running its closure, and may have moved the weights already"
        return None

    def named_layers(self, model: object) -> Iterable[tuple[str, object]] | None:
        built = isinstance(model, paddle.nn.Layer) and "_sub_layers" in vars(model)
        return model.named_sublayers(include_self=True) if built else None  # type: ignore[attr-defined]

    def decorate(self, function: Callable[..., Any], wrapper: Any) -> Any:
        with contextlib.suppress(ValueError):  # a built-in may have none
            wrapper.__signature__ = inspect.signature(function)  # `to_static` does not follow `__wrapped__` for it
        return wrapper


def _holds(rule: Rule, values: NDArray[Any]) -> bool:
    # The close look happens here, or an ignored label would cost the core a second copy.
    return violations.examine(rule, values) is None


BACKEND = PaddleBackend()
