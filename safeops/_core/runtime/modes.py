"""The modes. Each says when a check is read, and what a fault does."""

from __future__ import annotations

from typing import NamedTuple


class Mode(NamedTuple):
    name: str
    guards: bool = True
    waits: bool = False
    """A bad argument gets a replacement, and its fault waits for a sync point."""
    votes: bool = False
    """That sync point is the next optimizer step, which is then dropped."""
    at_reads: bool = False
    """Each read of a device by the host is a sync point too, and bad input that is on the host raises at once."""
    watches: bool = False
    """The kernel itself is waited for, and compared with the CPU's."""

    @property
    def is_prompt(self) -> bool:
        """A fault raises as soon as the host can know of it. In `raise`, those of compiled code and graphs may wait."""
        return self.at_reads or not self.waits


MODES = {
    mode.name: mode
    for mode in (
        Mode("raise"),
        Mode("async", waits=True, at_reads=True),
        Mode("defer", waits=True),
        Mode("skip", waits=True, votes=True),
        Mode("debug", watches=True),
        Mode("off", guards=False),
    )
}
