"""Check an installation without sharing its fate: nothing here imports a framework or loads a library."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator

from safeops._doctor.installation import ascend, cudnn, frameworks, interpreter, libraries, native, nvidia, wheels
from safeops._doctor.installation.finding import Finding, warning


def examine(python: interpreter.Interpreter) -> Iterator[Finding]:
    """Every finding about this machine and the environment of `python`, as it is made."""
    yield from interpreter.check(python)
    installed = wheels.installed(python)
    builds: list[frameworks.Build] = []
    for name, location in frameworks.present(python).items():
        builds.append(frameworks.start(name, location, python))
        yield from _survive(name, frameworks.check, builds[-1])
    yield from _survive("versions", frameworks.check_versions, builds, installed, python)
    if python.executable is None:
        yield from _survive("checks", native.check, builds)
    yield from _survive("nvidia", nvidia.check, builds)
    if sys.platform == "linux":
        path = libraries.search_path()
        yield from _survive("libraries", libraries.check, path)
        yield from _survive("cudnn", cudnn.check, builds, path)
        yield from _survive("wheels", wheels.check, installed, builds, python)
    yield from _survive("ascend", ascend.check, installed)


def _survive(name: str, check: Callable[..., Iterable[Finding]], *arguments: object) -> Iterator[Finding]:
    """Broken machines break in ways nobody foresaw, and one of them must not hide the other findings."""
    try:
        yield from check(*arguments)
    except Exception as error:
        yield warning(
            name,
            f"this check stopped early: {type(error).__name__}: {error}",
            where="safeops doctor",
            expected="a complete check",
            fix="Repair any file that the message names. If it names none, report this to safeops.",
        )
