"""The simulated device's kernels: Paddle's CPU kernels, made to misbehave for tensors on the device."""

from __future__ import annotations

import ctypes
import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Callable

import paddle
import wrapt
from paddle import Tensor, _C_ops, _legacy_C_ops

from safeops._core import catalog, containers

# Listed apart from the backend's tables, so that a kernel which those miss still misbehaves.
_KERNELS = {
    "index": "",
    "index_put": "index_put index_put_",
    "gather": "gather take_along_axis index_sample",
    "gather_nd": "gather_nd",
    "scatter": "scatter scatter_ put_along_axis put_along_axis_",
    "scatter_add": "scatter_nd_add",
    "index_select": "index_select",
    "index_add": "index_add index_add_",
    "embedding": "embedding lookup_table_v2",
    "one_hot": "one_hot one_hot_v2",
    "nll_loss": "nll_loss",
    "cross_entropy": "cross_entropy_with_softmax softmax_with_cross_entropy",
    "binary_cross_entropy": "bce_loss",
    "binary_cross_entropy_with_logits": "sigmoid_cross_entropy_with_logits",
    "ctc_loss": "warpctc",
    "multinomial": "multinomial",
    "bernoulli": "bernoulli",
    "poisson": "poisson",
    "repeat_interleave": "repeat_interleave_with_tensor_index",
    "max_unpool": "unpool unpool3d",
    "segment_reduce": "segment_pool",
    "roi_align": "roi_align",
    "roi_pool": "roi_pool",
    "ps_roi_pool": "psroi_pool",
    "nms": "nms",
    "multiclass_nms": "multiclass_nms3",
    "matrix_nms": "matrix_nms",
    "nonzero": "nonzero where_index",
    "masked_select": "masked_select",
}
_INDEX_TYPES = (paddle.int32, paddle.int64)
_GARBAGE = 0x5A5A5A5A


class Device:
    def __init__(self, name: str, library: ctypes.CDLL) -> None:
        self.name = name
        self.launches: Counter[str] = Counter()
        """How often each op's kernel has run on the device."""
        self._faulted = ctypes.c_int.in_dll(library, "safeops_faulted")
        self._defects: dict[str, str] = {}
        for op, names in _KERNELS.items():
            for module in (_C_ops, _legacy_C_ops):
                for kernel in names.split():
                    if hasattr(module, kernel):
                        _wrap_innermost(module, kernel, functools.partial(self._kernel, op))
        _wrap_innermost(Tensor, "_getitem_dygraph", functools.partial(self._subscript, "index"))
        _wrap_innermost(Tensor, "_setitem_dygraph", functools.partial(self._subscript, "index_put"))
        if hasattr(_C_ops, "run_program"):
            _wrap_innermost(_C_ops, "run_program", self._program)

    def declare(self, defects: Mapping[str, Iterable[str]]) -> None:
        self._defects = {
            catalog.choice(op, _KERNELS, defect): defect
            for defect, ops in defects.items()
            for op in (ops.split(",") if isinstance(ops, str) else ops)
        }
        paddle.set_flags({"FLAGS_use_stride_kernel": False})
        self.reset()

    def reset(self) -> None:
        """Revive the device and zero its counters. Declared defects stay."""
        self._faulted.value = 0
        self.launches.clear()

    def _holds_any(self, arguments: Any) -> bool:
        return any(f"({self.name}:" in str(tensor.place) for tensor in _tensors(arguments))

    def _kernel(self, op: str, kernel: Callable[..., Any], _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._holds_any((args, kwargs)):
            return kernel(*args, **kwargs)
        if op == "index_put" and len(args) > 1:
            args = (args[0], containers.mapped(_on_cpu, args[1]), *args[2:])
        result = self._launch(op, kernel, args, kwargs)
        # Ascend's `scatter` counts from the end, but the gather in its gradient does not.
        is_ascends_scatter = self.name == "npu" and kernel.__name__ in ("scatter", "scatter_")
        if is_ascends_scatter and not args[2].stop_gradient and not result.stop_gradient and (args[1] < 0).any():
            result.register_hook(lambda _: setattr(self._faulted, "value", 1))
        return result

    def _program(self, kernel: Callable[..., Any], _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A static program's kernels all fall back to the CPU here. A device would leave their results on itself."""
        results = kernel(*args, **kwargs)
        if not isinstance(results, list) or not paddle.get_device().startswith(f"{self.name}:"):
            return results
        place = paddle.CustomPlace(self.name, 0)
        return [each._copy_to(place, True) if each.stop_gradient else each for each in results]

    def _subscript(self, op: str, kernel: Callable[..., Any], x: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        indices = [item for _, item in containers.leaves(args[0]) if getattr(item, "shape", None)]
        if not indices or not self._holds_any((x, args)):
            return kernel(*args, **kwargs)
        if len(args) > 1:
            args = (containers.mapped(_on_cpu, args[0]), *args[1:])
        if op not in self._defects and any(str(index.dtype).endswith("bool") for index in indices):
            op = "nonzero"  # which is how Paddle applies a mask
        return self._launch(op, kernel, args, kwargs, written=x if len(args) > 1 else None)

    def _launch(self, op: str, kernel: Callable[..., Any], args: Any, kwargs: Any, written: Any = None) -> Any:
        defect = self._defects.get(op)
        if defect == "missing":
            raise RuntimeError(f"(NotFound) The kernel with key ({self.name}) of kernel `{op}` is not registered.")
        self.launches[op] += 1
        try:
            result = kernel(*args, **kwargs)
        except (IndexError, ValueError):
            # The CPU kernel refused an index, where a device would run on and fault. Any other mistake fails again.
            result, defect = kernel(*containers.mapped(_without_indices, args), **kwargs), "faulting"
        if defect == "faulting":
            self._faulted.value = 1
        elif defect is not None:
            for tensor in _tensors((result, written)):
                _spoil(tensor, defect, paddle.CustomPlace(self.name, 0))
        return result


def _wrap_innermost(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """A device lies below safeops' guards, even if those were installed first."""
    while isinstance(getattr(owner, name), wrapt.FunctionWrapper):
        owner, name = getattr(owner, name), "__wrapped__"
    setattr(owner, name, wrapt.FunctionWrapper(getattr(owner, name), wrapper))


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in containers.leaves(value) if isinstance(leaf, Tensor)]


def _on_cpu(index: Any) -> Any:
    """Paddle 2.6 leaves the indices of `index_put` on the device when it runs that op on the CPU, and may crash."""
    return index.cpu() if isinstance(index, Tensor) else index


def _without_indices(value: Any) -> Any:
    return value * 0 if isinstance(value, Tensor) and value.shape and value.dtype in _INDEX_TYPES else value


def _spoil(tensor: Tensor, defect: str, place: Any) -> None:
    """Overwrite the values behind autograd's back, as a kernel would."""
    if 0 not in tensor.shape:
        values = tensor.numpy()
        if defect == "zeroed":
            values[...] = 0
        elif values.dtype.kind == "b":
            values = ~values
        else:
            values += _GARBAGE if tensor.dtype in _INDEX_TYPES else 1
        tensor.get_tensor().set(values, place)
