"""A simulated accelerator for Paddle: a real custom device, with kernels that can be declared unsound.

    from safeops.testing import _paddle

    device = _paddle.simulate(wrong=["nonzero"])  # before `import paddle`
    import paddle
    paddle.set_device(device.name)

A module that holds the first two lines serves `safeops probe --import MODULE --device simdev`.
Under Paddle 2.6 an in-place `index_put` is unsound here even if not declared so: Paddle's own CPU fallback breaks it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from safeops._core.errors import ConfigError
from safeops.testing._paddle import plugin

if TYPE_CHECKING:
    from safeops.testing._paddle.defects import Device

_devices: list[Device] = []


def simulate(
    device: str = "simdev",
    missing: Iterable[str] = (),
    faulting: Iterable[str] = (),
    wrong: Iterable[str] = (),
    zeroed: Iterable[str] = (),
) -> Device:
    """Add the device, which needs a C++ compiler, and import Paddle with the CPU as its current device.

    The lists name the safeops ops whose kernels are absent, fault on valid input, return garbage, or return
    zeros. A fault shows at the next use of the device, and at every later one. Calling this again replaces the
    defects and revives the device. The device has no strided kernels, so this turns Paddle's views off.
    """
    if not _devices:
        library = plugin.load(device)
        from safeops.testing._paddle.defects import Device

        _devices.append(Device(device, library))
    (simulated,) = _devices
    if simulated.name != device:
        raise ConfigError(f"this process already simulates {simulated.name!r}, and cannot add {device!r}")
    simulated.declare({"missing": missing, "faulting": faulting, "wrong": wrong, "zeroed": zeroed})
    return simulated
