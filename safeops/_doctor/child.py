"""Run what may crash or hang in a child process. However the child ends, that is a result."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Callable

_KEPT_OUTPUT = 1 << 20  # bytes, from the end of each stream

# What Windows has in place of signals: an exception's code becomes the exit status.
_WINDOWS_CRASHES = {
    0xC0000005: "an access violation",
    0xC0000006: "an in-page error",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC0000374: "heap corruption",
    0xC0000409: "an abort",
}

# Records have a file of their own, as native libraries print to both streams in the middle of a line.
_PRELUDE = """\
import json, sys

if sys.platform != "win32":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected, and their cores are huge
sys.path.extend(json.loads(sys.argv.pop(1)))

def report(_path=sys.argv.pop(1), **record):
    with open(_path, "a", encoding="utf-8") as file:
        file.write(json.dumps(record, default=str) + "\\n")

exec(compile(sys.argv.pop(1), "<safeops child>", "exec"))
"""


@dataclass(frozen=True)
class Outcome:
    """How a child ended, the end of what it printed, and what it reported until then."""

    status: int
    timed_out: bool
    stdout: str
    stderr: str
    records: tuple[dict[str, Any], ...] = ()

    @property
    def ok(self) -> bool:
        return self.status == 0 and not self.timed_out

    @property
    def signal(self) -> str | None:
        """What killed the child, such as "SIGBUS"; None if it exited or ran out of time."""
        if self.timed_out:
            return None
        if self.status >= 0:
            return _WINDOWS_CRASHES.get(self.status)
        try:
            return signal.Signals(-self.status).name
        except ValueError:
            return f"signal {-self.status}"

    @property
    def ending(self) -> str:
        """Completes "the process ...", as in "was killed by SIGBUS"."""
        if self.timed_out:
            return "did not finish in time"
        return f"was killed by {self.signal}" if self.signal else f"exited with status {self.status}"


def run_python(
    code: str,
    *arguments: str,
    timeout: float,
    variables: Mapping[str, str] | None = None,
    python: str | None = None,
    on_record: Callable[[dict[str, Any]], None] = lambda record: None,
) -> Outcome:
    """Run `code` in a fresh interpreter, with `arguments` in `sys.argv[1:]`.

    The code may call `report(**fields)`. Each call is one of the outcome's `records`, even if the child
    dies right after it, and goes to `on_record` while the child runs. See `run_program` for the environment.
    `python` is another interpreter than this one, in which the code cannot count on importing safeops.
    """
    records: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory(prefix="safeops-") as folder, open(Path(folder, "records.jsonl"), "w+b") as file:

        def collect() -> None:
            *whole_lines, unfinished = file.read().split(b"\n")
            file.seek(-len(unfinished), os.SEEK_CUR)
            for record in map(json.loads, whole_lines):
                records.append(record)
                on_record(record)

        # A checkout that is not installed needs this folder. Another Python would find our frameworks in it too.
        home = [] if python else [str(Path(__file__).resolve().parents[2])]
        command = [python or sys.executable, "-c", _PRELUDE, json.dumps(home), str(file.name), code, *arguments]
        outcome = run_program(command, timeout=timeout, variables=variables, meanwhile=collect)
        collect()
    return replace(outcome, records=tuple(records))


def run_program(
    command: Sequence[str],
    *,
    timeout: float,
    variables: Mapping[str, str] | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> Outcome:
    """Run `command` for at most `timeout` seconds; raises OSError if it cannot be started.

    `meanwhile` is called several times a second while it runs.

    The child inherits no safeops setting and is not guarded, even under `safeops run`, unless `variables`
    sets SAFEOPS_MODE.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SAFEOPS_")}
    environment = {**inherited, "SAFEOPS_MODE": "off", **(variables or {})}
    # Files, not pipes: a grandchild that outlives the child would hold a pipe open.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env=environment,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + timeout
            while process.returncode is None and (left := deadline - time.monotonic()) > 0:
                meanwhile()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(min(left, 0.1))
        finally:
            timed_out = process.returncode is None
            if timed_out:
                _kill(process)
        return Outcome(process.returncode or int(timed_out), timed_out, _tail(stdout), _tail(stderr))


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kill the child and its workers outright: a process with corrupted memory ignores SIGTERM."""
    if sys.platform == "win32":
        process.kill()
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # one stuck inside a driver outlasts even that
        process.wait(5)


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _KEPT_OUTPUT))
    return file.read(_KEPT_OUTPUT).decode("utf-8", errors="replace")
