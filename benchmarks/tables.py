"""A run's rows as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

from benchmarks.groups import Row
from benchmarks.workers import SIMULATED

Cells = dict[str, object]
LEGEND = (
    "A ratio is time over stock: the median of the rounds, then its quartiles. "
    "The control is a second stock process, so its distance from 1 is noise."
)
HEADINGS = {
    "safeops": "safeops",
    "assert": "`assert`",
    "dispatch mode": "`TorchDispatchMode`",
    "off": "`SAFEOPS_MODE=off`",
    "defer": "`defer`",
    "skip": "`skip`",
    "rewrite": "Rewrite",
    "fallback": "Fallback",
    "control": "Control",
}
_NAMES = {"torch": "PyTorch", "mindspore": "MindSpore", "paddle": "Paddle"}


def duration(seconds: float) -> str:
    scale, unit = next((pair for pair in ((1, "s"), (1e3, "ms")) if abs(seconds) * pair[0] >= 1), (1e6, "µs"))
    value = seconds * scale
    return f"{value:.{0 if abs(value) >= 100 else 1}f} {unit}"


def spread(result: Row) -> str:
    digits = 3 if result["ratio"] < 1.5 else 2 if result["ratio"] < 10 else 1
    return "{ratio:.{0}f} ({low:.{0}f} to {high:.{0}f})".format(digits, **result)


def verdict(row: Row, *variants: str) -> str | None:
    """The target, judged on the unrounded medians. A margin that the control's own error covers is no verdict."""
    if row["target"] is None:
        return None
    margin = row["target"] - max(row["variants"][name]["ratio"] for name in variants)
    noise = ", within noise" if abs(margin) < abs(row["variants"]["control"]["ratio"] - 1) else ""
    return f"{row['target']:.2f}, {'met' if margin >= 0 else '**missed**'}{noise}"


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


def _step(row: Row) -> Cells:
    cells = {"Step": row["name"], "Guarded calls": row["guarded_calls"], "Target": verdict(row, "safeops")}
    return {**cells, **_times(row), "Rounds": row["rounds"]}


def _mode(row: Row) -> Cells:
    return {"Step": row["name"], "Target for `skip`": verdict(row, "skip"), **_times(row), "Rounds": row["rounds"]}


def _op(row: Row) -> Cells:
    guarded = row["variants"].get("safeops") if row["table"] == "ops" else None
    added = duration(guarded["added"]) if guarded else None
    return {"Op": f"`{row['name']}`", "Size": f"{row['size']:,}", "safeops adds": added, **_times(row)}


def _unguarded(row: Row) -> Cells:
    cells = {"Framework": _NAMES[row["framework"]], "Call": row["name"], "Target": verdict(row, "safeops", "off")}
    return {**cells, **_times(row)}


def _off(row: Row) -> Cells:
    return {"Step": row["name"], "Target": verdict(row, "off"), **_times(row)}


def _syncs(row: Row) -> Cells:
    added = {f"`{'raise' if name == 'safeops' else name}`": f"{count:+}" for name, count in row["added"].items()}
    return {"Step": row["name"], "Stock": row["stock"], **added}


def _import(row: Row) -> Cells:
    return {
        "After importing": _NAMES.get(row["name"], "nothing"),
        "`import safeops.auto` takes": duration(row["added"]),
        "Both, over the framework alone": spread(row) if row["name"] else None,
    }


def _nms_speed(rows: Sequence[Row]) -> Iterator[Cells]:
    for boxes, per_object in dict.fromkeys((row["boxes"], row["per_object"]) for row in rows):
        race = {row["contender"]: row for row in rows if (row["boxes"], row["per_object"]) == (boxes, per_object)}
        own = duration(race.pop("safeops")["seconds"])
        others = {name: spread(row) + ("" if row["agrees"] else " †") for name, row in race.items()}
        yield {"Boxes": f"{boxes:,}", "Per object": per_object, "safeops": own, **others}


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
        added = duration(statistics.median(op["safeops"]["added"] for op in ops))
        cells: Cells = {"Framework": _NAMES[framework], "Size": level, "Ops": len(ops), "safeops adds": added}
        for name, heading in HEADINGS.items():
            cells[heading] = f"{statistics.median(op[name]['ratio'] for op in ops):.2f}" if name in ops[0] else None
        yield cells


_TABLES: dict[str, tuple[str, Callable[[Row], Cells]]] = {
    "steps": ("Whole steps", _step),
    "modes": ("`defer` and `skip` on clean steps", _mode),
    "unguarded": ("Ops that are not guarded", _unguarded),
    "off": ("Switched off", _off),
    "rewrite": ("The rewrite, over the native kernel", _op),
    "fallback": ("The fallback to the host, over the native kernel", _op),
    "syncs": ("Host syncs added to a step, on the simulated device", _syncs),
    "imports": ("Import time", _import),
    "nms scale": ("Host NMS at scale", _nms_scale),
}


def _sections(table: str, rows: Sequence[Row]) -> Iterator[tuple[str, str]]:
    if table == "ops":
        yield "Guarded ops: medians across ops", markdown(op_summary(rows))
        for framework in dict.fromkeys(row["framework"] for row in rows):
            own = sorted((row for row in rows if row["framework"] == framework), key=lambda row: row["name"])
            yield f"Guarded ops in {_NAMES[framework]}", markdown(map(_op, own))
    elif table == "nms speed":
        note = f"Each time is over that of safeops ({rows[0]['implementation']}). † keeps other boxes."
        yield "Host NMS", f"{markdown(_nms_speed(rows))}\n\n{note}"
    else:
        title, cells = _TABLES[table]
        simulated = rows[0].get("device") == SIMULATED
        note = "\n\nThis ran on the simulated device, whose speed says nothing about hardware." if simulated else ""
        yield title, markdown(map(cells, rows)) + note


def render(rows: Sequence[Row]) -> str:
    tables = dict.fromkeys(row["table"] for row in rows)
    sections = (each for table in tables for each in _sections(table, [row for row in rows if row["table"] == table]))
    return "\n\n".join(f"### {title}\n\n{body}" for title, body in sections)
