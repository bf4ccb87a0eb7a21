"""What has happened in this process. `events` writes to it."""

from __future__ import annotations

import dataclasses

from safeops._core.runtime.location import Line


@dataclasses.dataclass
class Event:
    kind: str
    """One of fault, rewrite, fallback, hold, skip and suspect."""
    op: str
    where: str
    count: int
    message: str
    """What happened the first time."""
    _setting: str = dataclasses.field(default="", repr=False)


Key = tuple[str, str, Line]
"""An event's kind, op and call site."""


class History:
    def __init__(self) -> None:
        self.events: dict[Key, Event] = {}
        self.announced: set[tuple[str, str]] = set()
        self.counts: dict[tuple[str, Key], int] = {}  # by report, since scopes may each have their own
        self.written: dict[tuple[str, Key], int] = {}  # the count on each one's last line
        self.dropped: dict[object, None] = {}  # the samples that `skip` dropped steps for, in order
        self.refused: tuple[int, list[object]] = (0, [])  # the latest step with a fault, and its samples
        self.said: set[object] = set()  # the subjects that the console mentions only once
