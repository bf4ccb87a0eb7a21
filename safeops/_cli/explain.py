"""`safeops explain`: read a crash log and say what to try next, or sum up a report."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator

from safeops._core import settings
from safeops._core.evidence import report
from safeops._core.policy import patches
from safeops._core.terminal import excerpt, inert
from safeops._doctor import reports
from safeops._doctor.logs import stream
from safeops._doctor.logs.advice import Diagnosis, diagnose
from safeops._doctor.text import paragraph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", default="-", metavar="FILE", help="the log or report (default: standard input)"
    )


def run(arguments: argparse.Namespace) -> int:
    known = patches.load(settings.from_environment().patches)
    piped = arguments.file == "-"
    if piped and os.isatty(0):
        end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
        print(f"Paste the log, then press {end}.", file=sys.stderr)
    try:
        with open(0 if piped else arguments.file, "rb", closefd=not piped) as file:
            if reports.is_report(file):
                print("\n".join(map(inert, reports.summary(report.lines(file)))) or "The report is empty.")
                return 0
            diagnosis = diagnose(stream.blocks(file), known)
    except (OSError, stream.UnreadableError) as error:
        problem = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
        name = "standard input" if piped else inert(arguments.file)
        print(f"safeops: {name} {problem}.", file=sys.stderr)
        return 2
    if diagnosis.verdict is None:
        print("No accelerator fault found in this log.")
        if diagnosis.line:
            print(f"Its first traceback leads to {excerpt(diagnosis.line.place)}.")
        print("If the job did fail, include its standard error (2>&1), and try `safeops doctor`.")
        return 0
    for label, text in _rows(diagnosis):
        print(paragraph(f"{label:<9}", text))
    return 1


def _rows(diagnosis: Diagnosis) -> Iterator[tuple[str, str]]:
    for fault in diagnosis.faults:
        yield "Fault", f"{fault.name}: {fault.meaning}"
    if diagnosis.quote:
        yield "Quote", excerpt(diagnosis.quote, 600)
    if diagnosis.stated:
        yield "Vendor", excerpt(diagnosis.stated, 600)
    if diagnosis.numbers:
        yield "Numbers", diagnosis.numbers
    kernel = diagnosis.kernel
    if diagnosis.op or not (kernel and kernel.name):
        yield "Op", diagnosis.op or "The log names none."
    if kernel:
        yield "Kernel" if kernel.name else "Library", str(kernel)
    if line := diagnosis.line:
        yield "Line", line.place + (" (the traceback has only library code)" if line.library else "")
        if line.source:
            yield "", excerpt(line.source, 200)
    yield "Verdict", diagnosis.verdict or ""
    for patch in diagnosis.patches:
        yield "Patch", patch
    if diagnosis.python:
        yield "Python", diagnosis.python
    for number, step in enumerate(diagnosis.steps, 1):
        yield f"{'Next' if number == 1 else '':<6}{number}.", step
