"""Read a shared library's headers without loading it."""

from __future__ import annotations

import os
import stat
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

# Real libraries have about 15 segments and 50 dynamic entries, however large their code is.
MAX_SEGMENTS = 1024
MAX_DYNAMIC_ENTRIES = 4096
_MAX_NAME = 256

_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_STRTAB, _DT_SONAME = 5, 14
_MACHINES = {3: "x86", 8: "mips", 21: "ppc64", 22: "s390", 40: "arm", 62: "x86_64", 183: "aarch64"}

# By class, 32-bit then 64-bit. Padding skips the fields that are not needed.
_HEADER = {1: "18xH8xII6xHHHH2x", 2: "18xH12xQQ6xHHHH2x"}
_SEGMENT = {1: "III4xI12x", 2: "I4xQQ8xQ16x"}
_DYNAMIC_ENTRY = {1: "II", 2: "QQ"}


class DamagedError(Exception):
    """The file cannot be loaded. The message completes "the file ..."."""


@dataclass(frozen=True)
class Library:
    architecture: str
    soname: str | None
    tail_missing: bool  # cut after its last segment: it loads, but the copy is incomplete


def read(path: Path) -> Library:
    """Describe the library at `path` from a few small reads. Raises DamagedError or OSError."""
    if not stat.S_ISREG(path.stat().st_mode):  # opening a FIFO would block
        raise DamagedError("is not a regular file")
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        identity = _take(file, 0, min(size, 6), size)
        if not size:
            raise DamagedError("is empty")
        if len(identity) < 6 or identity[:4] != b"\x7fELF" or not {identity[4], identity[5]} <= {1, 2}:
            raise DamagedError("is not a shared library: it has no ELF header")
        kind, order = identity[4], "<" if identity[5] == 1 else ">"

        def table(layout: str, offset: int, count: int) -> list[tuple[int, ...]]:
            row = struct.Struct(order + layout)
            return list(row.iter_unpack(_take(file, offset, row.size * count, size)))

        header = table(_HEADER[kind], 0, 1)[0]
        machine, segments_at, sections_at, segment_size, segment_count, section_size, section_count = header
        if segment_size != struct.calcsize(order + _SEGMENT[kind]) or not 0 < segment_count <= MAX_SEGMENTS:
            raise DamagedError("has a corrupt ELF header")
        segments = table(_SEGMENT[kind], segments_at, segment_count)
        loaded = [segment[1:] for segment in segments if segment[0] == _PT_LOAD]
        end = max((offset + length for offset, _, length in loaded if length), default=0)
        if end > size:
            raise DamagedError(
                f"is truncated: it has {size:,} bytes and its code and data run to byte {end:,}, "
                "so loading it can end in SIGBUS"
            )

        entries: dict[int, int] = {}
        for _, offset, _, length in [segment for segment in segments if segment[0] == _PT_DYNAMIC][:1]:
            count = min(length // struct.calcsize(order + _DYNAMIC_ENTRY[kind]), MAX_DYNAMIC_ENTRIES)
            entries = {entry[0]: entry[1] for entry in table(_DYNAMIC_ENTRY[kind], offset, count)}
        soname = None
        if _DT_STRTAB in entries and _DT_SONAME in entries:
            soname = _string_at(file, entries[_DT_STRTAB] + entries[_DT_SONAME], loaded)
    architecture = f"{32 * kind}-bit {_MACHINES.get(machine, f'machine {machine}')}"
    return Library(architecture, soname, sections_at + section_size * section_count > size)


def _take(file: BinaryIO, offset: int, length: int, size: int) -> bytes:
    data = b""
    if offset + length <= size:
        file.seek(offset)
        data = file.read(length)
    if len(data) < length:
        raise DamagedError(f"is truncated: it ends inside its headers, after {size:,} bytes")
    return data


def _string_at(file: BinaryIO, address: int, loaded: list[tuple[int, ...]]) -> str | None:
    for offset, start, length in loaded:
        if start <= address < start + length:
            file.seek(offset + address - start)
            return file.read(_MAX_NAME).partition(b"\0")[0].decode(errors="replace")
    return None
