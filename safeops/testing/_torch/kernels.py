"""The device's kernels: each runs the host's kernel on the same memory."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from safeops._core.runtime.nesting import unguarded
from safeops.testing._simulator import Work
from safeops.testing._torch import bad_input, defects, memory, placement, recurrent
from safeops.testing._torch.bad_input import Arguments
from safeops.testing._torch.host_call import Moved, Overload, describe
from safeops.testing._torch.runtime import DeviceModule

_KEY = "PrivateUse1"
_NO_CONTEXT = contextlib.nullcontext()
# torch would build these from other ops, or look for a vendor's `_overrideable` kernel.
_VENDOR = ("aten::convolution", "aten::convolution_backward", "aten::embedding", "aten::_grouped_mm")
# The host does these by itself, without the device.
_BOOKKEEPING = {"aten::empty", "aten::empty_strided", "aten::resize_", "aten::set_", "aten::record_stream"}
_COMPOSITE_KEYS = (
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutograd",
)


class DeviceKernels:
    """Owns the registrations, which end when their `Library` is collected."""

    def __init__(self, module: DeviceModule) -> None:
        self.simulator = module._simulator
        self._module = module
        self._libraries = {"_": torch.library.Library("_", "IMPL")}
        self._libraries["_"].fallback(lambda op, *a, **k: self._launch(op.name(), *a, **k), _KEY)
        self._register("aten::_copy_from", self._copy)
        for key in ("Conjugate", "Negative"):  # torch would resolve these lazy bits with a copy, for ever
            self._register("aten::_copy_from", torch.library.fallthrough_kernel, key)
        self._register("aten::_efficientzerotensor", torch.ops.aten.zeros.default)
        self._register("aten::scalar_tensor", self._scalar_tensor)
        self._register("aten::set_", lambda tensor: tensor.set_(tensor.new_empty(0)))
        self._register("aten::one_hot", self._composed("aten::one_hot", "CompositeImplicitAutograd"))
        # A Python device cannot pin memory, which data loaders and non-blocking copies ask for.
        self._register("aten::_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
        copy = self._composed("aten::_to_copy", "CompositeExplicitAutograd")
        self._register("aten::_to_copy", functools.partial(_to_copy, copy))
        for name, cell in recurrent.CELLS.items():
            self._register(name, cell)
            self._register(name, cell, f"Autograd{_KEY}")
        for name in memory.METADATA:
            self._register(name, functools.partial(defects.find(name).redispatch, memory.CPU_KEYS))
        # Left to the fallback, `add` would arrive as `empty` and `add.out`: twice the work, and another name.
        for name in (*_VENDOR, *torch._C._dispatch_get_registrations_for_dispatch_key("CPU")):
            if name.startswith("aten::") and not defects.has_kernel(name, _KEY):
                self._register(name, functools.partial(self._launch, name))

    def declare(self, broken: dict[str, str]) -> None:
        """Replace the defects. An op that torch builds from others first needs a kernel to have one."""
        for kernel in broken:
            for name in defects.overloads(kernel):
                key = next((key for key in _COMPOSITE_KEYS if defects.has_kernel(name, key)), None)
                if key and not defects.has_kernel(name, _KEY) and not defects.is_only_composed(name):
                    self._register(name, self._composed(name, key))
        self.simulator._defects = broken

    def _register(self, name: str, kernel: Callable[..., Any], key: str = _KEY) -> None:
        namespace = name.partition("::")[0]
        if namespace not in self._libraries:
            self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
        self._libraries[namespace].impl(name, kernel, key)

    def _launch(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._recorded(name, args, functools.partial(self._compute, name, args, kwargs))

    def _recorded(self, name: str, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        recording = self.simulator._recording
        if recording is None:
            return run()
        start = time.perf_counter()
        result = run()
        work = _work(describe(name), args, result)
        if work is not None:
            recording.work.append(work)
        recording.seconds += time.perf_counter() - start
        return result

    def _compute(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = describe(name)
        simulator = self.simulator
        defect = simulator._launch(op.kernel)
        given = dict(zip(op.parameters, args), **kwargs)
        # Guards that saw the host calls below would hide a guard that is missing on the device.
        with unguarded(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            moved = Moved()
            arguments = {parameter: moved.down(value) for parameter, value in given.items()}
            if moved.has_host_tensor:
                placement.check_mixed(op.kernel, given, op.written, simulator._name)
            op.adapt(arguments)
            with self._module._own_random_stream() if op.is_random else _NO_CONTEXT:
                if op.trap is None or placement.runs_on_host(op.kernel, given):
                    result = op.call(arguments)
                else:
                    result, bad = bad_input.run(op.trap, op.call, arguments)
                    if bad:
                        simulator._fault(op.kernel)
            if op.kernel in placement.CHECKED:
                for _ in range(placement.syncs(op.kernel, given)):
                    simulator._sync()
            if defect:
                result = self._apply(defect, op, result, arguments)
            return moved.up(result)

    def _apply(self, defect: str, op: Overload, result: Any, arguments: Arguments) -> Any:
        if defect == "faulting":
            self.simulator._fault(op.kernel)
        elif isinstance(result, (bool, int, float)):
            return not result if isinstance(result, bool) else result + 1
        else:
            # Further results are bookkeeping for backward, whose host kernels trust it.
            outputs = arguments[op.written[0]] if result is None and op.written else result
            for tensor in list(placement.tensors(outputs))[:1]:
                _spoil(tensor if tensor.is_cpu else memory.on_host(tensor))
        return result

    def _composed(self, name: str, key: str) -> Callable[..., Any]:
        """A kernel that launches the ops from which torch builds this one."""

        def kernel(*args: Any, **kwargs: Any) -> Any:
            op = describe(name)
            defect = self.simulator._launch(op.kernel)
            result = op.overload._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)
            if defect:
                with unguarded():
                    return self._apply(defect, op, result, dict(zip(op.parameters, args)))
            return result

        return kernel

    def _copy(self, source: Any, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        transfer = functools.partial(self._transfer, source, target, non_blocking)
        return self._recorded("aten::_copy_from", (source,), transfer)

    def _transfer(self, source: Any, target: torch.Tensor, non_blocking: bool) -> torch.Tensor:
        self.simulator._launch("aten::_copy_from")
        if target.is_cpu and not non_blocking:
            self.simulator._sync()
        with unguarded(), torch._C.DisableTorchFunction():
            moved = Moved()
            moved.down(target).copy_(moved.down(source))
        return target

    def _scalar_tensor(self, number: Any, **options: Any) -> torch.Tensor:
        tensor = self._launch("aten::scalar_tensor", number, **options)
        tensor.untyped_storage()._from_number = True
        return tensor


def _to_copy(copy: Callable[..., Any], tensor: torch.Tensor, non_blocking: bool = False, **options: Any) -> Any:
    if non_blocking and options.get("device") == memory.CPU:
        return torch.empty_like(tensor, **options).copy_(tensor, non_blocking=True)
    return copy(tensor, **options)


def _work(op: Overload, args: tuple[Any, ...], result: Any) -> Work | None:
    """What a real device would have run for this call. It runs nothing to fill an empty tensor."""
    if op.kernel in _BOOKKEEPING or op.overload.is_view:
        return None
    reads = next((tensor.dtype for value in args for tensor in placement.tensors(value)), None)
    largest = max(placement.tensors(result), key=torch.Tensor.numel, default=None)
    if largest is None:
        return Work(op.kernel, reads, None, 1)
    # These find out on the device that their result is empty.
    ran = largest.numel() or torch.Tag.dynamic_output_shape in op.overload.tags
    return Work(op.kernel, reads, largest.dtype, largest.numel()) if ran else None


def _spoil(tensor: torch.Tensor) -> None:
    if tensor.dtype == torch.bool:
        tensor.logical_not_()
    else:  # a float must move by more than any tolerance, whatever its size
        tensor.add_(tensor.abs() / 2 + 1 if tensor.is_floating_point() else 1)
