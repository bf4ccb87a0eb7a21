"""The few lines with which a run that had events ends."""

from __future__ import annotations

import logging
import sys
from collections.abc import Sequence

from safeops._core.evidence import console, events, ranks
from safeops._core.evidence.digest import counted, in_order
from safeops._core.evidence.history import Event
from safeops._core.runtime import location
from safeops._core.runtime.state import state

_MOST_ROWS = 10
_GRAVEST_FIRST = ("fault", "skip", "suspect", "hold", "fallback", "rewrite")


def end_run() -> None:
    """Close the reports' counts, and show the summary unless the user has turned the `safeops` logger down."""
    events.write_totals()
    happened = events.snapshot()
    if not happened or console.logger.level > logging.WARNING:
        return
    text = _text(happened)
    console.log(logging.WARNING, text, location.Line("safeops", 0), rank=ranks.rank(), step=state.step)
    if not console.shows_log():
        console.say(text)


def _text(happened: Sequence[Event]) -> str:
    groups: dict[tuple[str, str, str], list[Event]] = {}
    for event in happened:
        groups.setdefault((event.kind, event.op, event._setting), []).append(event)
    ranked = sorted(groups.values(), key=lambda group: (_GRAVEST_FIRST.index(group[0].kind), -_total(group)))
    rows = [_row(group) for group in ranked[:_MOST_ROWS]]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [f"safeops summary ({_who()}): {counted(_total(happened), 'event')}"]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if rest := [event for group in ranked[_MOST_ROWS:] for event in group]:
        lines.append(f"  and {counted(_total(rest), 'other event')}; SAFEOPS_REPORT lists them all")
    if dropped := list(state.history.dropped):
        shown = in_order(dropped[: events.MOST_DROPPED])
        more = " and more; SAFEOPS_REPORT lists them all" if len(dropped) > len(shown) else ""
        lines.append(f"  steps were dropped for these dataset indices: {shown}{more}")
    return "\n".join(lines)


def _row(group: Sequence[Event]) -> tuple[str, ...]:
    busiest = max(group, key=lambda event: event.count)
    others = f" and {counted(len(group) - 1, 'other line')}" if len(group) > 1 else ""
    times = counted(_total(group), "time")
    # The mode decides what becomes of bad input, but no mode mends it.
    advice = "" if busiest._setting == "SAFEOPS_MODE" else f"to change: {busiest._setting}"
    return busiest.kind, busiest.op, times, f"at {busiest.where}{others}", advice


def _who() -> str:
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.current_process().daemon:  # as a DataLoader's workers are
        return f"rank {ranks.rank()}, worker {multiprocessing.current_process().name}"
    return f"rank {ranks.rank()}, step {state.step}"


def _total(group: Sequence[Event]) -> int:
    return sum(event.count for event in group)
