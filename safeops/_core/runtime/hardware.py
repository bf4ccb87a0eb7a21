"""Which chips the devices in use have."""

from __future__ import annotations

from safeops._core.backend import Backend
from safeops._core.policy import chips
from safeops._core.runtime.state import state


def chips_of(backend: Backend, device: str) -> tuple[str, ...]:
    """The chips of this device type, or none if they cannot be identified."""
    key = (chips_of, backend.name, device)
    found: tuple[str, ...] | None = state.plans.get(key)
    if found is None:
        try:
            found = () if device == "cpu" else chips.identified(backend.device_names(device))
        except Exception:  # each vendor's plug-in fails in its own way, and an unknown chip is the cautious answer
            found = ()
        state.plans[key] = found
    return found
