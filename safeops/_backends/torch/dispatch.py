"""Intercept torch's ops with Python kernels in its dispatcher. All the private dispatcher API is here.

The kernels sit on the `BackendSelect` key. That is below autograd, so a host fallback keeps gradients, and
below tracers and tensor subclasses, so they never see us. It is above each device's own kernel, so a vendor
that registers later does not replace us. Other ops cost nothing.

A composite op decomposes at the autograd key and never gets that far, so it has a kernel there as well.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any, Callable

import torch

from safeops._backends import attempt, status
from safeops._backends.torch.adapter import BACKEND, device_types
from safeops._backends.torch.host import Call
from safeops._core import catalog, pipeline
from safeops._core.errors import ConfigError
from safeops._core.guards import Guard

_C = torch._C
_AUTOGRAD_DEVICES = ("CPU", "CUDA", "XPU", "MPS", "HPU", "PrivateUse1")
_libraries: dict[str, Any] = {}  # a library's kernels last only as long as it does
_guarded: set[str] = set()


def install(table: Mapping[str, Guard]) -> None:
    """Guard every overload of the ops that each key names, separated by spaces."""
    for names, guard in table.items():
        with attempt("torch", [guard.op]):
            overloads = [op for name in names.split() for op in _overloads(name)]
            if not overloads and not guard.backward:
                raise LookupError(f"torch {torch.__version__} has no {names}")
            for op in overloads:
                _register(op, guard)


def install_by_name(name: str) -> None:
    """Make any torch op, such as `aten::cumsum`, ready for the `cpu` remedy."""
    overloads = [*_overloads(name), *_overloads(f"{name}_")]
    if not overloads:
        if not name.startswith("aten::"):  # its library may be imported later
            status["torch", name] = "no imported library defines it; import that before enabling safeops"
            return
        known = {known.partition(".")[0] for known in _C._dispatch_get_all_op_names()}
        raise ConfigError(f"fallback: torch has no op {name!r}.{catalog.suggestion(name, known)}")
    if any(result.alias_info and not result.alias_info.is_write for op in overloads for result in op._schema.returns):
        raise ConfigError(f"fallback: {name} returns a view, which a copy from the host cannot be.")
    status.pop(("torch", name), None)
    with attempt("torch", [name]):
        for op in overloads:
            _register(op, Guard(name))


def _overloads(name: str) -> list[Any]:
    namespace, _, base = name.rpartition("::")
    packet = getattr(getattr(torch.ops, namespace or "aten"), base, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet is not None else []
    return [op for op in overloads if _C._dispatch_has_kernel(op.name())]  # the rest are TorchScript's


def _has(op: Any, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def _register(op: Any, guard: Guard) -> None:
    if op.name() in _guarded:
        return
    first = op._schema.arguments[0].alias_info if op._schema.arguments else None
    guard = dataclasses.replace(
        guard,
        kernel=catalog.kernel_name(op.name()),
        writes=first is not None and first.is_write,
        # A kernel that fails halfway has written to its in-place or `out=` argument.
        cpu_checks=guard.cpu_checks and not op._schema.is_mutable,
    )
    if op.namespace not in _libraries:
        _libraries[op.namespace] = torch.library.Library(op.namespace, "IMPL")
    library = _libraries[op.namespace]
    if _has(op, "BackendSelect"):
        _register_factory(library, op, guard)
    else:
        onward = _with_numbers if "::" in guard.op else _below_backend_select
        library.impl(op, _kernel(op, guard, onward), "BackendSelect", with_keyset=True)
    if _has(op, "CompositeImplicitAutograd") and not _has(op, "Autograd"):
        kernel = _kernel(op, guard, _below_autograd)
        for device in _AUTOGRAD_DEVICES:
            if not _has(op, f"Autograd{device}"):
                library.impl(op, kernel, f"Autograd{device}", with_keyset=True)
    _guarded.add(op.name())


def _kernel(op: Any, guard: Guard, onward: Callable[[Any, Any], Call]) -> Callable[..., Any]:
    # A key set tells the layouts and device types of a call, so what follows from it is worked out once.
    routes: dict[int, tuple[Call, pipeline.Devices]] = {}
    run = pipeline.run

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        route = routes.get(keys.raw_repr())
        if route is None:
            devices = device_types((args, kwargs)) if _is_plain(keys) else ()
            route = routes[keys.raw_repr()] = (onward(op, keys), devices)
        launch, devices = route
        return run(BACKEND, guard, devices, launch, args, kwargs) if devices else launch(*args, **kwargs)

    return _hidden_from_compiler(kernel)


def _hidden_from_compiler(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, torch.compile tries to compile each Python frame that runs, ours included."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # recent torch only; it costs nothing per call
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
        return kernel

    def paused(*args: Any, **kwargs: Any) -> Any:
        compiler = frames.set_eval_frame(None)
        try:
            return kernel(*args, **kwargs)
        finally:
            frames.set_eval_frame(compiler)

    frames.skip_code(paused.__code__)
    return paused


def _is_plain(keys: Any) -> bool:
    """Whether the tensors are dense and hold values: not sparse, meta, fake, or wrapped by a transform."""
    key = _C.DispatchKey
    rest = keys
    for plain in (key.CPU, key.BackendSelect, key.ADInplaceOrView, key.AutogradCPU):
        rest = rest - _C.DispatchKeySet(plain)  # this drops the key for every device
    return rest.highestPriorityTypeId() == key.Undefined and not keys.has(key.Meta)


def _redispatch(op: Any, keys: Any, after: Any) -> Call:
    return Call.of(op, op._handle.redispatch_boxed, keys & _C._dispatch_keyset_full_after(after))


def _below_backend_select(op: Any, keys: Any) -> Call:
    return _redispatch(op, keys, _C.DispatchKey.BackendSelect)


def _with_numbers(op: Any, keys: Any) -> Call:
    """For ops such as `x * 2`, where the 2 reaches a Python kernel as a number although the schema wants a tensor."""
    call = _below_backend_select(op, keys)
    if _C._should_allow_numbers_as_tensors(op.name().partition("::")[2].partition(".")[0]):
        below = keys & _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
        return Call.of(op, _call_kernel, op, below.highestPriorityTypeId())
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

    result = Call.of(op, as_tensors, call)
    result.op = functools.partial(as_tensors, op)
    return result


def _below_autograd(op: Any, keys: Any) -> Call:
    device = keys.highestPriorityTypeId().name.removeprefix("Autograd")
    if device in _AUTOGRAD_DEVICES and _has(op, device):  # a vendor's own kernel replaces the decomposition
        return _redispatch(op, keys, _C.DispatchKey.AutogradOther)
    return Call.of(op, _call_kernel, op, _C.DispatchKey.CompositeImplicitAutograd)


def _call_kernel(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _C.DisableTorchFunction():  # subclasses and modes have already seen this call
        return op._op_dk(key, *args, **kwargs)


def _register_factory(library: Any, op: Any, guard: Guard) -> None:
    """An op such as `arange` has a `BackendSelect` kernel of its own, which reads the `device` argument."""
    select = torch.library.get_kernel(op, "BackendSelect").call_boxed

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        devices = device_types((args, kwargs)) if _is_plain(keys) else ()
        launch = functools.partial(select, keys)
        if not devices or devices[0] in catalog.UNREADABLE_DEVICES:
            return launch(*args, **kwargs)
        return pipeline.run(BACKEND, guard, devices, Call.of(op, launch), args, kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of any replaced kernel
        library.impl(op, _hidden_from_compiler(kernel), "BackendSelect", with_keyset=True)
