"""The `cpu` remedy: run a Paddle op on the host, and bring back its results, its writes and its gradients."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from safeops._backends.paddle import tensors
from safeops._core import containers
from safeops._core.checks.guards import Guard, Launch


class _Move(paddle.autograd.PyLayer):
    """`Tensor.cpu` and `Tensor.to` cut the gradient in some releases, without a word."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, place: Any) -> Tensor:
        context.origin = tensor.place
        return tensors.copy(tensor, place, blocking=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return tensors.copy(gradient, context.origin, blocking=True)


def _moved(tensor: Tensor, place: Any) -> Tensor:
    return tensors.copy(tensor, place, blocking=True) if tensor.stop_gradient else _Move.apply(tensor, place)


def _destination(inputs: list[Tensor]) -> Any:
    places = [tensor.place for tensor in inputs if ":" in tensors.device(tensor)]
    return places[0] if places else tensors.current_place()  # the input was in pinned memory


def run(guard: Guard, launch: Launch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    inputs = [leaf for _, leaf in containers.leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if all(tensors.device(tensor) == "cpu" for tensor in inputs):
        return launch(*args, **kwargs)
    target, out = _target(args, kwargs) if guard.writes else None, kwargs.get("out")
    place = _destination(inputs) if target is None else target.place
    kwargs = {name: value for name, value in kwargs.items() if name != "out"}
    # Few CPU kernels take half precision, so it is widened for the call.
    half = next((tensor.dtype for tensor in inputs[:2] if tensor.dtype in tensors.HALVES), None)
    if inputs[0].dtype in (paddle.float32, paddle.float64) or tensors.autocasts_to_float32(_kernel(launch)):
        half = None

    def down(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = _moved(value, tensors.CPU)
        return value.astype("float32") if value.dtype in tensors.HALVES else value

    def up(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return _moved(value.astype(half) if half is not None and value.dtype == paddle.float32 else value, place)

    with tensors.without_autocast():
        with tensors.on_cpu():
            host_args, host_kwargs = containers.mapped(down, (args, kwargs))
            result = (guard.host or launch)(*host_args, **host_kwargs)
            returned = containers.mapped(up, result if target is None else _target(host_args, host_kwargs))
        if target is not None:
            if 0 not in target.shape:
                target[...] = returned  # unlike `copy_`, it keeps gradients and writes through a view
            return None if result is None else target
        if out is not None:
            paddle.assign(returned, out)
            return out
        return returned


def _kernel(launch: Launch) -> str:
    return str(getattr(launch, "__name__", ""))


def _target(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs.get("x", kwargs.get("input"))
