"""Worker processes, each running one variant of a workload on request.

Two processes that run the same code can differ by more than the overheads measured here, so:
- glibc's allocator gets fixed thresholds. Left alone it adapts them to a process's history, and one worker then
  pays for page faults at every step while another does not.
- Each worker shifts its heap by a random amount, and all are replaced several times in a run, so that the luck of
  one layout does not pass for an overhead.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import multiprocessing
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks import timing, variants

FIXED_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(2 << 30)}
SIMULATED = "simulated"
LONG_CALL = 0.05  # seconds, beside which cold caches at the start of a turn do not count


class _Bench:
    """What a worker does on request."""

    def __init__(self, workload: str, variant: str, device: str, framework: Any) -> None:
        module, _, function = workload.partition(":")
        self.cases = list(getattr(_load(module), function)(device))
        self.calls = [variants.call_of(variant, case) for case in self.cases]
        self.framework = framework
        self.synchronize = framework.synchronizer(device)
        # A first call does more than the others, and may compile.
        self._first = [timing.seconds_per_call(call, 1, self.synchronize) for call in self.calls]

    def first_call(self) -> float:
        return self._first[0]

    def settle(self) -> None:
        self.synchronize()

    def warm_up(self) -> list[dict[str, Any]]:
        """Each case's name, size and rough time."""
        found = []
        for call, case in zip(self.calls, self.cases):
            seconds = timing.seconds_per_call(call, 1, self.synchronize)
            if seconds < LONG_CALL:
                calls = timing.calls_to_fill(0.001, seconds)
                seconds = min(timing.seconds_per_call(call, calls, self.synchronize) for _ in range(2))
            found.append({"name": case.name, "size": case.size, "seconds": seconds})
        return found

    def time(self, index: int, untimed: int, calls: int) -> float:
        for _ in range(untimed):
            self.calls[index]()
        return timing.seconds_per_call(self.calls[index], calls, self.synchronize)

    def host_time(self, index: int, untimed: int, calls: int) -> float:
        for _ in range(untimed):
            self.calls[index]()
        return self.framework.host_seconds(self.calls[index], calls)

    def count(self, kinds: Sequence[str]) -> dict[str, int]:
        """What each of the framework's `count_{kind}` finds in one call of the first case."""
        return {kind: getattr(self.framework, f"count_{kind}")(self.calls[0]) for kind in kinds}


def _load(module: str) -> Any:
    return importlib.import_module(f"benchmarks.workloads.{module}")


def _serve(pipe: Any, parents_end: Any, workload: str, variant: str, device: str) -> None:
    parents_end.close()  # so that this process ends if its parent dies
    shift = random.SystemRandom()
    padding = [bytes(shift.randrange(16, 4096)) for _ in range(shift.randrange(1024))]
    name = workload.partition(".")[0]
    variants.before_framework(variant)
    framework = _load(name)
    device = framework.simulate() if device == SIMULATED else framework.select(device)
    with variants.in_force(variant, name, device):
        bench = _Bench(workload, variant, device, framework)
        for method, *arguments in iter(pipe.recv, None):
            pipe.send(getattr(bench, method)(*arguments))
    del padding
    pipe.send("verified")


class Worker:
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
def crew(workload: str, names: Sequence[str], device: str) -> Iterator[dict[str, Worker]]:
    """A fresh worker for each variant."""
    started: dict[str, Worker] = {}
    try:
        for name in names:
            started[name] = Worker(workload, name, device)
        for worker in started.values():  # they start side by side, and none may be timed while another does
            worker.ask("settle")
        yield started
        for worker in started.values():
            worker.ask()
    finally:
        for worker in started.values():
            worker.process.kill()
            worker.process.join()
