"""The few words of the state that native code reads without the GIL. torch's native/interpreter.h has the same list."""

from __future__ import annotations

import array
from typing import Any

GENERATION = 0  # it rises whenever an answer that native code has kept may have changed
ACTIVE = 1  # 0 if no call needs anything of safeops
TAINTED = 2  # `State.tainted`
UNREAD = 3  # the size of `State.unread`
CAPTURES = 4  # how many graphs are being captured
NEWS = 5  # native code sets it when it has something to add to `State.busy`

signals = array.array("q", [0] * 6)


class Unread(set[Any]):
    """A set that keeps its size among the signals. Only one thread at a time adds or discards a given member."""

    def __init__(self) -> None:
        signals[UNREAD] = 0

    def add(self, member: Any) -> None:
        signals[UNREAD] += member not in self
        super().add(member)

    def discard(self, member: Any) -> None:
        signals[UNREAD] -= member in self
        super().discard(member)
