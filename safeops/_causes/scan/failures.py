"""What went wrong with a batch, in a form that is small, pickles, and holds on to no tensor."""

from __future__ import annotations

import traceback
from typing import NamedTuple

from safeops._core.checks.violations import Violation
from safeops._core.errors import BadInputError
from safeops._core.evidence.refusals import VIOLATION_ATTRIBUTE
from safeops._core.runtime import location
from safeops._core.runtime.location import Line
from safeops._core.terminal import inert

_LONGEST_TEXT = 500


class Failure(NamedTuple):
    error: BadInputError
    violation: Violation | None = None  # if a check refused it


def failure(error: Exception, during: str) -> Failure:
    """Any other error than ours becomes a `BadInputError`, with `during` as its op."""
    if isinstance(error, BadInputError):
        attributes = dict(vars(error))
        violation = attributes.pop(VIOLATION_ATTRIBUTE, None)
        return Failure(type(error)(*error.args, **attributes), violation)
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    where = str(location.joined(*location.chosen(Line(frame.f_code.co_filename, at) for frame, at in frames)).user)
    text = inert(" ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_TEXT])
    return Failure(BadInputError(f"{during}: {text}\n  at {where}", op=during, where=where))
