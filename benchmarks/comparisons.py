"""Compare variants of a workload with stock: their times in paired rounds, and their counts.

A second stock worker, the control, shows what noise is left.
"""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks import resolution, timing, workers

Row = dict[str, Any]
Crew = Mapping[str, workers.Worker]
_BASELINES = ("stock", "control")
_CREWS_IN_BUDGET = 16


def fixed(workload: str, device: str, names: Sequence[str], seconds: float, crews: int) -> list[Row]:
    """For each case, every variant's time over stock. The rounds take about `seconds` in all."""
    names = [*_BASELINES, *names]
    rows: list[Row] = []
    for number in range(crews):
        with workers.crew(workload, timing.order(names, number), device) as crew:
            rows = _warm_up(crew, rows, seconds / crews, 4 if crews > 1 else 2)
            _take_turns(crew, rows, number, "time")
    for row in rows:
        pooled = {name: list(itertools.chain(*samples)) for name, samples in row["samples"].items()}
        row["variants"] = {name: timing.summarize(pooled[name], pooled["stock"]) for name in names}
    return rows


def sequential(
    workload: str,
    device: str,
    targets: Mapping[str, float | None],
    rivals: Sequence[str],
    budget: float,
    measure: str = "time",
) -> list[Row]:
    """Add crews until every case is settled, or another crew would not fit in `budget` seconds.

    `targets` names the variants. Rivals are not judged, so they leave once they have an interval. The clock starts
    when the first crew is warm, since that one may have had to compile. `measure` is a method of the workers.
    """
    judged = {name: target for name, target in targets.items() if target is not None}
    rows: list[Row] = []
    for number in itertools.count():
        names = [*_BASELINES, *targets, *(rivals if number < resolution.CREWS_FOR_INTERVAL else ())]
        began = time.monotonic()
        with workers.crew(workload, timing.order(names, number), device) as crew:
            rows = _warm_up(crew, rows, budget / _CREWS_IN_BUDGET, 4)
            if number == 0:
                start = began = time.monotonic()
            _take_turns(crew, rows, number, measure)
        for row in rows:
            samples = row["samples"]
            row["variants"] = {name: resolution.estimate(samples[name], samples["stock"]) for name in samples}
        now = time.monotonic()
        if all(resolution.is_settled(row["variants"], judged) for row in rows) or now + (now - began) > start + budget:
            break
    return [{**row, "targets": judged} for row in rows]


def _warm_up(crew: Crew, rows: list[Row], seconds: float, least_rounds: int) -> list[Row]:
    """The first crew also plans the rows, so that one crew's rounds take about `seconds`."""
    warmed = [worker.ask("warm_up") for worker in crew.values()]
    return rows or [_plan(cases, seconds / len(warmed[0]), least_rounds) for cases in zip(*warmed)]


def _plan(warmed: Sequence[Row], seconds: float, least_rounds: int) -> Row:
    """The untimed and timed calls of a turn, and one crew's rounds. All variants make the same calls."""
    each = statistics.mean(case["seconds"] for case in warmed)
    calls = timing.calls_to_fill(min(0.015, seconds / len(warmed) / 12), each)
    untimed = 0 if each > workers.LONG_CALL else 1 + calls // 4
    rounds = max(least_rounds, 2 * timing.calls_to_fill(seconds, 2 * len(warmed) * (untimed + calls) * each))
    name, size = warmed[0]["name"], warmed[0]["size"]
    return {"name": name, "size": size, "calls": (untimed, calls), "rounds": rounds, "samples": {}}


def _take_turns(crew: Crew, rows: Sequence[Row], number: int, measure: str) -> None:
    for index, row in enumerate(rows):
        timers = {name: functools.partial(crew[name].ask, measure, index, *row["calls"]) for name in sorted(crew)}
        rounds = range(number * row["rounds"], (number + 1) * row["rounds"])
        for name, times in timing.take_turns(timers, rounds).items():
            row["samples"].setdefault(name, []).append(times)


def first_calls(workload: str, device: str, names: Sequence[str]) -> dict[str, float]:
    """The seconds that the first call takes in each variant, with no other worker running."""
    seconds = {}
    for name in ("stock", *names):
        with workers.crew(workload, [name], device) as crew:
            seconds[name] = crew[name].ask("first_call")
    return seconds


def counts(workload: str, device: str, wanted: Mapping[str, Sequence[str]]) -> dict[str, dict[str, int]]:
    """For each variant, the counts that are wanted of one call, such as "syncs"."""
    with workers.crew(workload, list(wanted), device) as crew:
        return {name: crew[name].ask("count", kinds) for name, kinds in wanted.items()}
