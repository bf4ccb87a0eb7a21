"""`safeops demo` shows real runs, and fails if they misbehave."""

import re
import shutil

import pytest

from tests.process import ROOT, output_of, run_python


def test_the_demo_shows_the_fault_the_cure_and_the_bad_label_in_one_screenful(tmp_path):
    settings = {"SAFEOPS_DISABLE": "index_put", "SAFEOPS_REPORT": str(tmp_path / "report.jsonl")}
    output = output_of(run_python("-m", "safeops", "demo", cwd=tmp_path, **settings))
    _, opaque, cured, named = re.split(r"^\d\. ", output, flags=re.MULTILINE)

    assert "error code:507018" in opaque
    assert "loss.item()" in opaque
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", cured)]
    assert losses[-1] < losses[0] / 5
    assert int(re.search(r"finished: (\d+) of 16", cured)[1]) >= 12
    assert re.search(r"BadIndexError: index_put: index 3 at \S*\[\d+\].* \[-3, 3\)", named)
    assert "from dataset[37]" in named
    script = (ROOT / "safeops/_demo/train.py").read_text().splitlines()
    assert script[int(re.search(r"at train\.py:(\d+)", named)[1]) - 1].strip() == "wanted[rows, classes] = 1.0"

    assert len(output.splitlines()) <= 32
    assert list(tmp_path.iterdir()) == []  # the user's settings were ignored


DIES = "if os.environ.get('SAFEOPS_MODE') == 'off': sys.exit('error code:507018')"


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("print('loss 4.0 loss 0.1')", "Expected: Without safeops"),
        (f"{DIES}\nprint('loss 4.0 loss 3.9')", "Expected: With safeops"),
        (f"{DIES}\nprint('loss 4.0 loss 0.1')", "Expected: A bad label"),
    ],
    ids=["no fault", "no learning", "no refusal"],
)
def test_the_demo_fails_when_a_run_misbehaves(tmp_path, script, complaint):
    shutil.copytree(ROOT / "safeops", tmp_path / "safeops")
    shutil.copytree(ROOT / "patches", tmp_path / "patches")
    (tmp_path / "safeops/_demo/train.py").write_text(f"import os, sys\n{script}")
    process = run_python("-m", "safeops", "demo", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert process.returncode == 1
    assert complaint in process.stdout


def test_without_torch_the_demo_asks_for_the_extra():
    source = "import sys; sys.modules['torch'] = None; from safeops._cli import main; sys.exit(main(['demo']))"
    process = run_python("-c", source)
    assert process.returncode == 1
    assert "needs the `torch` extra" in process.stdout
    assert process.stderr == ""
