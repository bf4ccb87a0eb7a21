"""The table in docs/coverage.md says what really happens."""

import importlib
import re

import pytest

from safeops._core import catalog
from tests.process import ROOT

WORDS = {True: "yes", False: "no", None: "-", "safe": "safe"}


@pytest.mark.current
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_the_coverage_table_is_true(request, mode):
    framework = request.config.getoption("framework")
    coverage = importlib.import_module(f"tests.backends.{framework}.coverage")
    rows = re.findall(r"^\| (`[^|]*`) \|(.*)\|$", (ROOT / "docs" / "coverage.md").read_text(), re.MULTILINE)
    column = 2 * catalog.FRAMEWORKS.index(framework) + coverage.MODES.index(mode)
    documented = {op: cells.split("|")[column].strip() for ops, cells in rows for op in re.findall(r"\w+", ops)}
    assert documented == {op: WORDS[coverage.guarded(op, mode)] for op in catalog.OPS}
