"""`safeops demo` fails if its runs misbehave. `test_install` has the demo that succeeds."""

import shutil

import pytest

from tests.process import ROOT, run_python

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
