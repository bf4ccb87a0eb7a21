"""The table in docs/coverage.md says what really happens."""

import importlib
import re

import pytest

from safeops._core import catalog
from tests.process import ROOT

WORDS = {True: "yes", False: "no", None: "-", "safe": "safe"}
COLUMNS = [
    *(("torch", mode) for mode in ("eager", "graph", "compiled", "captured")),
    *((framework, mode) for framework in ("mindspore", "paddle") for mode in ("eager", "graph")),
]


def pytest_generate_tests(metafunc):
    config = metafunc.config
    modes = [mode for framework, mode in COLUMNS if framework == config.getoption("framework")]
    marks = {"compiled": pytest.mark.slow, "captured": pytest.mark.simulated}
    wanted = [mode for mode in modes if mode != "captured" or config.getoption("native")]
    metafunc.parametrize("mode", [pytest.param(mode, marks=marks.get(mode, ())) for mode in wanted])


@pytest.mark.current
def test_the_coverage_table_is_true(request, mode):
    framework = request.config.getoption("framework")
    coverage = importlib.import_module(f"tests.backends.{framework}.coverage")
    rows = re.findall(r"^\| (`[^|]*`) \|(.*)\|$", (ROOT / "docs" / "coverage.md").read_text(), re.MULTILINE)
    column = COLUMNS.index((framework, mode))
    documented = {op: cells.split("|")[column].strip() for ops, cells in rows for op in re.findall(r"\w+", ops)}
    assert documented == {op: WORDS[coverage.guarded(op, mode)] for op in catalog.OPS}
