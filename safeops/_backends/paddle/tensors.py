"""Where Paddle's tensors live, and how to compute on them without touching the user's program."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
from paddle import Tensor

from safeops._core import catalog

if TYPE_CHECKING:
    from numpy.typing import NDArray

CPU = paddle.CPUPlace()
INDEX_TYPES = (paddle.int64, paddle.int32)
INTEGERS = (*INDEX_TYPES, paddle.int16, paddle.int8, paddle.uint8)  # ids and labels may be narrow
HALVES = (paddle.float16, paddle.bfloat16)
FLOATS = (paddle.float32, paddle.float64, *HALVES)
_AUTOCAST_NAMES = {"cross_entropy_with_softmax": "softmax_with_cross_entropy", "embedding": "lookup_table_v2"}

# False for sparse and distributed tensors. Since 2.4; before it every tensor that a user held was dense.
is_dense = getattr(Tensor, "is_dense", lambda tensor: True)
# Private. `base` was called `fluid` before 2.6. The tracer holds the state of autocast.
_framework = (getattr(paddle, "base", None) or paddle.fluid).framework
core = _framework.core
current_place = _framework._current_expected_place


# Asking a tensor for its place is the dearest part of intercepting a small op.
_BUILDS = (getattr(paddle, f"is_compiled_with_{kind}", bool) for kind in ("cuda", "xpu", "ipu", "npu", "mlu"))
_CPU_ONLY = not any(is_built() for is_built in _BUILDS) and not paddle.device.get_all_custom_device_type()


def device(tensor: Tensor) -> str:
    if _CPU_ONLY:
        return "cpu"
    try:
        place = tensor.place
    except RuntimeError:  # it has no memory yet, which 2.6 treats as an error
        return "cpu"
    return "cpu" if place.is_cpu_place() else _device_name(str(place))


@functools.cache
def _device_name(place: str) -> str:
    """`cuda:0` for `Place(gpu:0)`. Pinned memory counts as its device's, since that is where Paddle runs its ops."""
    kind, colon, number = place.removeprefix("Place(").removesuffix(")").removesuffix("_pinned").partition(":")
    return catalog.device_type(kind) + colon + number


def device_types(arguments: Iterable[Any]) -> tuple[str, ...]:
    """The device types of a call's tensors, an accelerator first. Empty if we cannot read one of them."""
    found: tuple[str, ...] = ()
    for value in arguments:
        if isinstance(value, Tensor):
            if not is_dense(value):
                return ()
            if _CPU_ONLY:
                found = ("cpu",)
                continue
            kinds: tuple[str, ...] = (device(value).partition(":")[0],)
        elif type(value) is tuple or type(value) is list:
            kinds = device_types(value)
        else:
            continue
        for kind in kinds:
            if kind not in found:
                found = (*found, kind) if kind == "cpu" else (kind, *found)
    return found


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    array: NDArray[Any] = tensor.numpy()
    if array.dtype.char == "H" and tensor.dtype == paddle.bfloat16:  # uint16, the upper half of a float32
        return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return array


def place_name(place: Any) -> str:
    return _device_name(str(place))


def general_place(place: Any) -> Any:
    """Only this class can say what kind of place it is. `CPUPlace` and its kin cannot."""
    general = core.Place()
    general.set_place(place)
    return general


def without_padding(rows: Any, lengths: Any) -> Any:
    is_read = (rows.astype("int64") * 0 + 1).cumsum(1) <= lengths.astype("int64").reshape([-1, 1])
    return rows * is_read.astype(rows.dtype)


@contextmanager
def eagerly() -> Iterator[None]:
    """Paddle's functions run at once in here, even while a program is being built."""
    if paddle.in_dynamic_mode():
        yield
        return
    tracer = paddle.base.dygraph.Tracer()
    tracer._expected_place = current_place()
    with _framework._dygraph_guard(tracer):
        yield


@contextmanager
def on_cpu() -> Iterator[None]:
    """Legacy ops, and any tensor that Paddle makes for itself, go to the current device whatever the input's."""
    current = paddle.get_device()
    paddle.set_device("cpu")
    try:
        yield
    finally:
        paddle.set_device(current)


@contextmanager
def without_autocast() -> Iterator[None]:
    """`auto_cast(False)` would also rebuild the op lists and register hooks."""
    state = _framework._dygraph_tracer()
    level, state._amp_level = state._amp_level, core.AmpLevel.O0
    try:
        yield
    finally:
        state._amp_level = level


def copy(tensor: Tensor, place: Any = None, *, blocking: bool = False) -> Tensor:
    """A copy outside autograd and autocast, on the tensor's own device unless told otherwise."""
    return tensor._copy_to(tensor.place if place is None else place, blocking)  # private, since 2.0


def sharing(stored: Any) -> Tensor:
    """A tensor on the memory of a scope's variable."""
    tensor = Tensor()
    tensor.get_tensor()._share_data_with(stored)
    return tensor


def autocasts_to_float32(kernel: str) -> bool:
    kernel = _AUTOCAST_NAMES.get(kernel, kernel)
    state = _framework._dygraph_tracer()
    return state._amp_level != core.AmpLevel.O0 and kernel in state._get_amp_op_list()[1]
