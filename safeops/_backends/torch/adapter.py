"""How the core reads torch's tensors and asks what torch is doing."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable

import torch

from safeops._backends.torch import host, mechanism, reading, skip_phase
from safeops._core import catalog
from safeops._core.backend import IN_LOADER_WORKER, Backend
from safeops._core.guards import Guard
from safeops._core.rules import Bound, Number

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from safeops._core.loss import LossSpec

# Private, since torch 1.13, 2.0 and 2.0. Without them a gradient's ops count as any other call.
_graph_task = getattr(torch._C, "_current_graph_task_id", lambda: -1)
_autograd_node = getattr(torch._C, "_current_autograd_node", lambda: None)
_is_transformed = getattr(getattr(torch._C, "_functorch", None), "is_functorch_wrapped_tensor", lambda tensor: False)
# Public since torch 2.3. The private one, which torch.compile knows too, is in 2.0 to 2.2.
is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or getattr(
    torch._utils, "is_compiling", lambda: False
)

_ENGINE_ENTRIES = frozenset({"torch.autograd", "torch.autograd.graph"})
_NO_DISPATCH = getattr(torch.Tensor, "__torch_dispatch__", None)  # torch 1.11 has none
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def device_types(arguments: Any) -> tuple[str, ...]:
    # By type, not `is_cuda`: torch_npu's `transfer_to_npu` aliases that.
    return tuple(dict.fromkeys(device.type for device in host.devices_of(arguments)))


class TorchBackend(Backend):
    name = "torch"
    rows = reading.Rows()

    def __init__(self) -> None:
        self._origins: dict[type, str | None] = {}

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def is_floating(self, tensor: Any) -> bool:
        return bool(tensor.is_floating_point())

    def device(self, tensor: Any) -> str:
        return str(tensor.device)

    def has_values(self, tensor: Any) -> bool:
        return (
            tensor.layout == torch.strided
            and not (tensor.is_meta or tensor.is_quantized or tensor.is_complex())
            and not getattr(tensor, "is_nested", False)
            and getattr(type(tensor), "__torch_dispatch__", None) is _NO_DISPATCH  # such as a fake tensor or DTensor
            and not _is_transformed(tensor)
        )

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        tensor = tensor.detach().cpu()
        if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
            tensor = tensor.float()
        array: NDArray[Any] = tensor.resolve_neg().numpy()
        return array

    def from_numpy(self, array: NDArray[Any], like: Any) -> Any:
        return torch.from_numpy(array).to(like.device)

    def filled(self, tensor: Any, value: Number) -> Any:
        # Filling a clone keeps the tensor in autograd's graph, so every rank reduces the same gradients.
        return tensor.clone(memory_format=torch.contiguous_format).fill_(value)

    def suspects(self, bounds: Sequence[Bound]) -> list[Bound]:
        try:
            return reading.suspects(bounds)
        except NotImplementedError:  # the device lacks a kernel that the check is made of
            return super().suspects(bounds)

    def on_host(self, guard: Guard, launch: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return host.run(guard, launch, args, kwargs)

    def synchronize(self, device: str) -> None:
        if device != "cpu":
            getattr(torch, device).synchronize()

    def may_sync(self, device: str) -> bool:
        capturing = getattr(getattr(torch, device, None), "is_current_stream_capturing", None)
        return capturing is None or not capturing()

    def is_tracing(self) -> bool:
        return bool(is_compiling() or torch.jit.is_tracing())

    def in_backward(self) -> bool:
        return bool(_graph_task() != -1)

    def backward_origin(self) -> str | None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_globals.get("__name__", "").startswith("safeops."):
            frame = frame.f_back
        if frame is not None and frame.f_globals.get("__name__") not in _ENGINE_ENTRIES:
            return None  # a hook, a custom function, or a checkpoint's second forward pass
        node = type(_autograd_node())
        if node not in self._origins:
            self._origins[node] = _forward_op(node.__name__)
        return self._origins[node]

    def is_training(self) -> bool:
        return bool(torch.is_grad_enabled() or self.in_backward() or skip_phase.is_within_training_pass())

    def why_not_wait(self, mode: str) -> str | None:
        if torch.utils.data.get_worker_info() is not None:
            return IN_LOADER_WORKER
        return mechanism.why_not_wait() or (skip_phase.why_no_vote() if mode == "skip" else None)

    def named_layers(self, model: object) -> Iterable[tuple[str, object]] | None:
        built = isinstance(model, torch.nn.Module) and "_modules" in vars(model)
        return model.named_modules() if built else None  # type: ignore[attr-defined]

    def decorate(self, function: Callable[..., Any], wrapper: Any, loss: LossSpec | None) -> Any:
        wrapper.__prepare_scriptable__ = lambda: function  # TorchScript compiles the function, not our wrapper
        return wrapper


def _forward_op(node: str) -> str | None:
    """`index_select` for `IndexSelectBackward0`."""
    if node == "IndexFillBackward1":  # it accepts negative indices, yet a tensor value's gradient does not
        return None
    op = re.sub(r"(?<!^)(?=[A-Z])", "_", node.partition("Backward")[0]).lower()
    return op if op in catalog.OPS else ""


BACKEND = TorchBackend()
