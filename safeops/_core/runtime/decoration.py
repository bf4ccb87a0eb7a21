"""What `guard` and `safe_loss` leave on a wrapper, for a backend whose compiler reads source and never calls it."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, Callable

from safeops._core.policy.policy import Policy
from safeops._core.runtime.loss import LossSpec

_ATTRIBUTE = "_safeops_decoration"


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
