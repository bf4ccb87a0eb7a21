"""Compiled code that a guarded process saves keeps its checks, and loads in any process that could import safeops."""

import pytest

from tests.process import output_of, run_script

SAVES = """
import safeops.auto, torch
from model import arguments, lookup
torch.compile(lookup, fullgraph=True).aot_compile((arguments, {})).save_compiled_function("lookup.bin")
"""
LOADS = """
import torch
from model import arguments
with open("lookup.bin", "rb") as file:
    lookup = torch.compiler.load_compiled_function(file)
print(lookup(*arguments).sum().item())
import safeops
safeops.enable()
try:
    lookup(arguments[0], arguments[1] + 2)
except safeops.BadIndexError as error:
    print(error.value)
"""


@pytest.mark.thorough
@pytest.mark.portable
def test_a_saved_function_runs_without_an_import_of_ours_and_checks_once_safeops_is_on(tmp_path):
    model = (
        "import torch\narguments = torch.ones(4, 2), torch.tensor([1, 2])\ndef lookup(table, ids): return table[ids]"
    )
    (tmp_path / "model.py").write_text(model)
    output_of(run_script(tmp_path, SAVES))
    assert output_of(run_script(tmp_path, LOADS)).split() == ["4.0", "4"]
