"""The record of what safeops did: one event per kind, op and call site, with a count."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any, Callable

from safeops._core.errors import BadInputError
from safeops._core.evidence import console, ranks, report
from safeops._core.evidence.history import Event, Key
from safeops._core.runtime.location import Line
from safeops._core.runtime.state import state
from safeops._core.settings import Settings

# Each of these has a step and a value of its own, so it is reported every time, and logged again at this level.
# The other kinds are remedies, which may fire on every call.
_REPEATS = {"fault": logging.INFO, "skip": logging.INFO, "suspect": logging.DEBUG}
MOST_DROPPED = 200  # samples that the summary lists
LENGTH_ATTRIBUTE = "_dataset_length"  # of an error that names samples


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
    event, first = state.history.events.get(key), False
    if event is None:
        new = Event(kind, op, str(line), 0, describe(), setting)
        event = state.history.events.setdefault(key, new)
        first = event is new  # or another thread's came first
    event.count += 1
    if isinstance(error, BadInputError):
        _note_samples(kind, error)
    message = describe() if kind in _REPEATS and not first else event.message
    sources = state.settings_in_force() if settings is None else [settings]
    if kind == "skip" and settings is not None:  # the dropped step is also that of each scope that ran in it
        sources = [settings, *state.settings_in_force()]
    paths = [source.report for source in sources if source.report]
    for path in dict.fromkeys(paths) if len(paths) > 1 else paths:
        count = state.history.counts[path, key] = state.history.counts.get((path, key), 0) + 1
        if count == 1 or kind in _REPEATS:
            _write(path, key, message=message, **details(error), **({"dump": dump} if dump else {}))
    if first:
        _announce(key, message, asked)
    elif kind in _REPEATS:
        _log(_REPEATS[kind], key, message)


def _note_samples(kind: str, error: BadInputError) -> None:
    """A dropped step has one error, but each of its batches may have had a fault."""
    history = state.history
    step, samples = history.refused
    samples = [*(samples[-MOST_DROPPED:] if step == state.step else ()), *error.samples]
    history.refused = (state.step, samples)
    if kind == "skip" and len(history.dropped) <= MOST_DROPPED:
        history.dropped.update(dict.fromkeys(samples))


def _announce(key: Key, message: str, asked: bool) -> None:
    kind, op, line = key
    if kind == "fault":
        _log(logging.ERROR, key, message)
    elif not asked:
        _log(logging.WARNING, key, message)
        console.warn(f"{message} {_when()}", line)
    elif kind in _REPEATS or (kind, op) not in state.history.announced:
        state.history.announced.add((kind, op))
        _log(logging.INFO, key, message)


def _when() -> str:
    return f"[rank {ranks.rank()}, step {state.step}]"


def _log(level: int, key: Key, message: str) -> None:
    kind, op, line = key
    if console.logger.isEnabledFor(level):
        console.log(level, f"{_when()} {message}", line, rank=ranks.rank(), step=state.step, kind=kind, op=op)


def details(error: Exception | None) -> dict[str, Any]:
    if not isinstance(error, BadInputError):
        return {}
    names = ("argument", "value", "position", "valid", "device", "module")
    samples = {"samples": error.samples} if error.samples else {}
    if vars(error).get(LENGTH_ATTRIBUTE) is not None:
        samples[report.LENGTH] = vars(error)[LENGTH_ATTRIBUTE]
    return {**{name: getattr(error, name) for name in names}, "offenders": error.count, **samples}


def _write(path: str, key: Key, **fields: Any) -> None:
    event = state.history.events[key]
    count = state.history.written[path, key] = state.history.counts[path, key]
    common = {"kind": event.kind, "op": event.op, "where": event.where, "count": count, "setting": event._setting}
    report.write(path, {**common, **fields})


def write_totals() -> None:
    """Give each remedy that has fired since its last line in a report one more, with its count."""
    for (path, key), count in list(state.history.counts.items()):
        if count > state.history.written.get((path, key), 0):
            _write(path, key, message=state.history.events[key].message, total=True)


def snapshot() -> list[Event]:
    return [dataclasses.replace(event) for event in list(state.history.events.values())]
