"""`safeops doctor`: check the installation."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections import Counter

from safeops._doctor.installation import examine, interpreter
from safeops._doctor.installation.finding import Finding
from safeops._doctor.text import paragraph

_JSON_FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as one JSON object")
    parser.add_argument(
        "--python", metavar="PATH", help="check the environment of this interpreter, which need not have safeops"
    )


def run(arguments: argparse.Namespace) -> int:
    python = interpreter.Interpreter() if arguments.python is None else interpreter.find(arguments.python)
    findings = []
    for finding in examine(python):
        findings.append(finding)
        if not arguments.json:
            print(_describe(finding), flush=True)
    levels = Counter(finding.level for finding in findings)
    if arguments.json:
        rows = list(map(dataclasses.asdict, findings))
        print(json.dumps({"format": _JSON_FORMAT, "ok": not levels["error"], "findings": rows}, indent=2))
    else:
        print(f"\n{_summary(levels)}")
    return 1 if levels["error"] else 0


def _describe(finding: Finding) -> str:
    details = {"where": finding.where, "expected": finding.expected, "fix": finding.fix}
    lines = [paragraph(f"{finding.level:<9}", f"{finding.check}: {finding.found}")]
    lines += [paragraph(f"{'':<9}{name + ':':<10}", text) for name, text in details.items() if text]
    return "\n".join(lines)


def _summary(levels: Counter[str]) -> str:
    counts = [f"{count} {level}{'s' * (count > 1)}" for level in ("error", "warning") if (count := levels[level])]
    return f"Found {' and '.join(counts)}." if counts else "No problem found."
