"""`where` is a line that the user can edit, and their tracebacks show none of our frames."""

import os
import sys
import sysconfig
import tempfile

import numpy as np
import pytest

import safeops
from tests.process import output_of, run_python

SCRIPTS, TEMPORARY = sysconfig.get_path("scripts"), tempfile.gettempdir()
loss = safeops.safe_loss(lambda labels: 0.0, labels="labels", num_classes=2)


def where_through(file):
    """The refused call is made by code that claims to be in `file`, which this module calls."""
    with pytest.raises(safeops.BadIndexError) as caught:
        exec(compile("loss(labels)", file, "exec"), {"loss": loss, "labels": np.array([2])})
    return caught.value.where


@pytest.mark.parametrize(
    "file",
    [
        os.path.join(SCRIPTS, "yolo.exe", "__main__.py") if os.name == "nt" else os.path.join(SCRIPTS, "yolo"),
        os.path.join(TEMPORARY, "torch_geometric.nn.conv.gcn_conv_GCNConv_propagate_x1_y2z3a.py"),
        os.path.join(TEMPORARY, "__main___MyConv_edge_updater_0a1b2c3d.py"),
    ],
    ids=["a launcher", "PyG's layer", "the user's PyG layer"],
)
def test_a_file_that_a_program_wrote_is_passed_over(file):
    assert "test_location.py:" in where_through(file)


@pytest.mark.parametrize(
    "file",
    [os.path.join(TEMPORARY, *parts) for parts in (["train.py"], ["train_baseline.py"], ["project", "bin", "train"])],
)
def test_a_users_script_counts_wherever_it_lives(file):
    assert where_through(file).endswith(f"{os.path.basename(file)}:1")


FAILING = """\
import numpy, safeops

@safeops.safe_loss(labels="labels", num_classes=2)
def loss(labels):
    return 1 / len(labels)

def test_refused():
    loss(numpy.array([2]))

def test_other_error():
    loss(numpy.array([], int))
"""


def test_pytest_shows_our_frames_only_for_errors_that_are_not_ours(tmp_path):
    (tmp_path / "test_it.py").write_text(FAILING)
    shown = run_python("-m", "pytest", "--tb=short", "--show-capture=no", cwd=tmp_path).stdout.replace("\\", "/")
    refused, other = shown.split("_ test_refused _")[1].split("_ test_other_error _")
    assert "BadIndexError" in refused and "test_it.py:8" in refused
    assert "safeops/_" not in refused
    assert "safeops/_" in other


def test_ipython_names_the_cell_and_hides_our_frames(tmp_path):
    pytest.importorskip("IPython")
    session = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(colors="nocolor")
for cell in ({FAILING!r}, "test_refused()"):
    shell.run_cell(cell, store_history=True)
"""
    paths = os.pathsep.join(sys.path)
    shown = output_of(run_python("-c", session, cwd=tmp_path, IPYTHONDIR=str(tmp_path), PYTHONPATH=paths))
    assert "at Cell In[1]:8" in shown
    assert "skipping hidden" in shown
    assert shown.replace("\\", "/").count("safeops/_") <= 1  # IPython always shows the frame that raised
