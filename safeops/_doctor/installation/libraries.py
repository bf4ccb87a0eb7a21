"""Accelerator libraries on Linux's search path: which file a name leads to, and whether it is whole."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from safeops._doctor.child import run_program
from safeops._doctor.installation import elf
from safeops._doctor.installation.finding import Finding, error, note, warning

TIME_LIMIT = 20  # seconds for a vendor's tool to answer, or a library to load
CUDA_FOLDER = Path("/usr/local/cuda/lib64")

_ACCELERATOR_LIBRARY = re.compile(
    r"""lib(
        cuda|cudart|cu(dnn|blas|fft|rand|solver|sparse|tensor|file|pti)\w*|nccl|npp\w+
        |nv(rtc[\w-]*|JitLink|jpeg|infer\w*|ToolsExt|shmem\w*|vm)|nvidia-(ml|nvvm|ptxjitcompiler)
        |ascend\w*|acl_\w+|hccl\w*|ge_\w+|opapi\w*|nnopbase|atb|dcmi|drvdsmi_host|runtime|graph
    )\.so(\.\d+)*""",
    re.VERBOSE,
)
_SYSTEM_FOLDERS = tuple(map(Path, ("/lib64", "/usr/lib64", "/lib", "/usr/lib")))


@dataclass(frozen=True)
class SearchPath:
    """Where the loader looks, in order: LD_LIBRARY_PATH, ldconfig's cache, then the system's folders."""

    folders: tuple[Path, ...]
    cached: tuple[Path, ...]
    system: tuple[Path, ...]

    def resolve(self, name: str, before: Iterable[Path] = (), after: Iterable[Path] = ()) -> Path | None:
        """The file that the loader takes for `name`, passing over dangling links and other architectures."""
        candidates = [
            *(folder / name for folder in (*before, *self.folders)),
            *(file for file in self.cached if file.name == name),
            *(folder / name for folder in (*self.system, *after)),
        ]
        return next(filter(is_native, candidates), None)

    def files(self) -> list[Path]:
        """Every accelerator library in these folders, whether or not the cache knows it yet."""
        folders = (*self.folders, *(file.parent for file in self.cached), *self.system)
        found = []
        for folder in once_each(dict.fromkeys(folders)):
            with contextlib.suppress(OSError):
                names = sorted(filter(_ACCELERATOR_LIBRARY.fullmatch, os.listdir(folder)))
                found += [folder / name for name in names]
        return found


def search_path() -> SearchPath:
    variable = os.environ.get("LD_LIBRARY_PATH")
    folders = tuple(Path(part).absolute() for part in re.split("[:;]", variable)) if variable else ()
    return SearchPath(folders, _cached(), _SYSTEM_FOLDERS)


def _cached() -> tuple[Path, ...]:
    ldconfig = shutil.which("ldconfig") or shutil.which("ldconfig", path="/sbin:/usr/sbin")
    listing = run_program([ldconfig, "-p"], timeout=TIME_LIMIT).stdout if ldconfig else ""
    files = map(Path, re.findall(r" => (/.*)", listing))
    # Desktops keep 32-bit twins of the driver's libraries, for other programs.
    return tuple(file for file in files if not re.search(r"/(i386-linux-gnu|lib32)/", str(file)))


def once_each(paths: Iterable[Path]) -> list[Path]:
    """`paths` without those that lead to the same place as an earlier one."""
    first: dict[str, Path] = {}
    for path in paths:
        first.setdefault(os.path.realpath(path), path)
    return list(first.values())


def shown(file: Path) -> str:
    """A path, with the file behind it if it is a link."""
    return f"{file} -> {os.path.realpath(file)}" if os.path.islink(file) else str(file)


@functools.cache
def native_architecture() -> str:
    return elf.read(Path(sys.executable)).architecture


def is_native(file: Path) -> bool:
    """Whether the loader would try this file. It does try a damaged one."""
    try:
        return elf.read(file).architecture == native_architecture()
    except (elf.DamagedError, OSError):
        return os.path.exists(file)


def check(path: SearchPath) -> Iterator[Finding]:
    files = once_each([*path.files(), *SearchPath((CUDA_FOLDER,), (), ()).files()])
    faults = [finding for file in files for finding in _check_file(file, path)]
    yield from faults
    if files and not faults:
        yield note("libraries", f"all {len(files)} accelerator libraries on the search path are whole")


def _check_file(file: Path, path: SearchPath) -> Iterator[Finding]:
    if is_native(file):
        yield from check_whole(file, "libraries", "Install it again from the vendor's package, or delete it.")
        return
    # The loader passes over such a file, so it is harmless while another copy answers to its name.
    other = path.resolve(file.name)
    problem = f"is built for {elf.read(file).architecture}" if os.path.exists(file) else "is a dangling link"
    yield (warning if other else error)(
        "libraries",
        f"{file.name} {problem}" + (f"; {other} loads in its place" if other else ""),
        where=shown(file),
        expected=f"a library for {native_architecture()}",
        fix="Install this machine's build of it from the vendor's package, or delete it.",
    )


def check_whole(file: Path, check: str, fix: str) -> Iterator[Finding]:
    try:
        if not elf.read(file).tail_missing:
            return
        level, problem = warning, "is truncated, though only after the part that gets loaded"
    except elf.DamagedError as damage:
        level, problem = error, str(damage)
    except OSError as failure:
        level, problem = error, f"cannot be read: {failure.strerror}"
    yield level(check, f"{file.name} {problem}", where=shown(file), expected="a whole library", fix=fix)
