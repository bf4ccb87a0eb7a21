"""The errors and the warning that safeops raises.

Each error also derives from the built-in types that the frameworks raise for the same mistake, so an
existing `except` keeps catching it. Each can be built from a message alone, because that is how a
DataLoader re-raises a worker's error; the attributes are then None.
"""

from __future__ import annotations

import re
from typing import Any

from safeops._core import tracebacks

_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|not enough memory|memory not enough|ResourceExhausted|ALLOC_FAILED", re.I)


class SafeOpsError(Exception):
    """The base of every safeops error."""

    __module__ = "safeops"

    def __init__(self, *args: Any, **attributes: Any) -> None:
        super().__init__(*args)
        vars(self).update(attributes)
        tracebacks.hide_frames()


class BadInputError(SafeOpsError, RuntimeError, ValueError):
    """A call was refused because its input would fault, crash, or go out of bounds."""

    __module__ = "safeops"

    op: str | None = None
    argument: str | None = None
    value: int | float | None = None
    """The first offender, in row-major order."""
    position: tuple[int, ...] | None = None
    count: int | None = None
    """How many values offend."""
    valid: tuple[int | float, int | float] | None = None
    """(low, high); half-open for indices."""
    device: str | None = None
    where: str | None = None
    """The user's `file:line`."""
    module: str | None = None
    """The path of the layer within its model, such as `transformer.wpe`."""
    samples: tuple[Any, ...] = ()
    """The dataset indices that are shown to hold the offender."""


class BadIndexError(BadInputError, IndexError):
    """An index, id or label is out of range."""

    __module__ = "safeops"


class BadValueError(BadInputError):
    """A value is outside the op's domain, such as a NaN or a probability above 1."""

    # Not an IndexError: a `for` loop over a sequence would take that for the end of the data.
    __module__ = "safeops"

    origin: Any = None
    """With `trace="nan"`: where the NaN or infinity was born, with `op`, `where`, `module` and `backward`."""


class ScheduleError(SafeOpsError, RuntimeError, ValueError):
    """Training ran past the end of a schedule."""

    __module__ = "safeops"

    step: int | None = None
    length: int | None = None


class DeviceFaultError(SafeOpsError, RuntimeError):
    """Debug mode caught the device faulting, or a kernel giving a wrong result."""

    __module__ = "safeops"


class ConfigError(SafeOpsError, ValueError):
    """A setting, a patch file or the use of a decorator is wrong."""

    __module__ = "safeops"


class SafeOpsWarning(UserWarning):
    """safeops stepped in unasked, or saw input that is legal but suspect."""

    __module__ = "safeops"


def add_line(error: SafeOpsError, line: str) -> None:
    """Extend the message itself. `add_note` needs Python 3.11, and `str(error)` leaves its notes out."""
    error.args = (f"{error}\n  {line}",)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(f"{type(error).__name__} {error}") is not None
