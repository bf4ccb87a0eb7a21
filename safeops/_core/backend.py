"""What the core needs from a framework: how to read a tensor, move it, and tell what is running.

The defaults work through NumPy, so a new backend starts with the abstract methods alone.
"""

from __future__ import annotations

import abc
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Callable

from safeops._core.checks import violations
from safeops._core.checks.guards import Cancel, Guard, Launch
from safeops._core.checks.messages import Layer
from safeops._core.checks.rules import ELEMENT, Bound, Number
from safeops._core.checks.tensors import Tensors
from safeops._core.runtime import location, replacing
from safeops._core.runtime.modes import Mode
from safeops._core.runtime.records import DeviceOps

if TYPE_CHECKING:
    from numpy.typing import NDArray

IN_LOADER_WORKER = "a DataLoader worker takes no optimizer step, at which the fault could raise"
"""A reason for `Backend.why_not_wait` that frameworks share."""


class Backend(Tensors):
    name: str
    device_ops: DeviceOps | None = None
    """How to keep a check's result on the device. Without it, a waiting mode reads each check at once."""

    @abc.abstractmethod
    def device(self, tensor: Any) -> str:
        """`cpu`, or the device's safeops name and number, such as `cuda:0`."""

    @abc.abstractmethod
    def on_host(self, guard: Guard, launch: Launch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The `cpu` remedy: run the op on the host and return to the device, with gradients and aliasing."""

    def has_values(self, tensor: Any) -> bool:
        """False for a tensor that cannot be read, such as one that a tracer made."""
        return True

    def stored(self, tensor: Any) -> Any:
        """Each stored value once, in as many dimensions: an index is often expanded a thousandfold."""
        return tensor

    def version(self, tensor: Any) -> int | None:
        """A count of the writes to a tensor that a gradient may be given again. None if there is no such thing."""
        return None

    def read(self, tensors: Sequence[Any]) -> Sequence[NDArray[Any]]:
        """Flat tensors of one device, on the host, in as few syncs as the framework allows."""
        return self.device_ops.read(tensors) if self.device_ops else [self.to_numpy(tensor) for tensor in tensors]

    def suspects(self, bounds: Sequence[Bound]) -> list[Bound]:
        """The bounds that may be broken, in order; the core then looks closely. One host sync at most."""
        return [bound for bound in bounds if violations.examine(bound.rule, self.to_numpy(bound.values))]

    def harmless(self, bound: Bound, source: Any, value: Number) -> Any:
        """A replacement for `source`, in which what breaks the bound is replaced as `replacing` says."""
        import numpy as np

        array, rule = self.to_numpy(source), bound.rule
        if rule.kind in ("offset", "first_offset", "offset_step"):
            return self.replacement(replacing.offsets(rule, array), source)
        with np.errstate(invalid="ignore", over="ignore"):
            culprits = bound.culprits(source, lambda tensor: violations.comparable(self.to_numpy(tensor)))
            is_number = bound.blames == ELEMENT and array.dtype.kind != "b"
            takes_nearest = is_number and replacing.takes_nearest(rule, array.dtype.kind == "f")
            replaced = np.array(array)  # it keeps the order of the strides
            np.copyto(replaced, replacing.nearest(rule, array, value) if takes_nearest else value, "unsafe", culprits)
        return self.replacement(replaced, source)

    def replacement(self, array: NDArray[Any], like: Any) -> Any:
        """`array` as a tensor that can be passed in place of `like`."""
        return self.from_numpy(array, like)

    def canceller(self, target: Any) -> Cancel | None:
        """A `Guard.cancel` that serves any op which writes to `target` in place."""
        return None

    def without_writing(self, target: Any, write: Callable[[], Any]) -> Any:
        """The result of a refused write to `target`, which must keep its values. `write` has harmless indices."""
        return target

    def is_missing_kernel(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError)

    def synchronize(self, device: str) -> None:
        """Wait for a device of this type, and raise the framework's error if it has faulted."""
        raise NotImplementedError

    def device_names(self, device: str) -> Iterable[str]:
        """What the framework calls each device of this type. Asked only once such a device is in use."""
        return ()

    def may_sync(self, device: str) -> bool:
        """False while a graph is captured on a device of this type."""
        return True

    def is_tracing(self) -> bool:
        """Whether a compiler is running the caller's Python to record it."""
        return False

    def in_backward(self) -> bool:
        return False

    def backward_origin(self) -> str | None:
        """During backward, the forward op whose built-in gradient makes this call ("" if unknown), else None."""
        return None

    def why_not_wait(self, mode: Mode) -> str | None:
        """Why a fault cannot wait for a sync point here. It then raises at once."""
        return None

    def named_layers(self, model: object) -> Iterable[tuple[str, object]] | None:
        """The paths and layers of a model, or None if `model` is not one of this framework's."""
        return None

    def inner_layer(self, layer: object) -> Any:
        """The layer that this one hands its arguments to, as a compiled or parallel one does, or None."""
        return None

    def decorate(self, function: Callable[..., Any], wrapper: Callable[..., Any]) -> Any:
        """The last word on what `guard` or `safe_loss` returns for `function`, for a compiler's sake."""
        return wrapper

    def current_layer(self) -> Layer | None:
        """The innermost layer on the stack, with its path from the outermost model that holds it."""
        models = [model for model in location.selves() if self.named_layers(model) is not None]
        for model in reversed(models):
            for path, layer in self.named_layers(model) or ():
                if layer is models[0]:
                    return Layer(path or None, type(layer).__name__)
        return Layer(None, type(models[0]).__name__) if models else None


class NumpyBackend(Backend):
    """Plain arrays, which `safe_loss` and `safeops.ops` accept too."""

    name = "numpy"

    def is_tensor(self, value: object) -> bool:
        import numpy as np

        return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf"

    def is_floating(self, tensor: Any) -> bool:
        return bool(tensor.dtype.kind == "f")

    def device(self, tensor: Any) -> str:
        return "cpu"

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        import numpy as np

        return np.asarray(tensor)

    def from_numpy(self, array: NDArray[Any], like: Any) -> Any:
        return array

    def on_host(self, guard: Guard, launch: Launch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return launch(*args, **kwargs)
