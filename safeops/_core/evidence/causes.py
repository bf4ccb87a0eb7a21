"""What is known of a refusal, for those who can tell more about its cause."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from safeops._core.checks.messages import Site
from safeops._core.checks.violations import Violation
from safeops._core.errors import BadInputError


class Refusal(NamedTuple):
    error: BadInputError
    site: Site
    violation: Violation
    order: int  # `state.clock` when the check was made, which in a waiting mode is long before it is read
    values: Any = None  # the tensor that was checked, if its check was read at once
    to_dump: list[Any] | None = None  # if a dump is being made: more `Argument`s for it, which an explainer may add


Explainer = Callable[[Refusal], None]
"""It adds lines and attributes to the error. It runs only on the failing path, and outside the guards."""
