"""Sum up a report, for `safeops explain`: the steps that were dropped, and the bad rows by their cause."""

from __future__ import annotations

import collections
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from safeops._core.evidence import digest, report
from safeops._core.evidence.digest import counted

_MOST_OTHERS = 10
_LINE = re.compile(r'^\{(?=.*"format"\s*:)(?=.*"kind"\s*:)(?=.*"op"\s*:)', re.MULTILINE)


def is_report(file: io.BufferedReader) -> bool:
    start = file.peek(4096)
    return _LINE.search(start.decode(json.detect_encoding(start), "ignore")) is not None


def summary(lines: Iterable[dict[str, Any]]) -> Iterator[str]:
    steps: set[Any] = set()  # every rank writes a line for a step that they drop
    rows: dict[Any, dict[str, tuple[Any, str]]] = collections.defaultdict(dict)  # by the dataset's length
    others: dict[tuple[str, str, str], dict[Any, int]] = collections.defaultdict(dict)
    for line in lines:
        kind, length, samples = line["kind"], line.get(report.LENGTH), line.get("samples")
        if kind == report.SCAN_BEGAN:
            rows[length].clear()
        elif kind == "skip":
            steps.add(line.get("step"))
        elif isinstance(samples, list) and samples:
            rows[length].update({repr(key): (_hashable(key), str(line.get("message"))) for key in samples})
        else:
            counts = others[kind, str(line.get("op")), str(line.get("where"))]
            writer = repr((line.get("host"), line.get("pid")))
            counts[writer] = max(counts.get(writer, 0), line["count"] if isinstance(line.get("count"), int) else 1)
    if steps:
        yield f"{counted(len(steps), 'step')} dropped: {digest.listed(steps)}"
    for length, found in rows.items():
        whole = f" of {length:,}" if isinstance(length, int) else ""
        yield f"{counted(len(found), 'bad row')}{whole}{':' if found else '.'}"
        yield from digest.by_cause(found.values())
    ranked = sorted(others.items(), key=lambda item: -sum(item[1].values()))
    if ranked:
        yield "Events that name no row:"
    for (kind, op, where), counts in ranked[:_MOST_OTHERS]:
        yield f"  {kind} {op}, {counted(sum(counts.values()), 'time')} at {where}"
    if ranked[_MOST_OTHERS:]:
        yield f"  and {counted(len(ranked) - _MOST_OTHERS, 'other')}"
    if any(rows.values()):
        yield "To leave these rows out, pass this file to safeops.without(dataset, FILE)."


def _hashable(key: Any) -> Any:
    return key if isinstance(key, (int, str)) else repr(key)
