"""A fault comes back when a later backward pass goes through the forward pass that had it.

A loop may keep such a pass: with `retain_graph`, for a GAN's generator, or because it computes ahead of its steps.
"""

from __future__ import annotations

import copy

from safeops._core import errors
from safeops._core.errors import SafeOpsError

_REUSED = "A later backward pass went through results that were computed along with that call. Compute them again."


def spoils(fault: SafeOpsError) -> bool:
    """Whether it concerns the forward passes since the last sync point.

    One that came back, here or on another rank, does not. Otherwise a loop that computes ahead would never recover.
    """
    return _REUSED not in str(fault)


def again(fault: SafeOpsError) -> SafeOpsError:
    """A copy that says why it came back. It has no traceback, which would keep the forward pass alive."""
    copied = copy.copy(fault)
    if _REUSED not in str(fault):
        errors.add_line(copied, _REUSED)
    return copied
