"""A fault comes back when a later step uses the forward pass that had it, or that pass's results.

A loop may keep such a pass: with `retain_graph`, for a GAN's generator, or because it computes ahead of its steps.
"""

from __future__ import annotations

import copy

from safeops._core import errors
from safeops._core.errors import SafeOpsError

THROUGH = "A later backward pass went through results that were computed along with that call. Compute them again."
GIVEN = "A later step was given a result of that step. Compute it again when safeops.step_was_dropped()."


def spoils(fault: SafeOpsError) -> bool:
    """Whether it concerns the forward passes since the last sync point.

    One that a backward pass brought back, on any rank, does not. Or a loop that computes ahead would never recover.
    """
    return THROUGH not in str(fault)


def again(fault: SafeOpsError, how: str = THROUGH) -> SafeOpsError:
    """A copy that says how it came back. It has no traceback, which would keep the forward pass alive."""
    copied = copy.copy(fault)
    if how not in str(fault):
        errors.add_line(copied, how)
    return copied


def explain(first: SafeOpsError, latest: SafeOpsError) -> None:
    """Tell the first fault of a streak how the latest one came back, if it did."""
    for how in (THROUGH, GIVEN):
        if how in str(latest) and how not in str(first):
            errors.add_line(first, how)
