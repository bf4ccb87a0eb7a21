"""Compare variants of a workload, each in a worker process of its own, taking turns on one core.

Two processes that run the same code can differ by more than the overheads measured here, so:
- glibc's allocator gets fixed thresholds. Left alone it adapts them to a process's history, and one worker then
  pays for page faults at every step while another does not.
- Each worker shifts its heap by a random amount, and all are replaced several times in a run, so that the luck of
  one layout does not pass for an overhead.
- A second stock worker, the control, shows what noise is left.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import multiprocessing
import random
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks import timing, variants

FIXED_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(2 << 30)}
SIMULATED = "simulated"
_LONG_CALL = 0.05  # seconds, beside which cold caches at the start of a turn do not count


class _Bench:
    """What a worker does on request."""

    def __init__(self, workload: str, variant: str, device: str, framework: Any) -> None:
        module, _, function = workload.partition(":")
        self.cases = list(getattr(_load(module), function)(device))
        self.calls = [variants.call_of(variant, case) for case in self.cases]
        self.framework = framework
        self.synchronize = framework.synchronizer(device)

    def warm_up(self) -> list[dict[str, Any]]:
        """Each case's name, size and rough time."""
        found = []
        for call, case in zip(self.calls, self.cases):
            call()
            seconds = timing.seconds_per_call(call, 1, self.synchronize)
            if seconds < _LONG_CALL:
                calls = timing.calls_to_fill(0.001, seconds)
                seconds = min(timing.seconds_per_call(call, calls, self.synchronize) for _ in range(2))
            found.append({"name": case.name, "size": case.size, "seconds": seconds})
        return found

    def time(self, index: int, untimed: int, calls: int) -> float:
        for _ in range(untimed):
            self.calls[index]()
        return timing.seconds_per_call(self.calls[index], calls, self.synchronize)

    def count(self, what: str) -> tuple[str, int]:
        """The first case's name, and what the framework's `count_{what}` finds in one call of it."""
        self.calls[0]()  # a first step does more than the others
        return self.cases[0].name, getattr(self.framework, f"count_{what}")(self.calls[0])


def _load(module: str) -> Any:
    return importlib.import_module(f"benchmarks.workloads.{module}")


def _serve(pipe: Any, parents_end: Any, workload: str, variant: str, device: str) -> None:
    parents_end.close()  # so that this process ends if its parent dies
    shift = random.SystemRandom()
    padding = [bytes(shift.randrange(16, 4096)) for _ in range(shift.randrange(1024))]
    name = workload.partition(".")[0]
    framework = _load(name)
    device = framework.simulate() if device == SIMULATED else framework.select(device)
    with variants.in_force(variant, name, device):
        bench = _Bench(workload, variant, device, framework)
        for method, *arguments in iter(pipe.recv, None):
            pipe.send(getattr(bench, method)(*arguments))
    del padding
    pipe.send("verified")


class _Worker:
    def __init__(self, workload: str, variant: str, device: str) -> None:
        # A fork saves importing the framework again, but a real device's runtime does not survive one.
        forks = sys.platform == "linux" and device in ("cpu", SIMULATED)
        if forks:
            _load(workload.partition(":")[0])
            gc.freeze()  # or each child's collector would copy every page that it inherits
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        self.variant = variant
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, self.pipe, workload, variant, device))
        self.process.start()
        far_end.close()

    def ask(self, *request: Any) -> Any:
        """Call a method of the worker's `_Bench`. With no request, have it verify its variant and leave."""
        try:
            self.pipe.send(request or None)
            return self.pipe.recv()
        except (EOFError, OSError):
            raise SystemExit(f"The {self.variant} worker died.") from None


@contextlib.contextmanager
def _crew(workload: str, names: Sequence[str], device: str) -> Iterator[dict[str, _Worker]]:
    crew: dict[str, _Worker] = {}
    try:
        for name in names:
            crew[name] = _Worker(workload, name, device)
        yield crew
        for worker in crew.values():
            worker.ask()
    finally:
        for worker in crew.values():
            worker.process.kill()
            worker.process.join()


def compare(workload: str, names: Sequence[str], device: str, seconds: float, crews: int) -> list[dict[str, Any]]:
    """For each case, every variant's time over stock. The rounds take about `seconds` in all."""
    names = ["stock", "control", *names]
    rows: list[dict[str, Any]] = []
    for number in range(crews):
        with _crew(workload, timing.order(names, number), device) as crew:
            warmed = {name: worker.ask("warm_up") for name, worker in crew.items()}
            if not rows:
                each = seconds / crews / len(warmed["stock"])
                rows = [_plan(cases, each, 4 if crews > 1 else 2) for cases in zip(*warmed.values())]
            for index, row in enumerate(rows):
                timers = {name: functools.partial(crew[name].ask, "time", index, *row["calls"]) for name in names}
                rounds = range(number * row["rounds"], (number + 1) * row["rounds"])
                for name, times in timing.take_turns(timers, rounds).items():
                    row["samples"].setdefault(name, []).extend(times)
    for row in rows:
        row["rounds"] *= crews
        row["variants"] = {name: timing.summarize(row["samples"][name], row["samples"]["stock"]) for name in names}
    return rows


def _plan(warmed: Sequence[dict[str, Any]], seconds: float, least_rounds: int) -> dict[str, Any]:
    """The untimed and timed calls of a turn, and one crew's rounds. All variants make the same calls."""
    each = statistics.mean(case["seconds"] for case in warmed)
    calls = timing.calls_to_fill(min(0.015, seconds / len(warmed) / 12), each)
    untimed = 0 if each > _LONG_CALL else 1 + calls // 4
    rounds = max(least_rounds, 2 * timing.calls_to_fill(seconds, 2 * len(warmed) * (untimed + calls) * each))
    name, size = warmed[0]["name"], warmed[0]["size"]
    return {"name": name, "size": size, "calls": (untimed, calls), "rounds": rounds, "samples": {}}


def added_counts(workload: str, names: Sequence[str], device: str, what: str) -> dict[str, Any]:
    """Stock's count of `what` in one call, and how much each variant adds to it."""
    with _crew(workload, ["stock", *names], device) as crew:
        title, stock = crew["stock"].ask("count", what)
        added = {name: crew[name].ask("count", what)[1] - stock for name in names}
    return {"name": title, "stock": stock, "added": added}


def count_syncs(workloads: Sequence[str]) -> list[dict[str, Any]]:
    return [added_counts(workload, ["safeops", "defer", "skip"], SIMULATED, "syncs") for workload in workloads]


def compare_steps(workload: str, names: Sequence[str], device: str, seconds: float, crews: int) -> list[dict[str, Any]]:
    """`compare`, with the number of guarded calls in a step where the framework can count them."""
    (row,) = compare(workload, names, device, seconds, crews)
    counted = added_counts(workload, ["safeops"], device, "selected") if workload.startswith("torch") else None
    return [{**row, "guarded_calls": counted and counted["added"]["safeops"]}]
