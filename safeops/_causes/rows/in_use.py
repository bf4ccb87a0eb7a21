"""Which of the latest batches a refused call may have been working on."""

from __future__ import annotations

import threading
from typing import NamedTuple

from safeops._causes.rows.batches import Batch, Feed, Recent

_MOST_AHEAD = 16
_MOST_STEPS = 8


class Window(NamedTuple):
    """One loader's batches from before the refused call, oldest first."""

    batches: list[Batch]
    reach: int
    """How many of the last ones may have been in use. 0 if the program seems to be done with the loader."""
    is_complete: bool
    """No batch that may have been in use is missing from those."""

    @property
    def feed(self) -> Feed:
        return self.batches[0].feed

    @property
    def in_use(self) -> list[Batch]:
        return self.batches[-self.reach :] if self.reach else []


def windows(recent: Recent, order: int, step: int, whole_step: bool) -> list[Window]:
    """One for each loader, the latest to deliver first. `whole_step` if the fault may come from any batch of a step."""
    thread, by_feed = threading.get_ident(), dict[Feed, list[Batch]]()
    for batch in recent.batches():
        if batch.order < order and batch.feed.fetching != thread:  # or else the fault is in the making of a batch
            by_feed.setdefault(batch.feed, []).append(batch)
    found: list[Window] = []
    for batches in sorted(by_feed.values(), key=lambda batches: -batches[-1].order):
        latest, feed = batches[-1], batches[-1].feed
        reach, is_sure = _reach(latest, thread, whole_step)
        is_finished = feed.direct and latest.thread == thread and feed.ended is not None and feed.ended < order
        # Several optimizers may each step on one batch.
        is_recent = step - latest.step <= reach + (_MOST_STEPS if feed.ended is None and not found else 1)
        is_kept = reach <= len(batches) or batches[0].number == 0
        found.append(Window(batches, reach if is_recent and not is_finished else 0, is_sure and is_kept))
    if any(each.reach and each.feed.direct and each.batches[-1].thread == thread for each in found):
        found = [each for each in found if each.batches[-1].thread == thread]  # other threads have their own loops
    return found


def _reach(latest: Batch, thread: int, whole_step: bool) -> tuple[int, bool]:
    """How many of a loader's batches may have been waiting for their turn, and whether that is surely enough."""
    feed = latest.feed
    has_stepped = latest.step > feed.first_step
    if latest.thread != thread:
        return max(_MOST_AHEAD, feed.lead if has_stepped or feed.ended is not None else 0), True
    if has_stepped:
        return feed.lead, True
    if feed.direct and not whole_step:
        return 1, True
    # With no step yet, nothing tells how far ahead the program reads. One that has read to the end may hold them all.
    return min(feed.lead, _MOST_AHEAD), feed.lead <= _MOST_AHEAD or not (whole_step or feed.ended is not None)
