"""Dispatcher kernels for a torch that does not tell a Python kernel the key set of its call, as in torch 2.1.

So the kernel works the keys out as the dispatcher did, and calls the kernel that they lead to.

Such a torch also runs Python kernels in "hermetic" mode. A tensor's Python object that dies there is freed although
autograd may still point to it. So the mode is switched off for our kernels, and for any garbage collection, which
can start while torch is still converting their arguments.
"""

from __future__ import annotations

import gc
from typing import Any

import torch

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.intercept import dispatcher
from safeops._backends.torch.remedies.host import Launcher
from safeops._core.checks.guards import Guard
from safeops._core.runtime import pipeline


class KeylessKernels(dispatcher.Kernels):
    def __init__(self) -> None:
        super().__init__()
        switch = internals.hermetic_switch()
        if switch is None and internals.runs_kernels_hermetically():
            raise LookupError("hermetic mode cannot be switched off")  # so the next mechanism is used
        self._set_hermetic = switch or (lambda _: None)
        gc.callbacks.append(lambda *_: self._set_hermetic(False))

    def _probe(self, op: Any, keys: Any) -> None:
        internals.require_resolving(op)
        _keys_of((torch.empty(0, device="cpu"),), {})

    def _add(self, library: Any, op: Any, key: str, guard: Guard, onward: dispatcher.Onward) -> None:
        known: dict[str, pipeline.Devices] = {}
        # The keys above ours have had their turn.
        remaining = internals.keys_after(getattr(internals.Key, key))
        if key != "BackendSelect":
            remaining = remaining | internals.KeySet(getattr(internals.Key, key))

        def kernel(*args: Any, **kwargs: Any) -> Any:
            self._set_hermetic(False)
            keys = _keys_of(args, kwargs) & remaining
            name = repr(keys)
            if name not in known:
                known[name] = dispatcher.readable_devices(keys, args, kwargs)
            launch, devices = onward(op, keys), known[name]  # a program may register a kernel at any time
            if not devices:
                return launch(*args, **kwargs)
            return pipeline.run(BACKEND, guard, devices, launch, args, kwargs)

        internals.add_kernel(library, op, kernel, key)

    def _add_to_factory(self, library: Any, op: Any, guard: Guard) -> None:
        raise LookupError(f"torch {torch.__version__} gives no way back to the kernel of an op that takes a device")

    def _below_backend_select(self, op: Any, keys: Any) -> Launcher:
        return dispatcher.devices_kernel(op, keys)

    def _vendors_kernel(self, op: Any, keys: Any) -> Launcher:
        # Nothing leads from here to a mode or a transform in between, so those get the decomposition.
        return self._below_backend_select(op, keys) if dispatcher.is_plain(keys) else dispatcher.decomposition(op)


def _keys_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = (value if isinstance(value, (list, tuple)) else (value,) for value in (*args, *kwargs.values()))
    return internals.keys_of(item for items in values for item in items if isinstance(item, torch.Tensor))
