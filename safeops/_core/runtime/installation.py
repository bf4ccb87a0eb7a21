"""Install one patch, or say why it cannot be."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from safeops._core.errors import SafeOpsWarning
from safeops._core.runtime.state import state


@contextmanager
def attempt(framework: str, ops: Iterable[str], whole: bool = False) -> Iterator[None]:
    """Install one patch. A failure, such as a private hook that has moved, skips it with a reason.

    `whole` marks the attempt around all of a library's patches, which report their own successes.
    """
    try:
        yield
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        names = [op for op in ops if not whole or (framework, op) not in state.status]
        state.status.update({(framework, op): f"cannot be installed ({reason})" for op in names})
        warn(f"safeops cannot guard {framework}'s {'ops' if whole else ', '.join(names)} ({reason})")
    else:
        for op in () if whole else ops:
            state.status.setdefault((framework, op), None)


def warn(message: str) -> None:
    try:
        warnings.warn(message, SafeOpsWarning, stacklevel=2)
    except SafeOpsWarning:  # warnings are errors here, but the user's import must not fail
        print(message, file=sys.stderr)
