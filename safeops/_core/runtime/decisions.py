"""What `skip` has decided so far."""

from __future__ import annotations

from typing import Any

from safeops._core.identity import ByIdentity


class Decisions:
    def __init__(self) -> None:
        self.votes = self.drops = 0
        self.most = 1.0  # the share that may be dropped, as of the latest vote
        self.latest = False  # whether the latest step was dropped
        self.latest_of: ByIdentity[Any, bool] = ByIdentity()  # the same, for each owner

    def note_vote(self, *, dropped: bool, most: float) -> None:
        self.votes, self.drops, self.most = self.votes + 1, self.drops + dropped, most

    def note_step(self, owner: Any, *, dropped: bool) -> None:
        self.latest = self.latest_of[owner] = dropped

    def complaint(self) -> str | None:
        """Why the run has failed, if it dropped too many of its steps."""
        if not self.drops or self.drops / self.votes <= self.most:
            return None
        return (
            f"safeops: {self.drops:,} of {self.votes:,} steps were dropped, and SAFEOPS_MAX_SKIPPED allows "
            f"{self.most * 100:g}%, so the exit status is 1."
        )
