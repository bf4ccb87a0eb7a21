"""The device type itself, and its module: what `torch.cuda` is to CUDA."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend  # torch 2.10 and later

from safeops._core.policy import chips
from safeops.testing._simulator import Simulator
from safeops.testing._torch import backward


class DeviceModule(types.ModuleType):
    """`torch.npu`. There is one device, so the `device` arguments select nothing."""

    _initialized = True  # else checkpointing does not restore the random state

    def __init__(self, simulator: Simulator) -> None:
        super().__init__(f"torch.{simulator._name}")
        self._simulator = simulator
        self._generator = torch.Generator().manual_seed(torch.initial_seed())

    def synchronize(self, device: Any = None) -> None:
        self._simulator._sync()

    def is_current_stream_capturing(self) -> bool:
        return self._simulator._in_capture

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self) -> bool:
        return False

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def set_device(self, device: Any) -> None:
        pass

    def device(self, device: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def empty_cache(self) -> None:
        pass

    def get_device_name(self, device: Any = None) -> str:
        return chips.SIMULATED

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def manual_seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device: Any = None) -> torch.Tensor:
        return self._generator.get_state()

    def set_rng_state(self, new_state: torch.Tensor, device: Any = None) -> None:
        self._generator.set_state(new_state)

    @contextlib.contextmanager
    def _own_random_stream(self) -> Iterator[None]:
        """Make host kernels draw from the device's generator, and leave the host's where it was."""
        host = torch.get_rng_state()
        torch.set_rng_state(self._generator.get_state())
        try:
            yield
        finally:
            self._generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host)


def install(simulator: Simulator) -> DeviceModule:
    module = DeviceModule(simulator)
    _setup_privateuseone_for_python_backend(simulator._name, backend_module=module, device_guard=backward.DeviceGuard())
    backward.install()
    torch._C._accelerator_synchronizeDevice = module.synchronize  # a Python guard cannot supply this
    return module
