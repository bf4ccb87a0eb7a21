"""How the core reads MindSpore's tensors and asks what MindSpore is doing."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Callable

import mindspore as ms
import numpy as np
from mindspore import nn

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.remedies import host
from safeops._core import catalog
from safeops._core.backend import Backend
from safeops._core.checks.guards import Guard, Launch
from safeops._core.evidence import events
from safeops._core.runtime import location
from safeops._core.runtime.modes import Mode

if TYPE_CHECKING:
    from numpy.typing import NDArray

_BFLOAT16 = getattr(ms, "bfloat16", ms.float32)
FLOATS = frozenset({ms.float16, ms.float32, ms.float64, _BFLOAT16})
INTEGERS = frozenset({ms.int8, ms.int16, ms.int32, ms.int64, ms.uint8})
IN_COMPILED_STEP = "a compiled step cannot be dropped"
_MISSING_KERNEL = re.compile(r"The kernel \w+ unregistered|Unsupported op \[|Not found op \w+ on device")
_device_types: dict[str, tuple[str]] = {}


def device_types() -> tuple[str]:
    """An op runs on the context's device, wherever its tensors were made."""
    target = internals.device_target()
    if target not in _device_types:
        _device_types[target] = (catalog.device_type(target),)
    return _device_types[target]


def records_gradient() -> bool:
    """Whether this eager call is part of a function that is being differentiated."""
    return bool(internals.eager_executor().grad_flag())


def cannot(op: str, what: str, instead: str) -> None:
    """Warn that something which the user asked for does not reach compiled code."""
    line = location.locate().user
    events.record("suspect", op, line, lambda: f"{op}: {what} (at {line}). {instead}", setting="SAFEOPS_MODE=off")


class _HostView:
    """Columns of a tensor, cut on the host: on the device, each would cost an op and a sync."""

    def __init__(self, read: Callable[[], Any], shape: tuple[int, ...], dtype: Any) -> None:
        self.asnumpy, self.shape, self.dtype = read, shape, dtype

    def __getitem__(self, column: Any) -> _HostView:
        return _HostView(lambda: self.asnumpy()[column], self.shape[:-1], self.dtype)


class MindSporeBackend(Backend):
    name = "mindspore"

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, ms.Tensor)

    def is_floating(self, tensor: Any) -> bool:
        return tensor.dtype in FLOATS

    def device(self, tensor: Any) -> str:
        (kind,) = device_types()
        return kind if kind == "cpu" else f"{kind}:{ms.get_context('device_id')}"

    def has_values(self, tensor: Any) -> bool:
        readable = tensor.dtype in FLOATS or tensor.dtype in INTEGERS or tensor.dtype == ms.bool_
        return readable and min(tensor.shape, default=0) >= 0  # a placeholder has dimensions of -1

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        if isinstance(tensor, (np.ndarray, np.generic)):  # what a rule derived on the host
            return np.asarray(tensor)
        if _BFLOAT16 is not ms.float32 and tensor.dtype == _BFLOAT16 and not isinstance(tensor, _HostView):
            tensor = tensor.astype(ms.float32)
        return np.asarray(tensor.asnumpy())

    def from_numpy(self, array: NDArray[Any], like: Any) -> Any:
        return ms.Tensor(array)

    def replacement(self, array: NDArray[Any], like: Any) -> Any:
        return ms.Tensor(array, like.dtype)

    def is_integer(self, tensor: Any) -> bool:
        return tensor.dtype in INTEGERS

    def is_mask(self, tensor: Any) -> bool:
        return bool(tensor.dtype == ms.bool_)

    def sliceable(self, tensor: Any) -> Any:
        return _HostView(functools.cache(lambda: self.to_numpy(tensor)), tensor.shape, tensor.dtype)

    def on_host(self, guard: Guard, launch: Launch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return host.run(guard.host or launch, args, kwargs)

    def is_missing_kernel(self, error: Exception) -> bool:
        return _MISSING_KERNEL.search(str(error)) is not None

    def synchronize(self, device: str) -> None:
        internals.eager_executor().sync()

    def device_names(self, device: str) -> Iterable[str]:
        return [ms.hal.get_device_name(ms.get_context("device_id"))]  # since 2.3; a process uses one device

    def is_tracing(self) -> bool:
        # Only the decorators ask, and they then step aside, which must not be silent.
        recording = internals.is_recording()
        if recording:
            cannot("guard", "a function that jit captures by trace is not checked", 'Use capture_mode="ast".')
        return recording

    def why_not_wait(self, mode: Mode) -> str | None:
        if not mode.votes:
            return "MindSpore's checks are read on the host"
        if internals.mode() == ms.GRAPH_MODE:
            return IN_COMPILED_STEP
        if internals.has_peers():
            return "MindSpore's ranks cannot vote to drop a step together"
        return None

    def named_layers(self, model: object) -> Iterable[tuple[str, object]] | None:
        built = isinstance(model, nn.Cell) and "_cells" in vars(model)
        return model.cells_and_names() if built else None  # type: ignore[attr-defined]


BACKEND = MindSporeBackend()
