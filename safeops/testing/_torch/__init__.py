"""The simulated device for torch, built on the PrivateUse1 dispatch key."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch

from safeops._core import catalog
from safeops._core.errors import ConfigError
from safeops.testing._simulator import Simulator
from safeops.testing._torch import autocast, defects, memory, runtime
from safeops.testing._torch.kernels import DeviceKernels

_kernels: DeviceKernels | None = None  # torch has one slot for an outside device type, and it cannot be freed


def simulate(device: str, **declared: Iterable[str]) -> Simulator:
    global _kernels
    name = _type_name(device)
    broken = defects.resolve(declared)
    if _kernels is None:
        module = runtime.install(Simulator(name))
        memory.install()
        autocast.install(name)
        _kernels = DeviceKernels(module)
    _kernels.declare(broken)
    _kernels.simulator.reset()
    return _kernels.simulator


def _type_name(device: str) -> str:
    name = catalog.device_type(str(device))
    taken = torch._C._get_privateuse1_backend_name()
    if _kernels is not None:
        if name != taken:
            raise ConfigError(f"cannot simulate {name!r}: this process already simulates {taken!r}")
    elif taken != "privateuseone":
        raise ConfigError(f"cannot simulate {name!r}: torch's one slot for an added device holds {taken!r}")
    elif not re.fullmatch("[a-z][a-z_]*", name) or hasattr(torch, name) or _is_built_in(name):
        raise ConfigError(
            f"cannot simulate {name!r}: use a lowercase name that torch does not have already, such as 'npu'"
        )
    return name


def _is_built_in(name: str) -> bool:
    try:
        torch.device(name)
    except RuntimeError:
        return False
    return True
