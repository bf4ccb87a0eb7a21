"""A chip is a device's name as its framework gives it, such as `Ascend910B3` or `NVIDIA H200`."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Sequence

SIMULATED = "safeops simulated device"
"""What the simulated device is called. It stands for any accelerator, so it identifies no chip."""


def identified(names: Iterable[str]) -> tuple[str, ...]:
    """The distinct chips of a machine's devices of one type, or none unless every device names its own."""
    found = tuple(dict.fromkeys(names))
    return found if all(found) and SIMULATED not in found else ()


def matches(chip: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(chip.lower(), pattern.lower()) for pattern in patterns)


def all_match(chips: Sequence[str], patterns: Sequence[str]) -> bool:
    """For trusting a device with more. False if its chip is unknown."""
    return bool(chips) and all(matches(chip, patterns) for chip in chips)


def may_match(chips: Sequence[str], patterns: Sequence[str]) -> bool:
    """For protecting a device. True if its chip is unknown."""
    return not chips or any(matches(chip, patterns) for chip in chips)
