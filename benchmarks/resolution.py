"""Whether a comparison is precise enough to be judged, and what it then says of a target.

The unit of evidence is a crew, which is one fresh process for each variant. Its rounds share the luck of those
processes, so more rounds alone would narrow an interval around the wrong figure.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

TOLERANCE = 0.01
CONFIDENCE = 0.90  # every question here is about one end of an interval, which then holds at 95%
CREWS_FOR_INTERVAL = 3
CREWS_FOR_VERDICT = 5  # fewer agree by chance too often, since a run stops as soon as they do
MET, MISSED, UNRESOLVED = "met", "missed", "unresolved"

Estimate = dict[str, Any]
Crews = Sequence[Sequence[float]]
"""Seconds, by crew and then by round."""


def student(freedom: int) -> float:
    """The t value for `CONFIDENCE`, by Fisher's series, since SciPy is not in every framework's environment."""
    z = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))


def estimate(seconds: Crews, baseline: Crews) -> Estimate:
    """The mean of each crew's median ratio, and its interval. A variant may have run in the first crews only."""
    ratios = [statistics.median(a / b for a, b in zip(*crew)) for crew in zip(seconds, baseline)]
    ratio, count, low, high = statistics.fmean(ratios), len(ratios), None, None
    if count >= CREWS_FOR_INTERVAL:
        margin = student(count - 1) * statistics.stdev(ratios) / math.sqrt(count)
        low, high = ratio - margin, ratio + margin
    typical = statistics.median(each for crew in seconds for each in crew)
    return {"seconds": typical, "ratio": ratio, "low": low, "high": high, "crews": count}


def is_resolved(control: Estimate) -> bool:
    return control["crews"] >= CREWS_FOR_VERDICT and 1 - TOLERANCE <= control["low"] <= control["high"] <= 1 + TOLERANCE


def judge(results: Mapping[str, Estimate], targets: Mapping[str, float]) -> str:
    """The worst verdict on the variants that have a target. An interval that covers its target gives none."""
    if not is_resolved(results["control"]):
        return UNRESOLVED
    if any(results[name]["low"] > target for name, target in targets.items()):
        return MISSED
    return MET if all(results[name]["high"] <= target for name, target in targets.items()) else UNRESOLVED


def is_settled(results: Mapping[str, Estimate], targets: Mapping[str, float]) -> bool:
    """Whether more crews would add nothing: the control is resolved, and each target has its verdict."""
    verdicts = (judge(results, {name: target}) for name, target in targets.items())
    return is_resolved(results["control"]) and UNRESOLVED not in verdicts
