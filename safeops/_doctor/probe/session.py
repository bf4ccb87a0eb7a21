"""Probe one framework: start a child, and another after each death, until one reaches a verdict."""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable, NamedTuple

from safeops._core.errors import ConfigError
from safeops._core.terminal import excerpt
from safeops._doctor import child
from safeops._doctor.probe.inquiry import Defect, Result, Verdict

# `python -c` searches the current folder, where a checkout named `paddle` would hide the installed one.
_CODE = """\
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from safeops._doctor.probe import session, worker
worker.Worker(session.Job(*json.loads(sys.argv[2])), sys.argv[3], report).run()
"""
KNOWN = "known.json"
"""The file in the probe's folder that gives each child the results of the earlier ones, by trial."""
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
    known: dict[str, Result] = {}
    shown = None

    def follow(record: dict[str, Any]) -> None:
        nonlocal device, shown
        device = record.get("device", device)
        if record.get("progress") not in (None, shown):
            shown = record["progress"]
            show(f"{framework} on {device}: {shown}")

    show(f"{framework}: starting")
    with tempfile.TemporaryDirectory(prefix="safeops-") as folder:
        while True:
            Path(folder, KNOWN).write_text(json.dumps(known), encoding="utf-8")
            job = Job(framework, device, imports, CASE_SECONDS, START_SECONDS)
            arguments = json.dumps(sys.path, default=str), json.dumps(job), folder
            outcome = child.run_python(_CODE, *arguments, timeout=_CHILD_SECONDS, on_record=follow)
            records = outcome.records
            known.update((record["trial"], Result(*record["result"])) for record in records if "result" in record)
            last = records[-1] if records else {}
            if "verdict" in last:
                return Report(device, _verdict(*last["verdict"]), last["pins"])
            if "absent" in last:
                return Report(device)
            if "progress" in last:
                known[last["trial"]] = Result("died", f"the process {_ending(outcome, job.case_seconds)}")
            elif "restart" not in last and "result" not in last:  # a child that died between cases still gained
                return Report(device, trouble=_trouble(records, _ending(outcome, job.start_seconds)))


def _verdict(defects: list[Any], sound: list[str], unsupported: list[str], quirks: list[Any], cases: int) -> Verdict:
    return Verdict([Defect(*row) for row in defects], sound, unsupported, [Defect(*row) for row in quirks], cases)


def _ending(outcome: child.Outcome, seconds: float) -> str:
    if _WATCHDOG in outcome.stderr:
        return f"hung, and was stopped after {seconds:g} seconds"
    last_line = "" if outcome.signal else excerpt(outcome.stderr.strip().rpartition("\n")[2], 300)
    return f"{outcome.ending}: {last_line}" if last_line else outcome.ending


def _trouble(records: Sequence[dict[str, Any]], ending: str) -> str:
    """What ended a child outside any case."""
    begun = [record.get("step", "the probe") for record in records if "failed" not in record]
    step = begun[-1] if begun else "the probe"
    trouble = excerpt(f"{step} {records[-1].get('failed', ending) if records else ending}", 600)
    if step.startswith("--import"):
        raise ConfigError(trouble)
    return trouble
