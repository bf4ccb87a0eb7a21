"""Probe one framework: start a child, and another after each death, until one reaches a verdict."""

from __future__ import annotations

import json
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, NamedTuple

from safeops._core.errors import ConfigError
from safeops._doctor import child
from safeops._doctor.probe.inquiry import Defect, Result, Verdict
from safeops._doctor.probe.journal import Journal
from safeops._doctor.text import printable

# `python -c` searches the current folder, where a checkout named `paddle` would hide the installed one.
_CODE = """\
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from safeops._doctor.probe import session, worker
worker.Worker(session.Job(*json.loads(sys.argv[2])), sys.argv[3]).run()
"""
_WATCHDOG = "Timeout ("  # how `faulthandler` starts its last words
# Ascend compiles a kernel at its first use, which can take a minute.
CASE_SECONDS = 120.0
START_SECONDS = 300.0
_CHILD_SECONDS = 4 * 3600.0  # a child watches each of its own steps, so this is only a last resort


class Job(NamedTuple):
    framework: str
    device: str | None  # None for the accelerator that the framework sees
    imports: Sequence[str]
    case_seconds: float
    start_seconds: float


class Report(NamedTuple):
    """With neither a verdict nor trouble, the framework has no such device."""

    device: str | None
    verdict: Verdict | None = None
    pins: dict[str, str] = {}  # noqa: RUF012
    trouble: str | None = None


def probe(framework: str, device: str | None, imports: Sequence[str], show: Callable[[str], None]) -> Report:
    job = Job(framework, device, imports, CASE_SECONDS, START_SECONDS)
    with tempfile.TemporaryDirectory(prefix="safeops-") as folder:
        journal = Journal(Path(folder, "journal"))
        with _progress(journal.path, framework, show):
            while True:
                arguments = json.dumps(sys.path, default=str), json.dumps(job), folder
                outcome = child.run_python(_CODE, *arguments, timeout=_CHILD_SECONDS)
                records = journal.news()
                device = next((record["device"] for record in records if "device" in record), device)
                last = records[-1] if records else {}
                if "verdict" in last:
                    return Report(device, _verdict(*last["verdict"]), last["pins"])
                if "absent" in last:
                    return Report(device)
                if "progress" in last:
                    death = Result("died", f"the process {_ending(outcome, job.case_seconds)}")
                    journal.write(trial=last["trial"], result=death)
                    journal.news()
                elif "restart" not in last and "result" not in last:  # a child that died between cases still gained
                    return Report(device, trouble=_trouble(records, _ending(outcome, job.start_seconds)))


def _verdict(defects: list[Any], sound: list[str], unsupported: list[str], quirks: list[Any], cases: int) -> Verdict:
    return Verdict([Defect(*row) for row in defects], sound, unsupported, [Defect(*row) for row in quirks], cases)


def _ending(outcome: child.Outcome, seconds: float) -> str:
    if _WATCHDOG in outcome.stderr:
        return f"hung, and was stopped after {seconds:g} seconds"
    last_line = "" if outcome.signal else printable(outcome.stderr.strip().rpartition("\n")[2], 300)
    return f"{outcome.ending}: {last_line}" if last_line else outcome.ending


def _trouble(records: Sequence[dict[str, Any]], ending: str) -> str:
    """What ended a child outside any case."""
    begun = [record.get("step", "the probe") for record in records if "failed" not in record]
    step = begun[-1] if begun else "the probe"
    trouble = printable(f"{step} {records[-1].get('failed', ending) if records else ending}", 600)
    if step.startswith("--import"):
        raise ConfigError(trouble)
    return trouble


@contextmanager
def _progress(path: Path, framework: str, show: Callable[[str], None]) -> Iterator[None]:
    """From a thread, since the main one must be in `run_python` for an interrupt to end the child."""
    journal, done = Journal(path), threading.Event()

    def follow() -> None:
        shown, device, finished = None, None, False
        while not finished:
            finished = done.wait(0.1)
            for record in journal.news():
                device = record.get("device", device)
                if record.get("progress") not in (None, shown):
                    shown = record["progress"]
                    show(f"{framework} on {device}: {shown}")

    show(f"{framework}: starting")
    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
