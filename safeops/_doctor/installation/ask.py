"""Call a function of `inside` in a child process."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safeops._core.terminal import excerpt
from safeops._doctor.child import run_python
from safeops._doctor.installation.interpreter import Interpreter

# `python -c` searches the current folder, where a checkout named `paddle` would hide the installed one.
_CALL = """
sys.path[:] = json.loads(sys.argv[1])
globals()[sys.argv[2]](report, *sys.argv[3:])
"""


@dataclass(frozen=True)
class Answer:
    facts: dict[str, Any]
    failures: dict[str, str]  # by step; each completes "the step ..."
    crashed: bool  # by a signal or the time limit, rather than an exception


def ask(function: str, *arguments: str, timeout: float, python: Interpreter | None = None) -> Answer:
    python = python or Interpreter()
    # It travels as source, since the child may be a Python that cannot import safeops.
    code = Path(__file__).with_name("inside.py").read_text(encoding="utf-8") + _CALL
    outcome = run_python(code, json.dumps(python.path), function, *arguments, timeout=timeout, python=python.executable)
    facts: dict[str, Any] = {}
    failures = {}
    for record in outcome.records:
        if "failed" in record:
            failures[record["failed"]] = f"failed with {excerpt(record['message'], 400)}"
        else:
            facts.update(record)
    crashed = bool(outcome.signal or outcome.timed_out)
    if not outcome.ok:
        last_line = excerpt(outcome.stderr.strip().rpartition("\n")[2], 400)
        ending = f"did not finish in {timeout:g} seconds" if outcome.timed_out else outcome.ending
        failures[facts.get("step", "start") or "exit"] = ending if crashed else f"{ending}: {last_line}"
    return Answer(facts, failures, crashed)
