"""Intercept torch's ops with Python kernels in its dispatcher.

The kernels sit on the `BackendSelect` key. That is below autograd, so a host fallback keeps gradients, and
below tracers and tensor subclasses, so they never see us. It is above each device's own kernel, so a vendor
that registers later does not replace us. Other ops cost nothing.

A composite op decomposes at the autograd key and never gets that far, so it has a kernel there as well.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any, Callable

import torch

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.intercept import writes
from safeops._backends.torch.internals import (
    Key,
    KeySet,
    call_kernel,
    has_kernel,
    keys_after,
    overloads,
    schema_of,
)
from safeops._backends.torch.remedies.host import Launcher, device_types
from safeops._core import catalog, containers
from safeops._core.checks.guards import Guard
from safeops._core.runtime import pipeline, sync_points
from safeops._core.runtime.state import state

Onward = Callable[[Any, Any], Launcher]
"""From an op and the keys of a call to what torch would have run."""

AUTOGRAD_DEVICES = ("CPU", "CUDA", "XPU", "MPS", "HPU", "PrivateUse1")
# What stands in for a device's own kernel, in the dispatcher's order of preference.
_ALIASES = (
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutogradNestedTensor",
    "CompositeImplicitAutograd",
)


def _is_remote(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.get_device() >= 0


def _copies_to_host(target: Any, source: Any, *_: Any, **__: Any) -> bool:
    return _is_remote(source) and not _is_remote(target)


def _is_non_blocking(target: Any, source: Any, non_blocking: bool = False) -> bool:
    return non_blocking


def _selects_by_mask(_: Any, indices: Any, **__: Any) -> bool:
    return any(_is_remote(index) and BACKEND.is_mask(index) for index in indices)


_REVEALING = """_local_scalar_dense equal nonzero masked_select bincount
    _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive"""
READS: dict[str, Callable[..., bool]] = {
    "aten::copy_": _copies_to_host,
    "aten::index": _selects_by_mask,
    "aten::repeat_interleave": lambda repeats, *_, output_size=None, **__: output_size is None and _is_remote(repeats),
    "torchvision::nms": lambda boxes, *_: _is_remote(boxes),
    **{f"aten::{name}": lambda first, *_, **__: _is_remote(first) for name in _REVEALING.split()},
}
"""The ops that can show a device's values to the host, if only in the size of their result, and when they do."""


class Kernels:
    """For a torch that hands a Python kernel its call's key set, and can redispatch with it."""

    def __init__(self) -> None:
        self.out_of_reach: Mapping[str, str] = {}
        self._libraries: dict[str, Any] = {}  # a library's kernels last only as long as it does
        self.guards: dict[str, Guard] = {}
        """By the name of each overload."""
        self.ungated: list[tuple[Any, str, Guard]] = []
        """The op, key and guard of each kernel that checks or reads, until the native gate is put in front of it."""
        # A kernel is never removed, so all that it will need is tried before the first one is added.
        op, keys = overloads("one_hot")[0], KeySet(Key.AutogradCPU)
        internals.require_kernels(op)
        self._probe(op, keys)
        for onward in (self._below_backend_select, self.below_autograd, self._vendors_kernel):
            onward(op, keys)
        is_plain(keys)

    def _probe(self, op: Any, keys: Any) -> None:
        inspect.signature(torch.library.Library.impl).bind_partial(with_keyset=True)
        keys.raw_repr()

    def guard(self, name: str, guard: Guard, composites: bool = True) -> bool:
        found = [op for op in overloads(name) if composites or not has_kernel(op, "CompositeImplicitAutograd")]
        for op in found:
            if op.name() not in self.guards:
                self.guards[op.name()] = self._register(op, guard)
        return bool(found)

    def _register(self, op: Any, guard: Guard) -> Guard:
        first = schema_of(op).arguments[0].alias_info if schema_of(op).arguments else None
        guard = dataclasses.replace(
            guard,
            kernel=catalog.kernel_name(op.name()),
            writes=first is not None and first.is_write,
            cancel=writes.canceller(op),
            # A kernel that fails halfway has written to its in-place or `out=` argument.
            cpu_checks=guard.cpu_checks and not schema_of(op).is_mutable,
        )
        if op.namespace not in self._libraries:
            self._libraries[op.namespace] = torch.library.Library(op.namespace, "IMPL")
        library = self._libraries[op.namespace]
        if has_kernel(op, "BackendSelect"):
            self._add_to_factory(library, op, guard)
        else:
            onward = self._with_numbers(op) if "::" in guard.op else self._below_backend_select
            self._add(library, op, "BackendSelect", guard, onward)
        if has_kernel(op, "CompositeImplicitAutograd"):
            self._add_above_autograd(library, op, guard, self.below_autograd)
        elif guard.op == "masked_scatter" and has_kernel(op, "Autograd") and not overloads("masked_scatter_backward"):
            # Before torch 2.2 its gradient is no op that we could guard, so autograd must save the harmless mask.
            self._add_above_autograd(library, op, guard, _autograd)
        return guard

    def _add_above_autograd(self, library: Any, op: Any, guard: Guard, onward: Onward) -> None:
        for device in AUTOGRAD_DEVICES:
            if hasattr(Key, f"Autograd{device}") and not has_kernel(op, f"Autograd{device}"):
                self._add(library, op, f"Autograd{device}", guard, onward)

    def _add(self, library: Any, op: Any, key: str, guard: Guard, onward: Onward) -> None:
        # A key set tells the layouts and device types of a call, so what follows from it is worked out once.
        routes: dict[int, tuple[Launcher, pipeline.Devices]] = {}
        # Only a redispatch finds a kernel that is registered later. Any other way on is chosen again for each call.
        redispatches = onward == self._below_backend_select
        run, name = pipeline.run, op.name().partition(".")[0]
        reads = READS.get(name) if key == "BackendSelect" else None
        is_copy = name == "aten::copy_"  # a copy can have no check and no remedy

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            route = routes.get(keys.raw_repr())
            if route is None:
                devices = () if is_copy else readable_devices(keys, args, kwargs)
                route = routes[keys.raw_repr()] = (onward(op, keys), devices)
            launch, devices = route if redispatches else (onward(op, keys), route[1])
            if not devices and key != "BackendSelect":
                devices = _devices_under_tracer(keys, args, kwargs)
            is_read = reads and (state.busy or state.adopt_launches) and is_plain(keys) and reads(*args, **kwargs)
            if is_read:
                sync_points.before_read(blocking=not (is_copy and _is_non_blocking(*args, **kwargs)))
            result = run(BACKEND, guard, devices, launch, args, kwargs) if devices else launch(*args, **kwargs)
            if is_read:
                sync_points.after_read()
            return result

        internals.add_kernel(library, op, kernel, key, with_keyset=True)
        if guard.checks is not None or reads:
            self.ungated.append((op, key, guard))

    def _add_to_factory(self, library: Any, op: Any, guard: Guard) -> None:
        """An op such as `arange` has a `BackendSelect` kernel of its own, which reads the `device` argument."""
        select = torch.library.get_kernel(op, "BackendSelect").call_boxed  # since torch 2.9

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            devices = readable_devices(keys, args, kwargs)
            launch = functools.partial(select, keys)
            if not devices or devices[0] in catalog.UNREADABLE_DEVICES:
                return launch(*args, **kwargs)
            return pipeline.run(BACKEND, guard, devices, Launcher.of(op, launch), args, kwargs)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of any replaced kernel
            internals.add_kernel(library, op, kernel, "BackendSelect", with_keyset=True)

    def _below_backend_select(self, op: Any, keys: Any) -> Launcher:
        return _redispatch(op, keys, Key.BackendSelect)

    def _vendors_kernel(self, op: Any, keys: Any) -> Launcher:
        return _redispatch(op, keys, Key.AutogradOther)

    def below_autograd(self, op: Any, keys: Any) -> Launcher:
        device = keys.highestPriorityTypeId().name.removeprefix("Autograd")
        if device in AUTOGRAD_DEVICES and has_kernel(op, device):  # a vendor's own kernel replaces the decomposition
            return _autograd(op, keys) if has_kernel(op, "Autograd") else self._vendors_kernel(op, keys)
        return decomposition(op)

    def _with_numbers(self, op: Any) -> Onward:
        """For ops such as `x * 2`, where a Python kernel gets a number although the schema wants a tensor."""
        if internals.takes_numbers(op):
            internals.require_resolving(op)
            return devices_kernel
        wanted = [isinstance(argument.type, torch.TensorType) for argument in schema_of(op).arguments]

        def as_tensors(launch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            first = next((value for value in args if isinstance(value, torch.Tensor)), None)
            converted = [
                _as_tensor(value, first) if tensor and isinstance(value, (int, float, complex)) else value
                for value, tensor in zip(args, wanted)
            ]
            return launch(*converted, **kwargs)

        def onward(op: Any, keys: Any) -> Launcher:
            call = Launcher.of(op, as_tensors, self._below_backend_select(op, keys))
            call.op = functools.partial(as_tensors, op)
            return call

        return onward


def _as_tensor(number: complex, beside: Any) -> Any:
    """Alone, as when C++ reads a constant with `item`, a number keeps all its digits."""
    dtype = type(number) if beside is None else torch.result_type(beside, number)
    return torch.tensor(number, dtype=dtype, device="cpu")  # type: ignore[arg-type]


def is_plain(keys: Any) -> bool:
    """Whether the tensors are dense and hold values: not sparse, meta, fake, or wrapped by a transform."""
    rest = keys
    for plain in (Key.CPU, Key.BackendSelect, Key.ADInplaceOrView, Key.AutogradCPU):
        rest = rest - KeySet(plain)  # this drops the key for every device
    return rest.highestPriorityTypeId() == Key.Undefined and not keys.has(Key.Meta)


def readable_devices(keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> pipeline.Devices:
    return device_types((args, kwargs)) if is_plain(keys) else ()


def _devices_under_tracer(keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> pipeline.Devices:
    """Above autograd, a dispatch mode makes every call look like a subclass's. Ours must not switch a guard off."""
    modes = internals.dispatch_modes()
    if not modes or not all(getattr(mode, "is_transparent", False) for mode in modes):
        return ()
    tensors = [leaf for _, leaf in containers.leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    return readable_devices(keys - KeySet(Key.Python), args, kwargs) if all(map(BACKEND.has_values, tensors)) else ()


def _redispatch(op: Any, keys: Any, after: Any) -> Launcher:
    return Launcher.of(op, internals.redispatcher(op), keys & keys_after(after))


def _autograd(op: Any, keys: Any) -> Launcher:
    return Launcher.of(op, call_kernel, op, Key.Autograd)


def decomposition(op: Any) -> Launcher:
    return Launcher.of(op, call_kernel, op, Key.CompositeImplicitAutograd)


def devices_kernel(op: Any, keys: Any) -> Launcher:
    """The kernel below `BackendSelect`, with no redispatch."""
    below = keys & keys_after(Key.BackendSelect)
    device = (below - KeySet(Key.PythonDispatcher)).highestPriorityTypeId()
    if keys.has(Key.PythonDispatcher):
        return Launcher.of(op, _call_python_kernel, op, device)
    undefined = device == Key.Undefined  # a call with no tensor
    if not undefined and has_kernel(op, device):
        return Launcher.of(op, call_kernel, op, device)
    for name in _ALIASES:
        alias = getattr(Key, name, None)
        if alias is not None and has_kernel(op, alias) and (undefined or internals.alias_covers(alias, device)):
            return Launcher.of(op, call_kernel, op, alias)
    if not undefined and internals.has_fallback(device):
        return Launcher.of(op, call_kernel, op, device)
    return Launcher.of(op, _refuse, op, device)


def _call_python_kernel(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """While torch.compile traces, a kernel written in Python may stand in for a key's own, to keep sizes symbolic."""
    kernel = internals.resolved_kernel(op, key)
    return kernel(*args, **kwargs) if callable(kernel) else call_kernel(op, kernel, *args, **kwargs)


def _refuse(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(f"Could not run '{op.name()}' with arguments from the '{key.name}' backend.")
