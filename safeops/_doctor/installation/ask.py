"""Call a function of `inside` in a child process."""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from typing import Any

from safeops._doctor.child import run_python
from safeops._doctor.text import printable

# `python -c` searches the current folder, where a checkout named `paddle` would hide the installed one.
_CODE = """\
import json, sys
from safeops._doctor.installation import inside
sys.path[:] = json.loads(sys.argv[1])
getattr(inside, sys.argv[2])(report, *sys.argv[3:])
"""


@dataclass(frozen=True)
class Answer:
    facts: dict[str, Any]
    failures: dict[str, str]  # by step; each completes "the step ..."
    crashed: bool  # by a signal or the time limit, rather than an exception


def ask(function: str, *arguments: str, timeout: float) -> Answer:
    outcome = run_python(_CODE, json.dumps(sys.path, default=str), function, *arguments, timeout=timeout)
    facts: dict[str, Any] = {}
    failures = {}
    for record in outcome.records:
        if "failed" in record:
            failures[record["failed"]] = f"failed with {printable(record['message'], 400)}"
        else:
            facts.update(record)
    crashed = bool(outcome.signal or outcome.timed_out)
    if not outcome.ok:
        last_line = printable(outcome.stderr.strip().rpartition("\n")[2], 400)
        ending = f"did not finish in {timeout:g} seconds" if outcome.timed_out else outcome.ending
        failures[facts.get("step", "start") or "exit"] = ending if crashed else f"{ending}: {last_line}"
    return Answer(facts, failures, crashed)
