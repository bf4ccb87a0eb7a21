"""Note each batch that a loader delivers. This runs on every clean step, so it calls no code of the user's."""

from __future__ import annotations

import dis
import inspect
import sys
import threading
from types import FrameType
from typing import Any, Callable

from safeops._causes.rows import draws, fields
from safeops._causes.rows.batches import Batch, Feed, recent
from safeops._causes.rows.draws import Draw
from safeops._causes.rows.loaders import Loaders
from safeops._core.evidence import console
from safeops._core.evidence.causes import Refusal
from safeops._core.runtime.forgiveness import forgiven
from safeops._core.runtime.state import state

HOOK = "DataLoader"
_MOST_AWAITED = 8 * 2**20  # bytes of the draws that workers have yet to answer
_FOR = dis.opmap["FOR_ITER"]

Answered = Callable[[Feed, Any], "Draw | None"]
"""Takes from `feed.drawn` the draw that the iterator has just used up."""


def is_on() -> bool:
    """A scope that has yet to begin counts too: its first batch is loaded before it."""
    scope = state.current()
    return (scope is not None and scope.policy.mode.guards) or any(p.mode.guards for p in state.scope_policies())


def begin(iterator: Any, loaders: Loaders) -> Feed:
    """A new pass. The iterator may have made others, if its workers persist."""
    if _explain not in state.explainers:
        state.explainers.insert(0, _explain)
    if iterator in recent().feeds:
        recent().feeds[iterator].end()
    feed = recent().feeds[iterator] = Feed(loaders, iterator, state.clock)
    return feed


def _explain(refusal: Refusal) -> None:
    """Whatever fails here, the user must still get the error."""
    if state.rehearsal:  # a scan knows its own rows
        return
    try:
        from safeops._causes.rows import blame

        blame.explain(refusal)
    except Exception as error:
        console.notice("samples", f"safeops could not trace a refusal back to its sample ({error!r}).")


def note_draw(feed: Feed, number: int, drawn: Any) -> None:
    has_room = sum(draw.size for draw in list(feed.drawn.values()) if draw) < _MOST_AWAITED
    feed.drawn[number] = draws.keep(feed.loaders, drawn, feed.batched) if has_room else None


def deliver(feed: Feed, fetch: Callable[[Any], Any], iterator: Any, answered: Answered) -> Any:
    """Run the iterator's `__next__`."""
    feed.fetching = threading.get_ident()
    try:
        data = fetch(iterator)
    except StopIteration:
        feed.end()
        raise
    finally:
        feed.fetching = None
        draw = answered(feed, iterator)
    _note_batch(feed, draw, data)
    return data


@forgiven(HOOK)
def _note_batch(feed: Feed, draw: Draw | None, data: Any) -> None:
    if not feed.delivered:
        feed.direct, feed.first_step = _is_plain_loop(), state.step
    feed.lead += state.step == feed.first_step
    batch = Batch(feed, draw, next(state.clock), state.step)
    feed.delivered += 1
    if draw is None:
        batch.copies, batch.size = fields.small_copies(feed.loaders, data)
    recent().add(batch)


def _is_plain_loop() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("safeops._", "tqdm.")):
        frame = frame.f_back
    if frame is None or frame.f_code.co_flags & inspect.CO_GENERATOR:
        return False
    return frame.f_code.co_code[frame.f_lasti] == _FOR
