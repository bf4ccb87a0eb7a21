"""Read a shared library's headers without loading it."""

from __future__ import annotations

import functools
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from elftools.elf.structs import ELFStructs

# Real libraries have about 15 segments and 50 dynamic entries, however large their code is.
MAX_SEGMENTS = 1024
MAX_DYNAMIC_ENTRIES = 4096
_MAX_NAME = 256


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
        size = os.fstat(file.fileno()).st_size
        identity = file.read(6)
        if not size:
            raise DamagedError("is empty")
        if len(identity) < 6 or identity[:4] != b"\x7fELF" or not {identity[4], identity[5]} <= {1, 2}:
            raise DamagedError("is not a shared library: it has no ELF header")
        bits = 32 * identity[4]
        layouts = _layouts(bits, little_endian=identity[5] == 1)

        def table(layout: Any, offset: int, count: int) -> list[Any]:
            if offset + layout.sizeof() * count > size:
                raise DamagedError(f"is truncated: it ends inside its headers, after {size:,} bytes")
            file.seek(offset)
            return [layout.parse_stream(file) for _ in range(count)]

        (header,) = table(layouts.Elf_Ehdr, 0, 1)
        if header.e_phentsize != layouts.Elf_Phdr.sizeof() or not 0 < header.e_phnum <= MAX_SEGMENTS:
            raise DamagedError("has a corrupt ELF header")
        segments = table(layouts.Elf_Phdr, header.e_phoff, header.e_phnum)
        loaded = [segment for segment in segments if segment.p_type == "PT_LOAD" and segment.p_filesz]
        end = max((segment.p_offset + segment.p_filesz for segment in loaded), default=0)
        if end > size:
            raise DamagedError(
                f"is truncated: it has {size:,} bytes and its code and data run to byte {end:,}, "
                "so loading it can end in SIGBUS"
            )

        entries = {}
        if dynamic := next((segment for segment in segments if segment.p_type == "PT_DYNAMIC"), None):
            count = min(dynamic.p_filesz // layouts.Elf_Dyn.sizeof(), MAX_DYNAMIC_ENTRIES)
            entries = {entry.d_tag: entry.d_val for entry in table(layouts.Elf_Dyn, dynamic.p_offset, count)}
        soname = None
        if "DT_STRTAB" in entries and "DT_SONAME" in entries:
            soname = _string_at(file, entries["DT_STRTAB"] + entries["DT_SONAME"], loaded)
    machine = header.e_machine  # a number, if it has no name
    name = machine.removeprefix("EM_").lower() if isinstance(machine, str) else f"machine {machine}"
    return Library(f"{bits}-bit {name}", soname, header.e_shoff + header.e_shentsize * header.e_shnum > size)


@functools.cache
def _layouts(bits: int, little_endian: bool) -> ELFStructs:
    """`ELFFile` will not do: it reads the section table, which is the first thing that a cut library loses."""
    layouts = ELFStructs(little_endian=little_endian, elfclass=bits)
    layouts.create_basic_structs()
    layouts.create_advanced_structs()
    return layouts


def _string_at(file: BinaryIO, address: int, loaded: list[Any]) -> str | None:
    for segment in loaded:
        if segment.p_vaddr <= address < segment.p_vaddr + segment.p_filesz:
            file.seek(segment.p_offset + address - segment.p_vaddr)
            return file.read(_MAX_NAME).partition(b"\0")[0].decode(errors="replace")
    return None
