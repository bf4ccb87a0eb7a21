"""Where a built library is kept: a folder for each user, and in it one for each build of torch."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from safeops._backends.torch.native.library import NativeError

SOURCES = Path(__file__).parent
_LONGEST_WAIT = 1800  # seconds, for another process's build


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


@functools.cache
def _key() -> str:
    sources = [file.read_bytes() for file in sorted(SOURCES.iterdir()) if file.suffix in (".h", ".cpp", ".cu")]
    build = (torch.version.git_version, torch.version.cuda, torch.compiled_with_cxx11_abi())
    # Machines that share a home folder may differ.
    system = (platform.machine(), platform.libc_ver(), sys.implementation.cache_tag)
    return _digest(repr((sources, torch.__version__, build, system)).encode())


class Cache:
    def __init__(self) -> None:
        home = os.environ.get("XDG_CACHE_HOME", "").strip() or "~/.cache"
        self.folder = Path(os.path.expanduser(home), "safeops", _key()).absolute()

    def libraries(self) -> list[Path]:
        return sorted(self.folder.glob("gate-*.so"))

    def sound_library(self) -> Path | None:
        """A library's name holds its digest, so that a damaged one is never loaded."""
        for file in self.libraries():
            self._refuse_shared(file)
            if file.name == f"gate-{_digest(file.read_bytes())}.so":
                return file
        return None

    def store(self, built: Path) -> Path:
        for damaged in self.libraries():
            damaged.unlink()
        built.chmod(0o755)
        return built.replace(self.folder / f"gate-{_digest(built.read_bytes())}.so")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Of the ranks that start together, one builds and the others wait. A process that dies lets go."""
        import filelock  # slow to import, and only a build needs it

        for folder in (self.folder.parent, self.folder):
            folder.mkdir(0o755, parents=True, exist_ok=True)
        self._refuse_shared()
        try:
            held = filelock.FileLock(self.folder / "lock").acquire(_LONGEST_WAIT)
        except (filelock.Timeout, NotImplementedError):  # the second means a file system without locks
            raise NativeError(f"{str(self.folder)!r} cannot be locked; set XDG_CACHE_HOME to a local disk") from None
        with held:
            yield

    def _refuse_shared(self, *files: Path) -> None:
        """Whoever can write here could run code in this process. An image's cache may be root's."""
        for path in (self.folder.parent, self.folder, *files):
            status = path.stat()
            if status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise NativeError(f"other users can write to {str(path)!r}; remove it, or set XDG_CACHE_HOME")
