"""Build the library with the system's C++ compiler, and have it prove itself in a child process."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from safeops._backends.torch.native.cache import SOURCES, Cache
from safeops._backends.torch.native.library import NativeError
from safeops._core.evidence import console

_TIME_LIMIT = 900  # seconds for each of the two steps; importing torch from a network disk takes minutes
_PROOF = (
    "import sys; sys.path[:] = sys.argv[2:]; from safeops._backends.torch.native import proof; proof.run(sys.argv[1])"
)


def build(cache: Cache, *, retry: bool) -> Path:
    """The cached library, built now if need be. A failure is kept, so that only `retry` pays for it again."""
    compiler = _compiler()
    with cache.locked():
        found, note = cache.sound_library(), cache.folder / "failure.txt"
        if found is not None:
            return found
        earlier, _, reason = note.read_text(encoding="utf-8").partition("\n") if note.exists() else ("", "", "")
        if earlier == _identity(compiler) and not retry:
            raise NativeError(f"{reason}; `safeops build` tries again")
        console.say(f"safeops: building the native checks for torch {torch.__version__}; this takes a minute, once.")
        with tempfile.TemporaryDirectory(dir=cache.folder) as folder:
            draft = Path(folder, "gate.so")
            try:
                _compile(compiler, draft)
                _prove(draft)
            except NativeError as error:
                note.write_text(f"{_identity(compiler)}\n{error}", encoding="utf-8")
                raise
            note.unlink(missing_ok=True)
            return cache.store(draft)


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        path = shutil.which(command[0])
        if path is not None:
            return [path, *command[1:]]
    raise NativeError(f"CXX names {chosen[0]!r}, which is not installed" if chosen else "no C++ compiler is installed")


def _identity(compiler: list[str]) -> str:
    """It changes when another compiler is chosen or installed."""
    return ascii((compiler, os.stat(compiler[0]).st_mtime))


def _compile(compiler: list[str], library: Path) -> None:
    root = Path(torch.__file__).parent
    options = ["-std=c++20", "-O2", "-ftree-vectorize", "-w", "-shared", "-fPIC", "-fvisibility=hidden"]
    options += [f"-I{root / 'include'}", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    linked = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
    command = [*compiler, *options, str(SOURCES / "library.cpp"), *linked, "-o", str(library)]
    _run(command, f"the gate does not compile against torch {torch.__version__}", dict(os.environ))


def _prove(library: Path) -> None:
    """A library that does not fit this torch may crash, and must not take the user's process with it."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SAFEOPS_")}
    command = [sys.executable, "-c", _PROOF, str(library), *sys.path, str(SOURCES.parents[3])]
    _run(command, "the built gate failed its test", {**variables, "SAFEOPS_NATIVE": "off"})


def _run(command: list[str], failure: str, variables: dict[str, str]) -> None:
    try:
        done = subprocess.run(
            command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_TIME_LIMIT
        )
    except subprocess.TimeoutExpired:
        raise NativeError(f"{failure} (it did not finish in {_TIME_LIMIT} s)") from None
    if done.returncode:
        cause = re.search(r"\w*[Ee]rror: .*", done.stderr)
        raise NativeError(f"{failure} ({repr(cause[0][:200]) if cause else f'exit status {done.returncode}'})")
