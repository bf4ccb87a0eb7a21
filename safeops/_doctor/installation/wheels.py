"""The libraries that wheels bring: damaged ones, and two that answer to one name."""

from __future__ import annotations

import base64
import contextlib
import csv
import hashlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from safeops._doctor.installation import elf, frameworks, libraries
from safeops._doctor.installation.ask import ask
from safeops._doctor.installation.finding import Finding, error, warning
from safeops._doctor.installation.interpreter import Interpreter

_LIBRARY = re.compile(r"lib[^/]*\.so(\.\d+)*")
_ACCELERATOR_WHEEL = re.compile(r"torch(vision|-npu)?|mindspore.*|paddle(paddle|-custom).*|nvidia-.*")
# A wheel that puts a hash in a copy's name also asks for it by that name, so it always gets its own.
_RENAMED = re.compile(r"[-.][0-9a-f]{8}[-.]")
# These are kept compatible between releases, and are best loaded once.
_RUNTIMES = re.compile(r"lib(gomp|iomp5|omp|gfortran|quadmath|gcc_s|stdc\+\+|z)\.so")
_OPENS_BY_PATH = {"triton", "pytorch-triton"}  # they pick their own CUPTI, and only to profile


@dataclass(frozen=True)
class _Copy:
    wheel: str
    package: str
    file: Path
    recorded_hash: str

    def content(self) -> str:
        """The hash that was installed. The file itself may since have been overwritten by the other wheel."""
        if self.recorded_hash:
            return self.recorded_hash
        digest = hashlib.sha256()
        with self.file.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return "sha256=" + base64.urlsafe_b64encode(digest.digest()).decode().rstrip("=")


def installed(python: Interpreter) -> dict[str, Distribution]:
    """The distributions that `python` would import, by normalized name."""
    found: dict[str, Distribution] = {}
    for distribution in distributions(path=list(python.path)):
        # An interrupted install leaves metadata that is missing or unreadable, each in its own way.
        with contextlib.suppress(Exception):
            if distribution.version:
                found.setdefault(canonicalize_name(distribution.metadata["Name"]), distribution)
    return found


def check(
    wheels: Mapping[str, Distribution], builds: Sequence[frameworks.Build], python: Interpreter
) -> Iterator[Finding]:
    by_soname = defaultdict(list)
    for name, distribution in wheels.items():
        for copy in _copies(name, distribution):
            if _ACCELERATOR_WHEEL.fullmatch(name):
                fix = f"pip install --force-reinstall --no-deps {name}=={distribution.version}"
                yield from libraries.check_whole(copy.file, "wheels", fix)
            if name in _OPENS_BY_PATH or _RENAMED.search(copy.file.name):
                continue
            with contextlib.suppress(elf.DamagedError, OSError):
                soname = elf.read(copy.file).soname
                if soname and not _RUNTIMES.match(soname):
                    by_soname[soname].append(copy)

    clashes: dict[tuple[str, str], dict[str, tuple[_Copy, _Copy]]] = defaultdict(dict)
    for soname, copies in by_soname.items():
        for first, second in itertools.combinations(sorted(copies, key=lambda copy: copy.wheel), 2):
            if first.wheel != second.wheel and first.content() != second.content():
                clashes[first.wheel, second.wheel].setdefault(soname, (first, second))
    importable = {build.name for build in builds if "import" not in build.failures}
    for pairs in clashes.values():
        yield _clash(pairs, importable, python)


def _copies(name: str, distribution: Distribution) -> Iterator[_Copy]:
    """The wheel's libraries. Vendors slim images by deleting files, so a missing one is no finding."""
    lines = (line for line in (distribution.read_text("RECORD") or "").splitlines() if ".so" in line)
    for path, recorded_hash, *_ in ([*row, ""] for row in csv.reader(lines)):
        file = Path(str(distribution.locate_file(path)))
        if _LIBRARY.fullmatch(file.name) and os.path.exists(file):
            yield _Copy(name, path.partition("/")[0], file, recorded_hash)


def _clash(pairs: Mapping[str, tuple[_Copy, _Copy]], importable: set[str], python: Interpreter) -> Finding:
    first, second = next(iter(pairs.values()))
    found = f"{first.wheel} and {second.wheel} ship different builds of {', '.join(pairs)}"
    level, fix = warning, "Unless no program uses both, give each an environment of its own."
    if first.file == second.file:
        found += ", and the one installed last overwrote the other"
        fix = "Uninstall both, then install the one that your framework requires."
    else:
        found += "; the first one loaded serves both"
    if first.package != second.package and {first.package, second.package} <= importable:
        for order in itertools.permutations((first.package, second.package)):
            failures = ask("imports", *order, timeout=frameworks.TIME_LIMIT, python=python).failures
            if failures:
                level = error
                found += f". `import {', '.join(order)}` {next(iter(failures.values()))}"
                break
    where = " and ".join(dict.fromkeys(map(str, (first.file, second.file))))
    return level("wheels", found, where=where, expected="one build for each SONAME", fix=fix)
