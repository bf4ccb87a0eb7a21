"""Dispatcher kernels for a torch that does not tell a Python kernel the key set of its call, as in torch 2.1.

So the kernel works the keys out as the dispatcher did, and calls the kernel that they lead to.
"""

from __future__ import annotations

from typing import Any

import torch

from safeops._backends.torch import dispatch
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.host import Call
from safeops._core import pipeline
from safeops._core.guards import Guard

_C = torch._C


class KeylessKernels(dispatch.Kernels):
    def _probe(self, op: Any, keys: Any) -> None:
        dispatch.require(_C, "_dispatch_keys", *dispatch.RESOLVING_HOOKS)
        dispatch.require(op, "_get_dispatch", "_dispatch_cache")
        _keys_of((), {})

    def _add(self, library: Any, op: Any, key: str, guard: Guard, onward: dispatch.Onward) -> None:
        routes: dict[str, tuple[Call, pipeline.Devices]] = {}
        # The keys above ours have had their turn.
        remaining = _C._dispatch_keyset_full_after(getattr(_C.DispatchKey, key))
        if key != "BackendSelect":
            remaining = remaining | _C.DispatchKeySet(getattr(_C.DispatchKey, key))

        def kernel(*args: Any, **kwargs: Any) -> Any:
            keys = _keys_of(args, kwargs) & remaining
            name = repr(keys)
            route = routes.get(name)
            if route is None:
                route = routes[name] = (onward(op, keys), dispatch.readable_devices(keys, args, kwargs))
            launch, devices = route
            if not devices:
                return launch(*args, **kwargs)
            return pipeline.run(BACKEND, guard, devices, launch, args, kwargs)

        library.impl(op, dispatch.hidden_from_compiler(kernel), key)

    def _add_to_factory(self, library: Any, op: Any, guard: Guard) -> None:
        raise LookupError(f"torch {torch.__version__} gives no way back to the kernel of an op that takes a device")

    def _below_backend_select(self, op: Any, keys: Any) -> Call:
        return dispatch.devices_kernel(op, keys)

    def _vendors_kernel(self, op: Any, keys: Any) -> Call:
        # Nothing leads from here to a mode or a transform in between, so those get the decomposition.
        return self._below_backend_select(op, keys) if dispatch.is_plain(keys) else dispatch.decomposition(op)


def _keys_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    keys = _C._dispatch_tls_local_include_set()
    for value in (*args, *kwargs.values()):
        for item in value if isinstance(value, (list, tuple)) else (value,):
            if isinstance(item, torch.Tensor):
                keys = keys | _C._dispatch_keys(item)
    return keys - _C._dispatch_tls_local_exclude_set()
