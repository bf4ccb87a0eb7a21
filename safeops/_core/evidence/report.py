"""Append to a report: a JSON Lines file that many processes share. docs/evidence.md gives the format."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from safeops._core.evidence import console, ranks, stored

FORMAT = 1
_PATIENCE = 1.0  # seconds; a writer that was suspended while it held the lock must not stall the job

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int, on: bool) -> None:
        os.lseek(descriptor, 2**31 - 2, os.SEEK_SET)  # Windows keeps readers from locked bytes, so lock a far one
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if on else msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int, on: bool) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if on else fcntl.LOCK_UN)


def write(path: str, fields: dict[str, Any]) -> None:
    """Add one line. A failure warns once, and the next line is tried all the same: a full disk may be cleared."""
    try:
        _append(path, stored.encode({"format": FORMAT, **ranks.stamp(), **fields}) + b"\n")
    except (OSError, ValueError) as error:
        console.trouble(path, f"safeops cannot write its report to {path} ({console.reason(error)}). The run goes on.")


def _append(path: str, line: bytes) -> None:
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    # Opened for each line, so that no buffer dies with a killed process and the file can be rotated.
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
    try:
        with _turn(descriptor) as alone:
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
def _turn(descriptor: int) -> Iterator[bool]:
    """Hold the file's lock if it can be had. Appending alone is not atomic on NFS or Windows."""
    deadline, alone = time.monotonic() + _PATIENCE, False
    while not alone and time.monotonic() < deadline:
        try:
            _lock(descriptor, True)
            alone = True
        except (BlockingIOError, PermissionError):
            time.sleep(0.001)
        except OSError:  # a file system without locks
            break
    try:
        yield alone
    finally:
        if alone:
            _lock(descriptor, False)  # closing would not do, if another thread has forked meanwhile
