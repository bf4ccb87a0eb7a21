"""The chart for the docs: what each way of checking adds to a whole step."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks import resolution
from benchmarks.groups import Row
from benchmarks.tables import duration

_BARS = {
    "native": ("safeops, native", "#0072b2"),
    "portable": ("safeops, portable", "#56b4e9"),
    "assert": ("assert on the batch alone", "#a0a0a0"),
    "dispatch mode": ("TorchDispatchMode checker", "#e69f00"),
}
_THICKNESS = 0.21


def draw(steps: Sequence[Row], caption: str, path: Path) -> None:
    figure = Figure(figsize=(8.5, 1.6 + 0.8 * len(steps)), layout="constrained")
    axes = figure.subplots()
    for place, (variant, (label, colour)) in enumerate(_BARS.items()):
        for line, row in enumerate(steps):
            if variant not in row["variants"]:
                continue
            y = line + (place - (len(_BARS) - 1) / 2) * _THICKNESS
            result = row["variants"][variant]  # a short run has no interval
            low, added, high = (100 * ((result[key] or result["ratio"]) - 1) for key in ("low", "ratio", "high"))
            axes.barh(y, added, _THICKNESS, color=colour, label=label)
            axes.plot([low, high], [y, y], color="black", linewidth=0.8)
            goal = row["targets"].get(variant)
            target = f" (target {goal - 1:.0%}, {resolution.judge(row['variants'], {variant: goal})})" if goal else ""
            text = f"{added:+.1f}%{target}"
            axes.annotate(text, (max(high, 0), y), (4, 0), textcoords="offset points", va="center", fontsize=8)
    names = [f"{textwrap.fill(row['name'], 32)}\n{duration(row['variants']['stock']['seconds'])}" for row in steps]
    axes.set_yticks(range(len(steps)), names, fontsize=9)
    axes.set_xlabel(f"Time added to a step, % of stock, with its {resolution.CONFIDENCE:.0%} interval")
    axes.set_xlim(right=axes.get_xlim()[1] * 1.15)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(
        dict(zip(labels, handles)).values(), dict.fromkeys(labels), loc="outside upper center", ncols=len(_BARS)
    )
    figure.supxlabel(textwrap.fill(caption, 140), fontsize=7, color="#555555")
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "safeops", "svg.fonttype": "none"}):  # small, and the same each time
        figure.savefig(path, metadata={"Date": None})
