"""How the core reads torch's tensors and asks what torch is doing."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable

import torch

from safeops._backends.torch import internals, reading, replacements
from safeops._core import catalog
from safeops._core.backend import IN_LOADER_WORKER, Backend
from safeops._core.checks.guards import Guard
from safeops._core.checks.rules import Bound, Number
from safeops._core.runtime.modes import Mode
from safeops._core.runtime.state import state

if TYPE_CHECKING:
    from numpy.typing import NDArray

MASK_TYPES = (torch.bool, torch.uint8)
ENGINE_MODULES = frozenset({"torch.autograd", "torch.autograd.graph"})
"""During a backward pass, a call that comes straight from one of these is a built-in gradient's."""
STRICTER_GRADIENT = "IndexFillBackward1"
"""Its op accepts negative indices, yet this gradient does not. So its calls are checked like any other."""

_INTEGERS = frozenset({torch.int64, torch.int32, torch.uint8})
_ACCELERATORS = ("cuda", "npu", "xpu", "mlu")
# Older MPS says so in plain errors: github.com/pytorch/pytorch issues 94515, 91565 and 86319.
_MPS_LACKS_INT64 = re.compile(r"(?=.*MPS).*(int64|Long dtype)")
_NO_DISPATCH = getattr(torch.Tensor, "__torch_dispatch__", None)  # torch 1.11 has none


class TorchBackend(Backend):
    name = "torch"
    device_ops = reading.TorchOps()

    def __init__(self) -> None:
        self._origins: dict[type, str | None] = {}

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def is_floating(self, tensor: Any) -> bool:
        return bool(tensor.is_floating_point())

    def is_integer(self, tensor: Any) -> bool:
        return tensor.dtype in _INTEGERS

    def is_mask(self, tensor: Any) -> bool:
        return tensor.dtype in MASK_TYPES

    def device(self, tensor: Any) -> str:
        return str(tensor.device)

    def has_values(self, tensor: Any) -> bool:
        return (
            tensor.layout == torch.strided
            and not (tensor.is_meta or tensor.is_quantized or tensor.is_complex())
            and not getattr(tensor, "is_nested", False)
            and getattr(type(tensor), "__torch_dispatch__", None) is _NO_DISPATCH  # such as a fake tensor or DTensor
            and not internals.is_transformed(tensor)
        )

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        return reading.to_numpy(tensor)

    def from_numpy(self, array: NDArray[Any], like: Any) -> Any:
        return torch.from_numpy(array).to(like.device)

    def unflattened(self, tensor: Any, rows: int) -> Any:
        whole = internals.base_of(tensor)
        fits = whole is not None and whole.dim() == 2 and len(whole) == rows and whole.numel() == tensor.numel()
        return whole if fits and whole.is_contiguous() else tensor

    def operand(self, tensor: Any) -> Any:
        return tensor

    def steps(self, operand: Any) -> Any:
        return operand.diff(prepend=operand[..., :1])

    def without_padding(self, rows: Any, lengths: Any) -> Any:
        ends = torch.as_tensor(lengths).to(rows.device, non_blocking=rows.device.type != "cpu")
        return rows.masked_fill(torch.arange(rows.shape[1], device=rows.device) >= ends[:, None], 0)

    def surely(self, condition: Any) -> bool:
        return condition if isinstance(condition, bool) else internals.is_known(condition)

    def is_empty(self, tensor: Any) -> bool:
        return self.surely(tensor.numel() == 0)

    def whole(self, number: Any) -> Any:
        return number

    def stored(self, tensor: Any) -> Any:
        return reading.stored(tensor)

    def version(self, tensor: Any) -> int | None:
        has_gradient = torch.is_grad_enabled() or self.in_backward()
        return internals.version_of(tensor) if has_gradient and not tensor.is_inference() else None

    def suspects(self, bounds: Sequence[Bound]) -> list[Bound]:
        try:
            return reading.suspects(bounds)
        except (RuntimeError, TypeError) as error:  # the device may lack a kernel that the check is made of
            if not isinstance(error, NotImplementedError) and not _MPS_LACKS_INT64.search(str(error)):
                raise
            return super().suspects(bounds)

    def harmless(self, bound: Bound, source: Any, value: Number) -> Any:
        return replacements.harmless(bound, source, value)

    def on_host(self, guard: Guard, launch: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return launch.on_host(guard, args, kwargs)  # each of torch's is a `remedies.host.Launcher`

    def without_writing(self, target: Any, write: Callable[[], Any]) -> Any:
        """It runs and is taken back, since DDP waits for the gradient of every weight that the write's values used."""
        before = target.detach().clone()
        result = write()
        target.data.copy_(before)
        return result

    def synchronize(self, device: str) -> None:
        if device != "cpu":
            getattr(torch, device).synchronize()

    def device_names(self, device: str) -> Iterable[str]:
        module = getattr(torch, device)
        return map(module.get_device_name, range(module.device_count()))

    def may_sync(self, device: str) -> bool:
        capturing = getattr(getattr(torch, device, None), "is_current_stream_capturing", None)
        return capturing is None or not capturing()

    def is_tracing(self) -> bool:
        return bool(internals.is_compiling() or torch.jit.is_tracing())

    def in_backward(self) -> bool:
        return bool(internals.graph_task() != -1)

    def backward_origin(self) -> str | None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_globals.get("__name__", "").startswith("safeops."):
            frame = frame.f_back
        if frame is not None and frame.f_globals.get("__name__") not in ENGINE_MODULES:
            return None  # a hook, a custom function, or a checkpoint's second forward pass
        node = type(internals.autograd_node())
        if node not in self._origins:
            self._origins[node] = _forward_op(node.__name__)
        return self._origins[node]

    def why_not_wait(self, mode: Mode) -> str | None:
        if torch.utils.data.get_worker_info() is not None:
            return IN_LOADER_WORKER
        # A program that goes on after bad input may index with it. Only the CPU, or a guarded `t[i]`, survives that.
        for name in _ACCELERATORS if state.status.get(("torch", "index")) else ():
            if getattr(vars(torch).get(name), "is_initialized", bool)():
                return f"t[i] cannot be guarded in this torch, so going on with bad input could fault the {name} device"
        return None

    def named_layers(self, model: object) -> Iterable[tuple[str, object]] | None:
        built = isinstance(model, torch.nn.Module) and internals.is_built(model)
        return model.named_modules() if built else None  # type: ignore[attr-defined]

    def inner_layer(self, layer: object) -> Any:
        if isinstance(layer, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
            return layer.module
        return internals.original_module(layer) if isinstance(layer, torch.nn.Module) else None

    def decorate(self, function: Callable[..., Any], wrapper: Any) -> Any:
        wrapper.__prepare_scriptable__ = lambda: function  # TorchScript compiles the function, not our wrapper
        return wrapper


def _forward_op(node: str) -> str | None:
    """`index_select` for `IndexSelectBackward0`."""
    if node == STRICTER_GRADIENT:
        return None
    op = re.sub(r"(?<!^)(?=[A-Z])", "_", node.partition("Backward")[0]).lower()
    return op if op in catalog.OPS else ""


BACKEND = TorchBackend()
