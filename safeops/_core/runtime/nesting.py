"""How deep inside safeops the current thread is.

Kernels call other guarded ops (`embedding` calls `index_select`), and so do checks and remedies. The
outermost call has been checked under the name that the user knows, so the inner ones are not checked again.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

OUTSIDE = 0
CHECKED = 1  # no more checks; remedies still apply
REWRITING = 2  # nor rewrites, because a sound op may itself be built on the rewritten one
UNGUARDED = 3  # nothing applies


class _Thread(threading.local):
    level = OUTSIDE
    scaling = False  # a loss scaler is stepping, and deals with its own overflows
    learning = False  # a model's forward pass has begun, and only its loss is expected before the backward pass
    stepping = False  # an optimizer inside another, or a subclass's `super().step()`, is part of the same step
    traced_scopes = 0  # those that are open and trace NaN; several tasks may share the thread


thread = _Thread()


@contextmanager
def at_level(level: int) -> Iterator[None]:
    outer = thread.level
    thread.level = max(level, outer)
    try:
        yield
    finally:
        thread.level = outer


def unguarded() -> AbstractContextManager[None]:
    return at_level(UNGUARDED)
