"""A failure in a hook's own bookkeeping is logged once, and never fails the call that the hook is on."""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar

from safeops._core.evidence import console

Result = TypeVar("Result")


def forgiven(hook: str) -> Callable[[Callable[..., Result]], Callable[..., Result | None]]:
    """Decorate a function that only keeps notes. If it fails, it returns None."""

    def decorate(function: Callable[..., Result]) -> Callable[..., Result | None]:
        @functools.wraps(function)
        def call(*args: Any) -> Result | None:
            try:
                return function(*args)
            except Exception as error:
                text = f"safeops: its {hook} hook failed with {error!r}, and the call went on. Please report this."
                console.notice(("hook", hook), text)
                return None

        return call

    return decorate
