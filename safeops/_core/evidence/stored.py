"""JSON as reports and dumps store it."""

from __future__ import annotations

import math
from typing import Any

from safeops._core import containers

NOT_FINITE = ("NaN", "Infinity", "-Infinity")
"""JSON has no such numbers, so they are these strings, which `float` in Python and `Number` in JavaScript read."""


def encode(value: Any) -> bytes:
    """One line of strict JSON, in ASCII."""
    import json

    return json.dumps(containers.mapped(_plain, value), allow_nan=False).encode("ascii")


def _plain(value: Any) -> Any:
    if hasattr(value, "item"):  # a NumPy scalar, as a class count or an ignored label may be
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return NOT_FINITE[0 if math.isnan(value) else 1 if value > 0 else 2]
    return value
