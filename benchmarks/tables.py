"""A run's rows as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

from benchmarks import resolution
from benchmarks.groups import Row
from benchmarks.workers import SIMULATED

Cells = dict[str, object]
LEGEND = (
    "A ratio is time over stock, taken within each round. The control is a second stock process, so its distance "
    "from 1 is noise. A crew is a fresh process for each variant. Where a table counts crews, a figure is the mean of "
    f"their medians, with its {resolution.CONFIDENCE:.0%} interval. It is unresolved unless the control's whole "
    f"interval is within {resolution.TOLERANCE:.0%} of 1, and so is a target that the figure's interval covers. "
    "Elsewhere a figure is the median of the rounds, with its quartiles."
)
HEADINGS = {
    "native": "Native",
    "native async": "Native `async`",
    "native defer": "Native `defer`",
    "native skip": "Native `skip`",
    "portable": "Portable",
    "portable async": "Portable `async`",
    "portable defer": "Portable `defer`",
    "portable skip": "Portable `skip`",
    "blocking": "`CUDA_LAUNCH_BLOCKING=1`",
    "assert": "`assert`",
    "dispatch mode": "`TorchDispatchMode`",
    "trace": "`SAFEOPS_TRACE=nan`",
    "detect anomaly": "`detect_anomaly`",
    "off": "`SAFEOPS_MODE=off`",
    "rewrite": "Rewrite",
    "fallback": "Fallback",
    "control": "Control",
}
_PATHS = ("native", "portable")
_NAMES = {"torch": "PyTorch", "mindspore": "MindSpore", "paddle": "Paddle"}


def duration(seconds: float) -> str:
    scale, unit = next((pair for pair in ((1, "s"), (1e3, "ms")) if abs(seconds) * pair[0] >= 1), (1e6, "µs"))
    value = seconds * scale
    return f"{value:.{0 if abs(value) >= 100 else 1}f} {unit}"


def spread(result: Row) -> str:
    digits = 3 if result["ratio"] < 1.5 else 2 if result["ratio"] < 10 else 1
    interval = "" if result["low"] is None else " ({low:.{0}f} to {high:.{0}f})"
    return ("{ratio:.{0}f}" + interval).format(digits, **result)


def _judged(target: str, outcome: str) -> str:
    return f"{target}, {f'**{outcome}**' if outcome == resolution.MISSED else outcome}"


def verdict(row: Row, *variants: str) -> str | None:
    """On the worst of some variants that share a target, or of all that have one."""
    targets = {name: target for name, target in row["targets"].items() if not variants or name in variants}
    return _judged(f"{max(targets.values()):.2f}", resolution.judge(row["variants"], targets)) if targets else None


def markdown(rows: Iterable[Cells]) -> str:
    """A column that no row fills is left out."""
    rows = list(rows)
    columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    body = [["" if row[name] is None else str(row[name]) for name in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns), *body))


def _times(row: Row) -> Cells:
    results = row["variants"]
    ratios = {heading: spread(results[name]) if name in results else None for name, heading in HEADINGS.items()}
    return {"Stock": duration(results["stock"]["seconds"]), **ratios}


def _noise(row: Row) -> Cells:
    control = row["variants"]["control"]
    warning = "" if resolution.is_resolved(control) else f", {resolution.UNRESOLVED}"
    return {"Control": spread(control) + warning, "Crews x rounds": f"{control['crews']} x {row['rounds']}"}


def _time_per_call(row: Row, variant: str) -> str | None:
    """What a variant adds to the step, shared among the checked calls."""
    if not row["checked_calls"]:
        return None
    result, share = row["variants"][variant], row["variants"]["stock"]["seconds"] / row["checked_calls"]
    added = {key: duration((result[key] - 1) * share) for key in ("ratio", "low", "high") if result[key] is not None}
    return ("{ratio} ({low} to {high})" if "low" in added else "{ratio}").format(**added)


def _mode_of(variant: str) -> str:
    return f"`{variant.partition(' ')[2] or 'raise'}`"


def _guarded_variants(row: Row) -> list[str]:
    return [name for name in HEADINGS if name in row["variants"] and name.startswith(("native", "portable"))]


def _step(row: Row) -> Cells:
    cells = {"Step": row["name"], "Intercepted calls": row["intercepted_calls"], "Target": verdict(row)}
    return {**cells, **_times(row), **_noise(row)}


def _gpu_step(row: Row) -> Cells:
    names = _guarded_variants(row)
    targets = {f"Target for {_mode_of(name)}": verdict(row, name) for name in names}
    per_call = {f"{_mode_of(name)} adds to a call": _time_per_call(row, name) for name in names}
    cells = {"Step": row["name"], "Checked calls": row["checked_calls"] or None}
    return {**cells, **targets, **_times(row), **_noise(row), **per_call}


def _op(row: Row) -> Cells:
    guarded = row["variants"] if row["table"] == "ops" else {}
    added = {f"{HEADINGS[path]} adds": duration(guarded[path]["added"]) for path in _PATHS if path in guarded}
    return {"Op": f"`{row['name']}`", "Size": f"{row['size']:,}", **added, **_times(row)}


def _unguarded(row: Row) -> Cells:
    cells = {"Framework": _NAMES[row["framework"]], "Call": row["name"], "Target": verdict(row)}
    return {**cells, **_times(row), **_noise(row)}


def _plain_step(row: Row) -> Cells:
    return {"Step": row["name"], "Target": verdict(row), **_times(row), **_noise(row)}


def compiling(row: Row) -> Cells:
    """A cold compile is too slow to repeat often, so there is no interval and no control."""
    seconds, target = row["seconds"], row["target"]
    ratios = {HEADINGS[path]: seconds[path] / seconds["stock"] for path in _PATHS if path in seconds}
    outcome = resolution.MET if max(ratios.values()) <= target else resolution.MISSED
    runs = f" in the median of {row['runs']} runs" if row.get("runs", 1) > 1 else " in one run"
    cells = {"Target": _judged(f"{target:.2f}", outcome) + runs, "Stock": duration(seconds["stock"])}
    return {**cells, **{heading: f"{ratio:.2f}" for heading, ratio in ratios.items()}}


def costs(row: Row) -> Iterator[Cells]:
    stock = row["counts"]["stock"]
    for name in _guarded_variants(row):
        added = {kind: count - stock[kind] for kind, count in row["counts"][name].items()}
        per_call, target = added["launches"] / row["checked_calls"], row["launch_targets"].get(name)
        yield {
            "Step": row["name"],
            "Checked calls": row["checked_calls"],
            "Mode": _mode_of(name),
            **{kind.capitalize(): f"{stock[kind]} {count:+}" for kind, count in added.items()},
            "Launches for each call": f"{per_call:.2f}",
            "Target": target and _judged(f"{target:g}", resolution.MET if per_call <= target else resolution.MISSED),
            "Host time for each call": _time_per_call(row, name),
            **_noise(row),
        }


def gate(row: Row) -> Cells:
    """What the gate adds to stock's time, over what the portable checks add, within each round."""
    samples = row["samples"]
    native, portable = (
        [[a - b for a, b in zip(*crews)] for crews in zip(samples[name], samples["stock"])]
        for name in ("native async", "portable async")
    )
    share, target = resolution.estimate(native, portable), row["target"]
    is_known = share["low"] is not None and not share["low"] <= target < share["high"]
    outcome = resolution.MET if share["ratio"] <= target else resolution.MISSED
    cells = {"Call": row["name"], "Target": _judged(f"{target:g}", outcome if is_known else resolution.UNRESOLVED)}
    return {**cells, "Gate over portable": spread(share), **_times(row), **_noise(row)}


def _import(row: Row) -> Cells:
    return {
        "After importing": _NAMES.get(row["name"], "nothing"),
        "`import safeops.auto` takes": duration(row["added"]),
        "Both, over the framework alone": spread(row) if row["name"] else None,
    }


def nms_verdict(row: Row) -> str | None:
    """There is no control here, so three rounds in four must agree. Speed with other boxes meets nothing."""
    if row["target"] is None:
        return None
    if row["high"] < row["target"] or not row["agrees"]:
        return _judged(str(row["target"]), resolution.MISSED)
    return _judged(str(row["target"]), resolution.MET if row["low"] >= row["target"] else resolution.UNRESOLVED)


def _nms_speed(rows: Sequence[Row]) -> Iterator[Cells]:
    for boxes, per_object in dict.fromkeys((row["boxes"], row["per_object"]) for row in rows):
        race = {row["contender"]: row for row in rows if (row["boxes"], row["per_object"]) == (boxes, per_object)}
        own = duration(race.pop("safeops")["seconds"])
        others = {name: spread(row) + ("" if row["agrees"] else " †") for name, row in race.items()}
        cells = {"Boxes": f"{boxes:,}", "Per object": per_object, "safeops": own}
        yield {**cells, "Target for torchvision": nms_verdict(race["torchvision"]), **others}


def _nms_scale(row: Row) -> Cells:
    memory = None if row["peak_bytes"] is None else f"{row['peak_bytes'] / 1e6:.1f} MB"
    cells = {"Boxes": f"{row['boxes']:,}", "Scene": row["scene"], "Path": row["contender"], "Kept": f"{row['kept']:,}"}
    return {**cells, "Time": duration(row["seconds"]), "Added memory": memory}


def op_summary(rows: Sequence[Row]) -> Iterator[Cells]:
    """Medians across ops. An op's first row is its smallest size, whatever that size is."""
    levels: dict[tuple[str, str], list[Row]] = {}
    for framework, name in dict.fromkeys((row["framework"], row["name"]) for row in rows):
        sizes = [row for row in rows if (row["framework"], row["name"]) == (framework, name)]
        for level, row in zip(("small", "medium", "large"), sizes):
            levels.setdefault((framework, level), []).append(row["variants"])
    for (framework, level), ops in levels.items():
        cells: Cells = {"Framework": _NAMES[framework], "Size": level, "Ops": len(ops)}
        for path in _PATHS:
            added = [op[path]["added"] for op in ops if path in op]
            cells[f"{HEADINGS[path]} adds"] = duration(statistics.median(added)) if added else None
        for name, heading in HEADINGS.items():
            cells[heading] = f"{statistics.median(op[name]['ratio'] for op in ops):.2f}" if name in ops[0] else None
        yield cells


def _scan_memory(row: Row) -> Cells:
    return {f"{int(rows):,} rows": f"{peak / 2**20:.1f} MiB" for rows, peak in row["peaks"].items()}


def _vote(row: Row) -> Cells:
    return {"Ranks": row["ranks"], "Sent or received by the busiest rank": row["busiest"], "In a row": row["hops"]}


def _loader(row: Row) -> Cells:
    held, most = row["held_bytes"] / 2**20, row["held_target"] / 2**20
    outcome = resolution.MET if held <= most else resolution.MISSED
    return {**_plain_step(row), "Memory added": f"{held:.1f} MiB", "Its target": _judged(f"{most:.0f} MiB", outcome)}


_TABLES: dict[str, tuple[str, Callable[[Row], Cells]]] = {
    "gpu": ("Steps of a GPU's size", _gpu_step),
    "steps": ("Whole steps", _step),
    "modes": ("`async`, `defer` and `skip` on clean steps", _plain_step),
    "samples": ("Steps from a DataLoader", _plain_step),
    "loaders": ("A DataLoader alone, with batches of 131,072 rows", _loader),
    "gate": ("Host time that the gate adds on the simulated device, without its kernels", gate),
    "gate step": ("The gate in the step that is hardest for it", _plain_step),
    "scan": ("`safeops.scan`, over a plain pass under `no_grad`", _plain_step),
    "scan memory": ("A scan's peak memory", _scan_memory),
    "votes": ("A clean vote of `skip`, in messages", _vote),
    "trace": ("Tracing NaN", _plain_step),
    "compiling": (
        "The first compiled step, with an empty cache",
        compiling,
    ),
    "compiled": ("Compiled steps", _plain_step),
    "unguarded": ("Ops that are not guarded", _unguarded),
    "off": ("Switched off", _plain_step),
    "rewrite": ("The rewrite, over the stock kernel", _op),
    "fallback": ("The fallback to the host, over the stock kernel", _op),
    "imports": ("Import time", _import),
    "nms scale": ("Host NMS at scale", _nms_scale),
}
_CAVEATS = {
    ("fallback", SIMULATED): "This ran on the simulated device, whose speed says nothing about hardware.",
    ("gpu", "cpu"): "On the CPU these steps are far smaller than their names say, and only show that they run.",
}


def _sections(table: str, rows: Sequence[Row]) -> Iterator[tuple[str, str]]:
    if table == "ops":
        yield "Guarded ops: medians across ops", markdown(op_summary(rows))
        for framework in dict.fromkeys(row["framework"] for row in rows):
            own = sorted((row for row in rows if row["framework"] == framework), key=lambda row: row["name"])
            yield f"Guarded ops in {_NAMES[framework]}", markdown(map(_op, own))
    elif table == "costs":
        note = (
            "Syncs and launches are stock's, then what the mode adds. Backward and the sync point are charged to the "
            "forward calls that are checked. Host time leaves out the simulated kernels."
        )
        body = markdown(cells for row in rows for cells in costs(row))
        yield "What the portable checks cost, on the simulated device", f"{body}\n\n{note}"
    elif table == "nms speed":
        note = f"Each time is over that of safeops ({rows[0]['implementation']}). † keeps other boxes."
        yield "Host NMS", f"{markdown(_nms_speed(rows))}\n\n{note}"
    else:
        title, cells = _TABLES[table]
        caveat = _CAVEATS.get((table, rows[0].get("device")))
        note = f"\n\n{caveat}" if caveat else ""
        yield title, markdown(map(cells, rows)) + note


def render(rows: Sequence[Row]) -> str:
    tables = dict.fromkeys(row["table"] for row in rows)
    sections = (each for table in tables for each in _sections(table, [row for row in rows if row["table"] == table]))
    return "\n\n".join(f"### {title}\n\n{body}" for title, body in sections)
