"""Timing by turns, and the ratios that come of it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence


def seconds_per_call(call: Callable[[], object], calls: int, synchronize: Callable[[], object] = lambda: None) -> float:
    """Work that was queued before is left out, and work that `call` queues is waited for."""
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize()
    return (time.perf_counter() - start) / calls


def calls_to_fill(seconds: float, each: float) -> int:
    return max(1, round(seconds / each))


def order(names: Sequence[str], round_number: int) -> list[str]:
    """Every other round runs backwards and every pair starts one later, so that no place favours anyone."""
    start = round_number // 2 % len(names)
    rotated = [*names[start:], *names[:start]]
    return rotated[::-1] if round_number % 2 else rotated


def take_turns(timers: Mapping[str, Callable[[], float]], rounds: range) -> dict[str, list[float]]:
    """What each timer returned in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    for number in rounds:
        for name in order(list(timers), number):
            seconds[name].append(timers[name]())
    return seconds


def summarize(seconds: Sequence[float], baseline: Sequence[float]) -> dict[str, float]:
    """The median time, and the median and quartiles of its ratio to the same round's baseline.

    Dividing within a round cancels whatever slowed the whole machine during it.
    """
    if len(seconds) != len(baseline):
        raise ValueError(f"{len(seconds)} rounds cannot be paired with {len(baseline)}")
    low, ratio, high = statistics.quantiles([a / b for a, b in zip(seconds, baseline)], n=4, method="inclusive")
    added = statistics.median(a - b for a, b in zip(seconds, baseline))
    return {"seconds": statistics.median(seconds), "added": added, "ratio": ratio, "low": low, "high": high}
