"""The Python whose environment is checked: this one, or another in which safeops need not be installed."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from safeops._core.errors import ConfigError
from safeops._core.terminal import excerpt, inert
from safeops._doctor.child import run_python
from safeops._doctor.installation.finding import Finding, note, warning
from safeops._doctor.installation.versions import Numbers, dotted

OLDEST_FOR_SAFEOPS = (3, 9)
_OLDEST_FOR_DOCTOR = (3, 7)  # what `inside` is written for
_TIME_LIMIT = 60  # seconds

# The empty entry is the current folder, which `python -c` searches and a job elsewhere does not.
_DESCRIBE = "report(version=sys.version_info[:3], path=[entry for entry in sys.path if entry])"


@dataclass(frozen=True)
class Interpreter:
    """By default, the one that runs safeops."""

    executable: str | None = None  # None for this one
    version: Numbers = sys.version_info[:3]
    path: Sequence[str] = field(default_factory=lambda: list(map(str, sys.path)))

    @property
    def markers(self) -> Mapping[str, str]:
        """What a requirement's condition may ask about it, where that can differ from this Python."""
        return {"python_version": dotted(self.version[:2]), "python_full_version": dotted(self.version)}


def find(command: str) -> Interpreter:
    """The interpreter that `command` starts. Raises ConfigError if it is none that doctor can check."""
    source = f"--python {inert(command)}"
    # Links are not followed: a virtual environment is known by the link that starts it.
    executable = shutil.which(command)
    if executable is None:
        raise ConfigError(f"{source}: no such program. Give the interpreter itself, such as /opt/env/bin/python.")
    try:
        outcome = run_python(_DESCRIBE, timeout=_TIME_LIMIT, python=executable)
    except OSError as failure:
        raise ConfigError(f"{source}: cannot run it: {failure.strerror}.") from None
    needed = f"Python {dotted(_OLDEST_FOR_DOCTOR)} or later"
    if not outcome.records:
        said = excerpt(outcome.stderr.strip().rpartition("\n")[2], 400)
        raise ConfigError(f"{source}: it {outcome.ending} and did not answer as {needed} does. {said}".strip())
    version, path = tuple(outcome.records[0]["version"]), outcome.records[0]["path"]
    if version < _OLDEST_FOR_DOCTOR:
        raise ConfigError(f"{source}: it is Python {dotted(version)}, and doctor checks {needed}.")
    return Interpreter(executable, version, path)


def check(python: Interpreter) -> Iterator[Finding]:
    if python.executable is None:
        return
    found = f"checking Python {dotted(python.version)}; run any `pip` below as `{python.executable} -m pip`"
    yield note("python", found, python.executable)
    if python.version < OLDEST_FOR_SAFEOPS:
        oldest = dotted(OLDEST_FOR_SAFEOPS)
        yield warning(
            "python",
            f"safeops does not install in Python {dotted(python.version)}, so it cannot guard a job there",
            where=python.executable,
            expected=f"Python {oldest} or later",
            fix=f"To guard the job, install its framework and safeops in an environment with Python {oldest} or later.",
        )
