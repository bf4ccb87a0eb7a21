"""The place where a NaN or infinity was born, as `BadValueError.origin` gives it."""

from __future__ import annotations

from typing import NamedTuple


class Origin(NamedTuple):
    """Plain values only: it is pickled with its error, and sent to other ranks as a list."""

    op: str
    where: str
    """The user's `file:line`. For a gradient, `op` and `where` are those of the forward call."""
    module: str | None
    backward: bool
    cause: str
    """Such as "sqrt of -1.3"."""
