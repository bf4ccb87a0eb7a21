"""In IPython, a pending fault is raised at the end of its cell."""

import json

import pytest

from tests.process import output_of, run_script

ENABLE = "import safeops; safeops.enable(mode='defer')"
SHELL = "from IPython.core.interactiveshell import InteractiveShell; shell = InteractiveShell.instance()"
LOSS = """
import asyncio, threading, numpy as np, safeops
loss = safeops.safe_loss(lambda labels: 0.0, labels="labels", num_classes=3)
def fault(label): loss(np.array([label]))
"""


def run_cells(folder, before, cells):
    """Each cell's error, as the label of a fault or the name of another error, and all that was shown."""
    script = f"""{before}
errors = [shell.run_cell(cell).error_in_exec for cell in {cells!r}]
import json; print(json.dumps([error and getattr(error, "value", type(error).__name__) for error in errors]))
"""
    shown = output_of(run_script(folder, script, IPYTHONDIR=str(folder)))
    return json.loads(shown.splitlines()[-1]), shown


@pytest.mark.parametrize(
    ("before", "first"),
    [(f"{ENABLE}; import sys; assert 'IPython' not in sys.modules; {SHELL}", ""), (SHELL, ENABLE)],
    ids=["safeops first", "the shell first"],
)
def test_the_cell_that_left_a_fault_fails_and_the_next_does_not(tmp_path, before, first):
    errors, shown = run_cells(tmp_path, before, [f"{first}{LOSS}fault(7); print('went on')", "safeops.check()"])
    assert errors == [7, None]
    assert shown.count("label 7") == 1 and shown.index("went on") < shown.index("label 7")
    assert f"at Cell In[1]:{(first + LOSS).count(chr(10)) - (not first)}" in shown


def test_a_cell_answers_for_the_tasks_and_threads_that_have_ended(tmp_path):
    background = """
ready, go = threading.Event(), threading.Event()
def work():
    fault(6); ready.set(); go.wait()
thread = threading.Thread(target=work, daemon=True); thread.start(); ready.wait()
"""
    cells = {
        ENABLE + LOSS: None,
        "await asyncio.sleep(0); fault(4)": 4,
        "fault(5); 1 / 0": "ZeroDivisionError",
        background: None,
        "go.set(); thread.join()": 6,
        "safeops.check()": None,
    }
    errors, shown = run_cells(tmp_path, SHELL, list(cells))
    assert errors == list(cells.values())
    assert "label 5" in shown


@pytest.mark.slow
def test_a_fault_in_skip_waits_past_its_cell_for_the_optimizer_step(tmp_path):
    cells = [
        "import safeops, torch; safeops.enable(mode='skip', max_skipped=1)\n"
        "table = torch.nn.Embedding(3, 2); optimizer = torch.optim.SGD(table.parameters(), 1.0)\n"
        "before = table.weight.clone()",
        "table(torch.tensor([1, 7])).sum().backward()",
        "optimizer.step(); assert torch.equal(table.weight, before)",
    ]
    assert run_cells(tmp_path, SHELL, cells)[0] == [None, None, None]
