"""Intercept torch's ops with Python kernels in its dispatcher. The private dispatcher API is here and in `keyless`.

The kernels sit on the `BackendSelect` key. That is below autograd, so a host fallback keeps gradients, and
below tracers and tensor subclasses, so they never see us. It is above each device's own kernel, so a vendor
that registers later does not replace us. Other ops cost nothing.

A composite op decomposes at the autograd key and never gets that far, so it has a kernel there as well.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import operator
import warnings
from collections.abc import Mapping
from typing import Any, Callable

import torch

from safeops._backends.torch.adapter import BACKEND, device_types
from safeops._backends.torch.host import Call
from safeops._core import catalog, pipeline
from safeops._core.guards import Guard

Onward = Callable[[Any, Any], Call]
"""From an op and the keys of a call to what torch would have run."""

_C = torch._C
_AUTOGRAD_DEVICES = ("CPU", "CUDA", "XPU", "MPS", "HPU", "PrivateUse1")
RESOLVING_HOOKS = ("_dispatch_has_backend_fallback", "_dispatch_is_included_in_alias", "DispatchKey.PythonDispatcher")
# What stands in for a device's own kernel, in the dispatcher's order of preference.
_ALIASES = (
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutogradNestedTensor",
    "CompositeImplicitAutograd",
)


class Kernels:
    """For a torch that hands a Python kernel its call's key set, and can redispatch with it."""

    def __init__(self) -> None:
        self.out_of_reach: Mapping[str, str] = {}
        self._libraries: dict[str, Any] = {}  # a library's kernels last only as long as it does
        self._guarded: set[str] = set()
        # A kernel is never removed, so all that it will need is tried before the first one is added.
        op, keys = overloads("one_hot")[0], _C.DispatchKeySet(_C.DispatchKey.AutogradCPU)
        require(torch, "library.Library", "_C.DisableTorchFunction", "_C.DispatchKey.AutogradOther")
        require(op, "_op_dk", "namespace", "_schema.is_mutable")
        self._probe(op, keys)
        for onward in (self._below_backend_select, self._below_autograd, self._vendors_kernel):
            onward(op, keys)
        is_plain(keys)

    def _probe(self, op: Any, keys: Any) -> None:
        inspect.signature(torch.library.Library.impl).bind_partial(with_keyset=True)
        keys.raw_repr()

    def guard(self, name: str, guard: Guard) -> bool:
        found = overloads(name)
        for op in found:
            if op.name() not in self._guarded:
                self._register(op, guard)
                self._guarded.add(op.name())
        return bool(found)

    def _register(self, op: Any, guard: Guard) -> None:
        first = op._schema.arguments[0].alias_info if op._schema.arguments else None
        guard = dataclasses.replace(
            guard,
            kernel=catalog.kernel_name(op.name()),
            writes=first is not None and first.is_write,
            # A kernel that fails halfway has written to its in-place or `out=` argument.
            cpu_checks=guard.cpu_checks and not op._schema.is_mutable,
        )
        if op.namespace not in self._libraries:
            self._libraries[op.namespace] = torch.library.Library(op.namespace, "IMPL")
        library = self._libraries[op.namespace]
        if has(op, "BackendSelect"):
            self._add_to_factory(library, op, guard)
        else:
            onward = self._with_numbers(op) if "::" in guard.op else self._below_backend_select
            self._add(library, op, "BackendSelect", guard, onward)
        if has(op, "CompositeImplicitAutograd"):
            self._add_above_autograd(library, op, guard, self._below_autograd)
        elif guard.op == "masked_scatter" and has(op, "Autograd") and not overloads("masked_scatter_backward"):
            # Before torch 2.2 its gradient is no op that we could guard, so autograd must save the harmless mask.
            self._add_above_autograd(library, op, guard, _autograd)

    def _add_above_autograd(self, library: Any, op: Any, guard: Guard, onward: Onward) -> None:
        for device in _AUTOGRAD_DEVICES:
            if hasattr(_C.DispatchKey, f"Autograd{device}") and not has(op, f"Autograd{device}"):
                self._add(library, op, f"Autograd{device}", guard, onward)

    def _add(self, library: Any, op: Any, key: str, guard: Guard, onward: Onward) -> None:
        # A key set tells the layouts and device types of a call, so what follows from it is worked out once.
        routes: dict[int, tuple[Call, pipeline.Devices]] = {}
        run = pipeline.run

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            route = routes.get(keys.raw_repr())
            if route is None:
                route = routes[keys.raw_repr()] = (onward(op, keys), readable_devices(keys, args, kwargs))
            launch, devices = route
            return run(BACKEND, guard, devices, launch, args, kwargs) if devices else launch(*args, **kwargs)

        library.impl(op, hidden_from_compiler(kernel), key, with_keyset=True)

    def _add_to_factory(self, library: Any, op: Any, guard: Guard) -> None:
        """An op such as `arange` has a `BackendSelect` kernel of its own, which reads the `device` argument."""
        select = torch.library.get_kernel(op, "BackendSelect").call_boxed  # since torch 2.9

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            devices = readable_devices(keys, args, kwargs)
            launch = functools.partial(select, keys)
            if not devices or devices[0] in catalog.UNREADABLE_DEVICES:
                return launch(*args, **kwargs)
            return pipeline.run(BACKEND, guard, devices, Call.of(op, launch), args, kwargs)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of any replaced kernel
            library.impl(op, hidden_from_compiler(kernel), "BackendSelect", with_keyset=True)

    def _below_backend_select(self, op: Any, keys: Any) -> Call:
        return _redispatch(op, keys, _C.DispatchKey.BackendSelect)

    def _vendors_kernel(self, op: Any, keys: Any) -> Call:
        return _redispatch(op, keys, _C.DispatchKey.AutogradOther)

    def _below_autograd(self, op: Any, keys: Any) -> Call:
        device = keys.highestPriorityTypeId().name.removeprefix("Autograd")
        if device in _AUTOGRAD_DEVICES and has(op, device):  # a vendor's own kernel replaces the decomposition
            return _autograd(op, keys) if has(op, "Autograd") else self._vendors_kernel(op, keys)
        return decomposition(op)

    def _with_numbers(self, op: Any) -> Onward:
        """For ops such as `x * 2`, where a Python kernel gets a number although the schema wants a tensor."""
        if _C._should_allow_numbers_as_tensors(op.name().partition("::")[2].partition(".")[0]):
            require(_C, *RESOLVING_HOOKS)
            require(op, "_get_dispatch", "_dispatch_cache")
            return devices_kernel
        wanted = [isinstance(argument.type, torch.TensorType) for argument in op._schema.arguments]

        def as_tensors(launch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            first = next((value for value in args if isinstance(value, torch.Tensor)), None)
            converted = [
                torch.tensor(value, dtype=torch.result_type(first, value), device="cpu")
                if tensor and first is not None and isinstance(value, (int, float, complex))
                else value
                for value, tensor in zip(args, wanted)
            ]
            return launch(*converted, **kwargs)

        def onward(op: Any, keys: Any) -> Call:
            call = Call.of(op, as_tensors, self._below_backend_select(op, keys))
            call.op = functools.partial(as_tensors, op)
            return call

        return onward


def require(owner: object, *paths: str) -> None:
    operator.attrgetter(*paths)(owner)


def overloads(name: str) -> list[Any]:
    namespace, _, base = name.rpartition("::")
    packet = getattr(getattr(torch.ops, namespace or "aten"), base, None)
    found = [getattr(packet, overload) for overload in packet.overloads()] if packet is not None else []
    return [op for op in found if _C._dispatch_has_kernel(op.name())]  # the rest are TorchScript's


def has(op: Any, key: Any) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def hidden_from_compiler(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, torch.compile tries to compile each Python frame that runs, ours included."""
    with contextlib.suppress(AttributeError, TypeError):  # recent torch only; it costs nothing per call
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
        return kernel

    def paused(*args: Any, **kwargs: Any) -> Any:
        compiler = set_compiler(None)
        try:
            return kernel(*args, **kwargs)
        finally:
            set_compiler(compiler)

    with contextlib.suppress(AttributeError, TypeError):
        set_compiler = _C._dynamo.eval_frame.set_eval_frame
        _C._dynamo.eval_frame.skip_code(paused.__code__)
        return paused
    return kernel


def is_plain(keys: Any) -> bool:
    """Whether the tensors are dense and hold values: not sparse, meta, fake, or wrapped by a transform."""
    key = _C.DispatchKey
    rest = keys
    for plain in (key.CPU, key.BackendSelect, key.ADInplaceOrView, key.AutogradCPU):
        rest = rest - _C.DispatchKeySet(plain)  # this drops the key for every device
    return rest.highestPriorityTypeId() == key.Undefined and not keys.has(key.Meta)


def readable_devices(keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> pipeline.Devices:
    return device_types((args, kwargs)) if is_plain(keys) else ()


def _redispatch(op: Any, keys: Any, after: Any) -> Call:
    return Call.of(op, op._handle.redispatch_boxed, keys & _C._dispatch_keyset_full_after(after))


def _autograd(op: Any, keys: Any) -> Call:
    return Call.of(op, _call_kernel, op, _C.DispatchKey.Autograd)


def decomposition(op: Any) -> Call:
    return Call.of(op, _call_kernel, op, _C.DispatchKey.CompositeImplicitAutograd)


def devices_kernel(op: Any, keys: Any) -> Call:
    """The kernel below `BackendSelect`, with no redispatch. `_op_dk` wants the key that it is registered under."""
    below = keys & _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
    device = (below - _C.DispatchKeySet(_C.DispatchKey.PythonDispatcher)).highestPriorityTypeId()
    if keys.has(_C.DispatchKey.PythonDispatcher):
        return Call.of(op, _call_python_kernel, op, device)
    undefined = device == _C.DispatchKey.Undefined  # a call with no tensor
    if not undefined and has(op, device):
        return Call.of(op, _call_kernel, op, device)
    for name in _ALIASES:
        alias = getattr(_C.DispatchKey, name, None)
        if alias is not None and has(op, alias) and (undefined or _C._dispatch_is_included_in_alias(device, alias)):
            return Call.of(op, _call_kernel, op, alias)
    if not undefined and _C._dispatch_has_backend_fallback(device):
        return Call.of(op, _call_kernel, op, device)
    return Call.of(op, _refuse, op, device)


def _call_kernel(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _C.DisableTorchFunction():  # subclasses and modes have already seen this call
        return op._op_dk(key, *args, **kwargs)


def _call_python_kernel(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """While torch.compile traces, a kernel written in Python may stand in for a key's own, to keep sizes symbolic."""
    kernel = op._dispatch_cache[key] if key in op._dispatch_cache else op._get_dispatch(key)
    return kernel(*args, **kwargs) if callable(kernel) else _call_kernel(op, kernel, *args, **kwargs)


def _refuse(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(f"Could not run '{op.name()}' with arguments from the '{key.name}' backend.")
