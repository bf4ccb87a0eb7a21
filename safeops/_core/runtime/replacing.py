"""What replaces a bad value, until its fault is read. Every way of checking follows this, and NumPy's is here.

- An integer becomes the nearest valid one.
- So does a float, if both ends of its range are valid. Any other bad float, and NaN, becomes the kind's `harmless`.
- A value that spoils its row or its whole argument makes all of that `harmless`.
- Offsets are brought into range, then shifted to start at 0, and all become 0 if they still fall.
"""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING, Any

from safeops._core.checks.rules import KINDS, Number, Rule

if TYPE_CHECKING:
    from numpy.typing import NDArray


def whole_limits(rule: Rule, least: int, most: int) -> tuple[int, int]:
    """The least and the greatest valid integer, in a type that holds `least` to `most`."""
    start, end = KINDS[rule.kind].brackets[0], KINDS[rule.kind].brackets[1]
    if rule.low >= least:
        least = math.ceil(rule.low) if start == "[" else math.floor(rule.low) + 1
    if rule.high <= most:
        most = math.floor(rule.high) if end == "]" else math.ceil(rule.high) - 1
    return least, most


def bfloat16_limits(rule: Rule) -> tuple[float, float]:
    """The least and the greatest valid bfloat16 of a closed range. NumPy sees such values as float32."""

    def inwards(end: float, upwards: bool) -> float:
        (bits,) = struct.unpack("<I", struct.pack("<f", end if abs(end) < 3.4e38 else end * math.inf))
        bits += 0xFFFF * (upwards == (end > 0) and end != 0)  # away from zero
        return float(struct.unpack("<f", struct.pack("<I", bits & 0xFFFF0000))[0])

    return inwards(rule.low, True), inwards(rule.high, False)


def takes_nearest(rule: Rule, is_float: bool) -> bool:
    return not is_float or KINDS[rule.kind].brackets == "[]"


def nearest(rule: Rule, values: NDArray[Any], harmless: Number) -> NDArray[Any]:
    """Each value, or the valid one that is nearest to it."""
    import numpy as np

    if values.dtype.kind == "f":
        low, high = np.array([rule.low, rule.high]).astype(values.dtype)
        return np.asarray(np.clip(np.where(np.isnan(values), values.dtype.type(harmless), values), low, high))
    kind = np.iinfo(values.dtype)
    return np.asarray(np.clip(values, *whole_limits(rule, kind.min, kind.max)))


def offsets(rule: Rule, values: NDArray[Any]) -> NDArray[Any]:
    """The part of their repair that belongs to this rule."""
    if rule.kind == "offset":
        return nearest(rule, values, 0)
    repaired: NDArray[Any] = (
        values - values[:1] if rule.kind == "first_offset" else values * (values[1:] >= values[:-1]).all()
    )
    return repaired
