"""Measure what safeops costs. Tables go to standard output as Markdown, and every round to JSON files."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import children, machine, tables
from benchmarks.groups import FRAMEWORKS, GROUPS, SETS, Row, Run, chosen

CHART = children.ROOT / "docs" / "overhead.svg"


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu", help="such as cuda, cuda:1 or npu (default: cpu)")
    names = [*SETS, *GROUPS]
    add("--only", nargs="+", choices=names, metavar="GROUP", help=f"any of: {', '.join(names)}")
    add("--portable-only", action="store_true", help="leave out the native path, which needs a C++ compiler")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--quick", action="store_true", help="too few rounds to trust, to see that it all runs")
    length.add_argument("--longer", type=int, default=1, metavar="N", help="N times the time, rounds and processes")
    add("--chart", nargs="?", type=Path, const=CHART, metavar="FILE", help="draw it in a partial run too")
    add("--results", type=Path, default=children.ROOT / "benchmarks" / "results", metavar="FOLDER", help="for JSON")
    options = parser.parse_args(arguments)
    if options.longer < 1:
        parser.error("--longer must be 1 or more")
    return options


def _measure(group: str, run: Run, rows: list[Row]) -> bool:
    """A failure, such as a framework with no build for the device, leaves the other groups to run."""
    start = time.perf_counter()
    try:
        rows.extend(GROUPS[group](run))
    except children.ChildError as error:
        print(f"{group} failed. {error}", file=sys.stderr)
        return False
    print(f"{group}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return True


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    run = Run(options.device, options.quick, options.longer, options.portable_only)
    try:
        where = machine.describe(run.device, FRAMEWORKS)
    except children.ChildError as error:
        print(f"Cannot use the device {run.device!r}: {str(error).splitlines()[-1]}", file=sys.stderr)
        return 2
    if run.quick:
        where += " A quick run: too few rounds to trust."
    options.results.mkdir(parents=True, exist_ok=True)
    everything: list[Row] = []
    failed = []
    for group in chosen(options.only, run):
        rows: list[Row] = []
        complete = _measure(group, run, rows)
        record = {"format": 2, "machine": where, **run._asdict(), "complete": complete, "rows": rows}
        (options.results / f"{group}.json").write_text(json.dumps(record) + "\n", encoding="utf-8")
        everything += rows
        failed += [] if complete else [group]
    print(where, tables.LEGEND, tables.render(everything), sep="\n\n")
    steps = [row for row in everything if row["table"] == "steps"]
    path = options.chart or (None if options.only or run.quick or failed else CHART)
    if path and steps:
        from benchmarks import chart

        chart.draw(steps, where, path)
    elif path:
        print("No chart was drawn, since no whole step was measured.", file=sys.stderr)
    if failed:
        print(f"\nThese groups failed: {', '.join(failed)}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # Windows redirects in its code page
    sys.exit(main())
