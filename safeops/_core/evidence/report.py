"""Write and read a report: a JSON Lines file that many processes share. docs/evidence.md gives the format."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

from safeops._core.errors import ConfigError
from safeops._core.evidence import console, ranks, stored

FORMAT = 1
LENGTH = "dataset_length"
SCAN_BEGAN = "scan"  # the kind of a scan's first line
_PATIENCE = 1.0  # seconds; a writer that was suspended while it held the lock must not stall the job


def write(path: str, fields: dict[str, Any]) -> None:
    """Add one line. A failure warns once, and the next line is tried all the same: a full disk may be cleared."""
    try:
        _append(path, stored.encode({"format": FORMAT, **ranks.stamp(), **fields}) + b"\n")
    except (OSError, ValueError, ImportError) as error:
        console.trouble(path, f"safeops cannot write its report to {path} ({console.reason(error)}). The run goes on.")


def lines(file: io.BufferedReader) -> Iterator[dict[str, Any]]:
    """Without any line that a kill has torn. An editor may have saved the file in another encoding."""
    import json

    for number, text in enumerate(io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="replace"), 1):
        try:
            line = json.loads(text)
        except (ValueError, RecursionError) as error:
            if text.startswith("{") and text.rstrip(", \n").endswith("}"):  # it is whole, so someone has edited it
                raise ConfigError(f"line {number} of the report is not JSON ({error}).") from None
            continue
        if isinstance(line, dict) and isinstance(line.get("kind"), str) and "format" in line:
            if line["format"] != FORMAT:
                raise ConfigError(
                    f"line {number} of the report has format {line['format']!r}, and this safeops reads 1."
                )
            yield line


def read(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    name, count = os.fspath(path), 0
    try:
        with open(os.path.expanduser(name), "rb") as file:
            is_empty = not file.peek(1)
            for count, line in enumerate(lines(file), 1):  # noqa: B007 - the count is read below
                yield line
    except OSError as error:
        raise ConfigError(f"the report {name!r} cannot be read ({console.reason(error)}).") from None
    if not (count or is_empty):
        raise ConfigError(f"{name!r} is not a safeops report.")


def _append(path: str, line: bytes) -> None:
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    # Opened for each line, so that no buffer dies with a killed process and the file can be rotated.
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
    try:
        with _turn(path) as alone:
            size = os.fstat(descriptor).st_size
            if size and os.path.isfile(path):
                os.lseek(descriptor, size - 1, os.SEEK_SET)
                if os.read(descriptor, 1) != b"\n":  # a killed writer's torn line
                    line = b"\n" + line
            try:
                while line:
                    line = line[os.write(descriptor, line) :]
            except OSError:
                if alone:  # take back the part that fitted on the disk
                    with contextlib.suppress(OSError):
                        os.ftruncate(descriptor, size)
                raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _turn(path: str) -> Iterator[bool]:
    """Hold the report's lock if it can be had. Appending alone is not atomic on NFS or Windows."""
    import filelock  # slow to import, and a clean run never needs it

    with contextlib.ExitStack() as held:
        alone = False
        if os.path.isfile(path):  # not a terminal or a pipe
            # The wait may time out, the folder may be read-only, and the file system may have no locks.
            with contextlib.suppress(OSError, NotImplementedError):
                held.enter_context(filelock.FileLock(_lock_file(path)).acquire(_PATIENCE, poll_interval=0.001))
                alone = True
        yield alone


def _lock_file(path: str) -> str:
    """Hidden, so that a pattern that collects the folder's reports does not take it for one."""
    folder, name = os.path.split(os.path.realpath(path))
    return os.path.join(folder, f".{name}.lock")
