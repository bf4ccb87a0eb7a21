"""What the decorators leave on a wrapper, for a backend whose compiler reads source and never calls it."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, Callable

from safeops._core import catalog
from safeops._core.checks.guards import Guard
from safeops._core.evidence import console
from safeops._core.policy.policy import Policy
from safeops._core.runtime.declared import Declared
from safeops._core.runtime.loss import LossSpec
from safeops._core.runtime.state import state

_ATTRIBUTE = "_safeops_decoration"
DECLARED_ATTRIBUTE = "_safeops_declared"


@dataclass(frozen=True, eq=False)
class Decoration:
    function: Callable[..., Any]
    loss: LossSpec | None
    policy: Callable[[], Policy]
    around: Callable[[Callable[..., Any]], Callable[..., Any]]
    """Makes the same wrapper for another callable that takes the function's arguments."""
    wrapper: Callable[..., Any]

    def mark(self) -> None:
        setattr(self.wrapper, _ATTRIBUTE, self)


def find(function: Any) -> Decoration | None:
    """The outermost decoration, even under other libraries' wrappers."""
    marked = inspect.unwrap(function, stop=lambda wrapper: hasattr(wrapper, _ATTRIBUTE))
    found = getattr(marked, _ATTRIBUTE, None)
    return found if isinstance(found, Decoration) else None


def declared(function: Any) -> Declared | None:
    """The outermost declaration of `safeops.checked` or of a patch file, even under other libraries' wrappers."""
    marked = inspect.unwrap(function, stop=lambda wrapper: hasattr(wrapper, DECLARED_ATTRIBUTE))
    found = getattr(marked, DECLARED_ATTRIBUTE, None)
    return found if isinstance(found, Declared) else None


def say_unchecked(guard: Guard, reason: str) -> None:
    """Say once that a declared function is not checked in compiled code."""
    scope = state.current()
    if scope is not None and scope.checks and not scope.policy.disables([*guard.names, catalog.COMPILED]):
        text = f"safeops: the checks declared on {guard.op} are not made, because {reason}."
        console.notice(("declared", guard.op, reason), text)
