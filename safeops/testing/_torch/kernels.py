"""The device's kernels: each runs the host's kernel on the same memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext as unguarded
from typing import Any

import torch

from safeops.testing._torch import bad_input, defects, memory, placement
from safeops.testing._torch.bad_input import Arguments
from safeops.testing._torch.runtime import DeviceModule

_KEY = "PrivateUse1"
# These change only how a tensor describes its memory, so the host's kernel works on a device tensor as it is.
_METADATA = {
    "aten::_reshape_alias",
    "aten::as_strided",
    "aten::is_set_to",
    "aten::set_.source_Storage",
    "aten::set_.source_Storage_storage_offset",
    "aten::set_.source_Tensor",
    "aten::unfold",
    "aten::view",
    "aten::view_as_complex",
    "aten::view_as_real",
}
# torch would build these from other ops, or look for a vendor's `_overrideable` kernel.
_VENDOR = ("aten::convolution", "aten::convolution_backward", "aten::embedding")
_COMPOSITE_KEYS = (
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutograd",
)


class Kernels:
    """Owns the registrations, which end when their `Library` is collected."""

    def __init__(self, module: DeviceModule) -> None:
        self.simulator = module._simulator
        self._module = module
        self._libraries = {"_": torch.library.Library("_", "IMPL")}
        self._libraries["_"].fallback(lambda op, *a, **k: self._launch(op.name(), *a, **k), _KEY)
        self._register("aten::_copy_from", self._copy)
        self._register("aten::scalar_tensor", self._scalar_tensor)
        self._register("aten::set_", lambda tensor: tensor.set_(tensor.new_empty(0)))
        self._register("aten::one_hot", self._composed("aten::one_hot", "CompositeImplicitAutograd"))
        for name in _METADATA:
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

    def _register(self, name: str, kernel: Callable[..., Any]) -> None:
        namespace = name.partition("::")[0]
        if namespace not in self._libraries:
            self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
        self._libraries[namespace].impl(name, kernel, _KEY)

    def _launch(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        op = _describe(name)
        simulator = self.simulator
        defect = simulator._launch(op.kernel)
        given = dict(zip(op.parameters, args), **kwargs)
        # Guards that saw the host calls below would hide a guard that is missing on the device.
        with unguarded(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            moved = _Moved()
            arguments = {parameter: moved.down(value) for parameter, value in given.items()}
            if moved.has_host_tensor:
                placement.check_mixed(op.kernel, given, op.written, simulator._name)
            if op.is_random:
                with self._module._own_random_stream():
                    result, bad = op.run(arguments)
            else:
                result, bad = op.run(arguments)
            if bad:
                simulator._fault(op.kernel)
            if op.kernel in placement.CHECKED:
                for _ in range(placement.syncs(op.kernel, given)):
                    simulator._sync()
            if defect:
                result = self._apply(defect, op, result, arguments)
            return moved.up(result)

    def _apply(self, defect: str, op: _Op, result: Any, arguments: Arguments) -> Any:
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
            op = _describe(name)
            defect = self.simulator._launch(op.kernel)
            result = op.overload._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)
            return self._apply(defect, op, result, dict(zip(op.parameters, args))) if defect else result

        return kernel

    def _copy(self, source: Any, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        self.simulator._launch("aten::_copy_from")
        if target.is_cpu:
            self.simulator._sync()
        with torch._C.DisableTorchFunction():
            moved = _Moved()
            moved.down(target).copy_(moved.down(source))
        return target

    def _scalar_tensor(self, number: Any, **options: Any) -> torch.Tensor:
        tensor = self._launch("aten::scalar_tensor", number, **options)
        tensor.untyped_storage()._from_number = True
        return tensor


def _spoil(tensor: torch.Tensor) -> None:
    if tensor.dtype == torch.bool:
        tensor.logical_not_()
    else:  # a float must move by more than any tolerance, whatever its size
        tensor.add_(tensor.abs() / 2 + 1 if tensor.is_floating_point() else 1)


class _Op:
    """What is worth working out once for each overload."""

    def __init__(self, name: str) -> None:
        self.overload = defects.find(name)
        self.kernel = name.partition(".")[0]
        schema = self.overload._schema.arguments
        self.parameters = [parameter.name for parameter in schema]
        self.written = [p.name for p in schema if p.alias_info and p.alias_info.is_write]
        self.is_random = torch.Tag.nondeterministic_seeded in self.overload.tags
        self._rule = bad_input.RULES.get(self.kernel)
        takes_numbers = torch._C._should_allow_numbers_as_tensors(self.kernel.partition("::")[2])
        self._tensors = [] if takes_numbers else [p.name for p in schema if str(p.type) == "Tensor"]

    def run(self, arguments: Arguments) -> tuple[Any, bool]:
        """The host's result, and whether the input would have faulted a device."""
        for name in self._tensors:
            number = arguments[name]
            if isinstance(number, (int, float, complex)):  # torch unwraps scalar tensors for Python kernels
                other = next(t for value in arguments.values() for t in placement.tensors(value))
                arguments[name] = torch.tensor(number, dtype=torch.result_type(other, number))
        if self._rule:
            return bad_input.run(self._rule, self._call, arguments)
        return self._call(arguments), False

    def _call(self, arguments: Arguments) -> Any:
        return self.overload._op(**arguments)


_describe = functools.cache(_Op)


class _Moved:
    """Carries one call's arguments to the host and its results back."""

    def __init__(self) -> None:
        self.has_host_tensor = False
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def down(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            host = value if value.is_cpu else memory.on_host(value)
            self.has_host_tensor |= host is value
            self._originals[id(host)] = (value, host)
            return host
        if isinstance(value, (list, tuple)):
            return [self.down(item) for item in value]
        return memory.CPU if isinstance(value, torch.device) else value

    def up(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(self.up(item) for item in value)
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._originals:
            return memory.on_device(value)
        original = self._originals[id(value)][0]
        if original.shape != value.shape or original.stride() != value.stride():  # resized, as `out=` may be
            memory.on_device(value, into=original)
        return original
