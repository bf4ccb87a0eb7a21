"""How the core reads MindSpore's tensors and asks what MindSpore is doing."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.remedies import host
from safeops._backends.mindspore.symbols import TENSORS, Symbol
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
_MISSING_KERNEL = re.compile(r"The kernel \w+ unregistered|Unsupported op \[|Not found op \w+ on device")
_device_types: dict[str, tuple[str]] = {}


def device_types() -> tuple[str]:
    """An op runs on the context's device, wherever its tensors were made."""
    target = internals.device_target()
    if target not in _device_types:
        _device_types[target] = (catalog.device_type(target),)
    return _device_types[target]


def numpy_type(dtype: Any) -> np.dtype[Any]:
    return np.dtype(str(dtype).lower())


class GraphTraits(NamedTuple):
    differentiates: bool
    holds_steps: bool = False  # it has an optimizer, and leaves out that optimizer's step after a fault


class _Thread(threading.local):
    graph: GraphTraits | None = None


thread = _Thread()


@contextmanager
def in_graph(traits: GraphTraits) -> Iterator[None]:
    """What the core asks meanwhile is about a graph, and not about an eager call."""
    outer, thread.graph = thread.graph, traits
    try:
        yield
    finally:
        thread.graph = outer


def records_gradient() -> bool:
    """Whether this call is part of a function that is being differentiated."""
    return bool((thread.graph and thread.graph.differentiates) or internals.eager_executor().grad_flag())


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
        return isinstance(value, TENSORS)

    def is_floating(self, tensor: Any) -> bool:
        return tensor.dtype in FLOATS

    def device(self, tensor: Any) -> str:
        (kind,) = device_types()
        return kind if kind == "cpu" else f"{kind}:{ms.get_context('device_id')}"

    def has_values(self, tensor: Any) -> bool:
        readable = tensor.dtype in FLOATS or tensor.dtype in INTEGERS or tensor.dtype == ms.bool_
        return readable and not any(size < 0 for size in tensor.shape)  # a placeholder has dimensions of -1

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        if isinstance(tensor, Symbol):  # a graph derives its values on the device
            return tensor  # type: ignore[return-value]
        if isinstance(tensor, (np.ndarray, np.generic)):  # what a rule derived on the host
            return np.asarray(tensor)
        if _BFLOAT16 is not ms.float32 and tensor.dtype == _BFLOAT16 and not isinstance(tensor, _HostView):
            tensor = tensor.astype(ms.float32)
        return np.asarray(tensor.asnumpy())

    def from_numpy(self, array: NDArray[Any], like: Any) -> Any:
        return ms.Tensor(array)

    def replacement(self, array: NDArray[Any], like: Any) -> Any:
        # As an op's result: 2.0 fails if a first gradient meets a constant where a later one meets an input.
        return ops.Identity()(ms.Tensor(array, like.dtype))

    def is_integer(self, tensor: Any) -> bool:
        return tensor.dtype in INTEGERS

    def is_mask(self, tensor: Any) -> bool:
        return bool(tensor.dtype == ms.bool_)

    def sliceable(self, tensor: Any) -> Any:
        if isinstance(tensor, Symbol):
            return tensor
        return _HostView(functools.cache(lambda: self.to_numpy(tensor)), tensor.shape, tensor.dtype)

    def steps(self, operand: Any) -> Any:
        return operand.steps() if isinstance(operand, Symbol) else super().steps(operand)

    def without_padding(self, rows: Any, lengths: Any) -> Any:
        return rows.without_padding(lengths) if isinstance(rows, Symbol) else super().without_padding(rows, lengths)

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
        graph = thread.graph
        if graph is None and not mode.votes:
            return "" if mode.at_reads else "MindSpore's eager checks are read on the host"
        if mode.votes and internals.has_peers() and not (graph and graph.holds_steps):
            return "MindSpore's ranks can drop a step together only if one graph holds the check and the optimizer"
        if graph is None and internals.mode() == ms.GRAPH_MODE:
            return "this call is outside the graph that takes the step"
        return None

    def named_layers(self, model: object) -> Iterable[tuple[str, object]] | None:
        built = isinstance(model, nn.Cell) and "_cells" in vars(model)
        return model.cells_and_names() if built else None  # type: ignore[attr-defined]


BACKEND = MindSporeBackend()
