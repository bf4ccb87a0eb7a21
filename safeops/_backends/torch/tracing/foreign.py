"""Add a NaN's origin to another library's error for it, such as that of `torch.distributions`."""

from __future__ import annotations

import math
import re
import sys
import traceback
from typing import Any, Callable

import torch

from safeops._backends.torch import internals
from safeops._backends.torch.tracing import readings
from safeops._backends.torch.tracing.tracer import LINEAGE
from safeops._causes.nan import births
from safeops._core import patching
from safeops._core.checks import rules
from safeops._core.errors import BadValueError, SafeOpsError
from safeops._core.runtime import nesting
from safeops._core.runtime.forgiveness import forgiven
from safeops._core.runtime.state import state

_ABOUT_NAN = re.compile(r"\b(nans?|inf|infs|infinit\w+|non-?finite|not finite|invalid values)\b", re.I)
_LEAD = "safeops traced a value that is not finite"


@forgiven("trace")
def _annotate(error: BaseException) -> None:
    """The value is looked for among the variables of the calls that the error passed through, innermost first."""
    said = " ".join([str(error), *getattr(error, "__notes__", ())])
    if isinstance(error, SafeOpsError) or _LEAD in said or not _ABOUT_NAN.search(said):
        return
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    variables = (pair for frame in reversed(frames) for pair in list(frame.f_locals.items()))
    with nesting.unguarded(), internals.unobserved():
        for name, value in variables:
            if issubclass(type(value), torch.Tensor) and readings.is_readable(value) and _tell(error, name, value):
                return


def _tell(error: Any, name: str, tensor: Any) -> bool:
    order, rule = next(state.clock), rules.loss(None, name).rule
    LINEAGE.note_check(order, rule, readings.read(tensor.detach()))
    taint = LINEAGE.taint_of(order)
    if taint is None or not (taint.nan or any(births.is_born(each) for each in taint.inf)):  # a mask is no fault
        return False
    note = BadValueError(f"{_LEAD}, in `{name}`.")
    births.tell(note, math.nan if taint.nan else math.inf, taint)
    if hasattr(error, "add_note"):  # since Python 3.11
        error.add_note(str(note))
    else:
        error.args = (f"{error}\n{note}",)
    return True


def _annotating(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except ValueError as error:
        _annotate(error)
        raise


def _on_uncaught(original: Callable[..., Any], kind: Any, error: BaseException, frames: Any) -> Any:
    _annotate(error)
    return original(kind, error, frames)


def install() -> None:
    """Any library's error gets the note if it ends the program. That of a distribution gets it even if it is caught."""
    patching.wrap(sys, "excepthook", _on_uncaught)
    for name in internals.DISTRIBUTION_CHECKS:
        patching.wrap(torch.distributions.Distribution, name, _annotating)
