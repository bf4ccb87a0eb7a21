"""The record of what safeops did: one event per kind, op and call site, with a count."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, Callable

from safeops._core import console, report
from safeops._core.errors import BadInputError
from safeops._core.location import Line
from safeops._core.progress import progress as progress
from safeops._core.settings import Settings

# Each of these has a step and a value of its own, so it is reported every time, and logged again at this level.
# The other kinds are remedies, which may fire on every call.
_REPEATS = {"fault": logging.INFO, "skip": logging.INFO, "suspect": logging.DEBUG}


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


_Key = tuple[str, str, Line]
_events: dict[_Key, Event] = {}
_announced: set[tuple[str, str]] = set()
_counts: dict[tuple[str, _Key], int] = {}  # by report, since scopes may each have their own
_written: dict[tuple[str, _Key], int] = {}  # the count on each one's last line

in_force: Callable[[], Sequence[Settings]] = tuple
"""The settings whose report and dump folder apply to an event now. Scopes are built on this module, so it is set."""


def record(
    kind: str,
    op: str,
    line: Line,
    describe: Callable[[], str],
    *,
    setting: str,
    asked: bool = False,
    error: Exception | None = None,
    dump: str | None = None,
    settings: Settings | None = None,
) -> None:
    """Count an event. Its first time at a call site is logged, and warns unless it was asked for or raises.

    `describe` is called only when the text is needed. `setting` is what a user would change. The report takes
    the offending value from `error`. `settings` are those of the call, if other ones may be in force by now.
    """
    key = (kind, op, line)
    event, first = _events.get(key), False
    if event is None:
        new = Event(kind, op, str(line), 0, describe(), setting)
        event = _events.setdefault(key, new)
        first = event is new  # or another thread's came first
    event.count += 1
    message = describe() if kind in _REPEATS and not first else event.message
    sources = in_force() if settings is None else [settings]
    if kind == "skip" and settings is not None:  # the dropped step is also that of each scope that ran in it
        sources = [settings, *in_force()]
    paths = [source.report for source in sources if source.report]
    for path in dict.fromkeys(paths) if len(paths) > 1 else paths:
        count = _counts[path, key] = _counts.get((path, key), 0) + 1
        if count == 1 or kind in _REPEATS:
            _write(path, key, message=message, **_details(error), **({"dump": dump} if dump else {}))
    if first:
        _announce(key, message, asked)
    elif kind in _REPEATS:
        _log(_REPEATS[kind], key, message)


def _announce(key: _Key, message: str, asked: bool) -> None:
    kind, op, line = key
    if kind == "fault":
        _log(logging.ERROR, key, message)
    elif not asked:
        _log(logging.WARNING, key, message)
        console.warn(f"{message} {_when()}", line)
    elif kind in _REPEATS or (kind, op) not in _announced:
        _announced.add((kind, op))
        _log(logging.INFO, key, message)


def _when() -> str:
    return f"[rank {progress.rank}, step {progress.step}]"


def _log(level: int, key: _Key, message: str) -> None:
    kind, op, line = key
    if console.logger.isEnabledFor(level):
        console.log(level, f"{_when()} {message}", line, rank=progress.rank, step=progress.step, kind=kind, op=op)


def _details(error: Exception | None) -> dict[str, Any]:
    if not isinstance(error, BadInputError):
        return {}
    names = ("argument", "value", "position", "valid", "device", "module")
    return {**{name: getattr(error, name) for name in names}, "offenders": error.count}


def _write(path: str, key: _Key, **fields: Any) -> None:
    event = _events[key]
    count = _written[path, key] = _counts[path, key]
    common = {"kind": event.kind, "op": event.op, "where": event.where, "count": count, "setting": event._setting}
    report.write(path, {**common, **fields})


def write_totals() -> None:
    """Give each remedy that has fired since its last line in a report one more, with its count."""
    for (path, key), count in list(_counts.items()):
        if count > _written.get((path, key), 0):
            _write(path, key, message=_events[key].message, total=True)


def snapshot() -> list[Event]:
    return [dataclasses.replace(event) for event in list(_events.values())]


def clear() -> None:
    for table in (_counts, _written, _events, _announced, console.troubled):
        table.clear()
