"""Tell the user through `logging`, `warnings` and standard error, in text that a terminal will not act on."""

from __future__ import annotations

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from safeops._core.errors import SafeOpsWarning
from safeops._core.runtime.location import Line, locate
from safeops._core.runtime.state import state
from safeops._core.terminal import inert, inert_lines

logger = logging.getLogger("safeops")
logger.addHandler(logging.NullHandler())


def log(level: int, text: str, line: Line, **attributes: Any) -> None:
    if logger.isEnabledFor(level):
        record = logger.makeRecord(logger.name, level, inert(line.file), line.number, "%s", (inert_lines(text),), None)
        vars(record).update(attributes)  # `extra` raises if the user's record factory sets a rank too
        logger.handle(record)


def shows_log() -> bool:
    """Whether the user's logging puts a warning of ours on the console."""
    streams = [stream for stream in (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__) if stream is not None]
    current = logger if logger.isEnabledFor(logging.WARNING) else None
    while current is not None:
        for handler in current.handlers:
            # Rich's handler has a console in place of a stream.
            stream = getattr(handler, "stream", None) or getattr(getattr(handler, "console", None), "file", None)
            if handler.level <= logging.WARNING and stream in streams:
                return True
        current = current.parent if current.propagate else None
    return False


def warn(text: str, line: Line) -> None:
    """Warn at the user's line, of something that was just logged.

    Only a warning obeys filters and can be caught, so one is always issued. If the log has put the text on the
    console already, the warning is not printed as well.
    """
    warning = SafeOpsWarning(inert_lines(text))
    with _unprinted(warning) if shows_log() else contextlib.nullcontext():
        warnings.warn_explicit(warning, SafeOpsWarning, inert(line.file), line.number)


@contextlib.contextmanager
def _unprinted(warning: Warning) -> Iterator[None]:
    """Python prints nothing for this one warning. Those of other threads print as usual."""
    # After `logging.captureWarnings`, an empty text would still make a record.
    hook = "showwarning" if getattr(warnings.showwarning, "__module__", None) == "logging" else "formatwarning"
    usual = getattr(warnings, hook)
    setattr(
        warnings, hook, lambda message, *rest, **named: "" if message is warning else usual(message, *rest, **named)
    )
    try:
        yield
    finally:
        setattr(warnings, hook, usual)


def say(text: str) -> None:
    """Print on standard error, which may be closed, absent, or a file on a full disk."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"{inert_lines(text)}\n")  # in one piece, because ranks share a console
            sys.stderr.flush()


def _is_news(subject: object) -> bool:
    said = state.history.said
    known = subject in said
    said.add(subject)
    return not known


def notice(subject: object, text: str) -> None:
    """Say once that something is off. It is no Python warning, so a program that makes those errors still runs."""
    if _is_news(subject):
        log(logging.WARNING, text, locate().user)
        if logger.level <= logging.WARNING and not shows_log():
            say(text)


def trouble(path: str, text: str) -> None:
    """Warn once that evidence cannot be kept at `path`. This never raises, even where warnings are errors."""
    if not _is_news(path):
        return
    line = locate().user
    log(logging.WARNING, text, line)
    try:
        warn(text, line)
    except SafeOpsWarning:
        if not shows_log():
            say(text)


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
