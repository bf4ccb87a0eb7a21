"""The table in docs/coverage.md says what really happens. With --write-coverage, the test fills it in."""

import importlib
import re

import pytest

from safeops._core import catalog
from tests.process import ROOT

PAGE = ROOT / "docs" / "coverage.md"
ROW = re.compile(r"^\| (`[^|]*`) \| (.*) \|\n", re.MULTILINE)
WORDS = {True: "yes", False: "no", None: "-", "safe": "safe"}
COLUMNS = [
    *(("torch", mode) for mode in ("eager", "graph", "compiled", "captured")),
    *((framework, mode) for framework in ("mindspore", "paddle") for mode in ("eager", "graph")),
]


def pytest_generate_tests(metafunc):
    if "mode" not in metafunc.fixturenames:
        return
    config = metafunc.config
    modes = [mode for framework, mode in COLUMNS if framework == config.getoption("framework")]
    marks = {"compiled": [pytest.mark.thorough, pytest.mark.portable], "captured": pytest.mark.simulated}
    wanted = [mode for mode in modes if mode != "captured" or config.getoption("native")]
    metafunc.parametrize("mode", [pytest.param(mode, marks=marks.get(mode, ())) for mode in wanted])


def cells_in(page):
    return {op: cells.split(" | ") for ops, cells in ROW.findall(page) for op in re.findall(r"\w+", ops)}


def with_column(page, column, found):
    """The page with one column of its table replaced. Ops whose cells are all alike share a row."""
    cells, rows, matches = cells_in(page), {}, list(ROW.finditer(page))
    for op in {**cells, **found}:
        row = cells.get(op, ["?"] * len(COLUMNS))
        row[column] = found[op]
        rows.setdefault(" | ".join(row), []).append(f"`{op}`")
    table = "".join(f"| {', '.join(ops)} | {row} |\n" for row, ops in rows.items())
    return page[: matches[0].start()] + table + page[matches[-1].end() :]


@pytest.mark.current
def test_the_coverage_table_is_true(request, mode):
    framework = request.config.getoption("framework")
    coverage = importlib.import_module(f"tests.backends.{framework}.coverage")
    column, found = COLUMNS.index((framework, mode)), {op: WORDS[coverage.guarded(op, mode)] for op in catalog.OPS}
    if request.config.getoption("write_coverage"):
        PAGE.write_text(with_column(PAGE.read_text(), column, found))
    assert {op: cells[column] for op, cells in cells_in(PAGE.read_text()).items()} == found


def test_writing_a_column_changes_nothing_else():
    page = PAGE.read_text()
    cells = cells_in(page)
    written = with_column(page, 1, {**{op: row[1] for op, row in cells.items()}, "take": "no", "new": "yes"})
    cells["take"][1] = "no"
    assert cells_in(written) == {**cells, "new": ["?", "yes", *"??????"]}
    assert ROW.sub("", written) == ROW.sub("", page)
