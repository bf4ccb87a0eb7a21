"""A simulated accelerator, for testing how code behaves when a device faults.

Importing this package imports no framework; `simulate` imports torch.
"""

from __future__ import annotations

from collections.abc import Iterable

from safeops._core.errors import ConfigError
from safeops.testing._simulator import Simulator

__all__ = ["simulate"]


def simulate(
    device: str = "npu",
    missing: Iterable[str] = (),
    faulting: Iterable[str] = (),
    wrong: Iterable[str] = (),
) -> Simulator:
    """Add a torch device type that computes on the host and fails as an accelerator does.

    Bad input is reported only at the next host sync, without the offending value, and every later call
    on the device then fails. `missing`, `faulting` and `wrong` name the ops whose kernels are absent,
    fault on valid input, or return wrong values: safeops names (`index_put`) or torch's (`aten::cumsum`).

    The device type lasts as long as the process. Calling this again replaces the defects and revives it.
    """
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ConfigError("the simulated device needs torch, which is safeops's `torch` extra") from None
    if not hasattr(torch._C, "_acc"):  # devices written in Python
        raise ConfigError(f"the simulated device needs torch 2.10 or later, not {torch.__version__}")

    from safeops.testing import _torch

    return _torch.simulate(device, missing=missing, faulting=faulting, wrong=wrong)
