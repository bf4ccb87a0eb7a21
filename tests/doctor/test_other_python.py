"""`doctor --python`, against real interpreters that are too old for safeops."""

import json
import re
import subprocess

import pytest

from safeops._cli import main
from safeops._doctor.child import run_python
from safeops._doctor.installation import interpreter
from tests.doctor import stand_ins
from tests.process import ROOT, output_of

# As much of Paddle as doctor calls, standing in for a wheel that only an old Python can install.
PADDLE = """\
import sys, types
__version__ = "2.3.2+py%d%d" % sys.version_info[:2]
is_compiled_with_cuda = CPUPlace = bool
class to_tensor:
    def __init__(self, values, place=None): pass
    def __add__(self, other): return self
    def numpy(self): pass
"""


@pytest.fixture(scope="module", params=["3.7", "3.8"])
def old_python(request):
    found = subprocess.run([ROOT / ".ci" / "find-python", request.param], cwd=ROOT, capture_output=True, text=True)
    return request.param, output_of(found).strip()


@pytest.fixture
def environment(old_python, tmp_path, monkeypatch):
    """An empty virtual environment's version, interpreter and site-packages."""
    version, base = old_python
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([base, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    return version, tmp_path / "env/bin/python", tmp_path / f"env/lib/python{version}/site-packages"


def doctor(capsys, python):
    status = main(["doctor", "--json", "--python", str(python)])
    report = json.loads(capsys.readouterr().out)
    assert (report["format"], report["ok"]) == (1, status == 0)
    return status, "\n".join(f"{row['level']} {row['check']}: {row['found']}" for row in report["findings"])


def test_its_own_packages_are_checked_and_none_of_ours(environment, capsys, tmp_path, monkeypatch):
    version, python, site = environment
    (site / "paddle").mkdir()
    (site / "paddle" / "__init__.py").write_text(PADDLE)
    (site / "numpy.py").write_text("def ones(*arguments): pass")
    (site / "mindspore").mkdir()  # left by an uninstall
    (tmp_path / "torch.py").touch()  # in the current folder, and not installed
    monkeypatch.chdir(tmp_path)
    requires = ["numpy<1.20; python_version < '3.9'", "numpy>=1.21; python_version >= '3.9'"]
    stand_ins.wheel(site, "paddlepaddle", "2.3.2", requires=requires)
    stand_ins.wheel(site, "numpy", "1.21.6")
    status, findings = doctor(capsys, python)
    assert status == 0
    assert f"warning python: safeops does not install in Python {version}." in findings
    assert f"info paddle: paddle 2.3.2+py{version.replace('.', '')} imports and computes" in findings
    assert "warning numpy: NumPy 1.21.6 does not fit paddlepaddle 2.3.2" in findings
    assert "torch:" not in findings and "mindspore:" not in findings


def test_a_framework_that_dies_there_on_a_truncated_library_is_an_error(environment, capsys):
    _, python, site = environment
    library = stand_ins.truncated_cudnn(site / "paddle" / "libcudnn.so.7")
    (site / "paddle" / "__init__.py").write_text(f"import ctypes; ctypes.CDLL({str(library)!r})")
    stand_ins.wheel(site, "paddlepaddle-gpu", "2.3.2", files=[library])
    status, findings = doctor(capsys, python)
    assert status == 1
    assert "error paddle: importing paddle was killed by SIGBUS" in findings
    assert "error wheels: libcudnn.so.7 is truncated" in findings


def test_the_folder_that_holds_safeops_is_kept_from_it(environment):
    outcome = run_python("report(path=sys.path)", timeout=60, python=str(environment[1]))
    assert str(ROOT) not in outcome.records[0]["path"]


def test_what_is_no_python_is_a_wrong_call(tmp_path, capsys):
    stand_ins.tool(tmp_path / "broken", r"printf 'no \033[2Jlibpython' >&2; exit 127")
    (tmp_path / "text").write_text("not a program")
    (tmp_path / "text").chmod(0o755)
    problems = {"absent": "no such program", "": "no such program", "text": "cannot run", "broken": "no libpython"}
    for name, problem in problems.items():
        assert main(["doctor", "--json", "--python", str(tmp_path / name)]) == 2
        output, error = capsys.readouterr()
        assert output == "" and problem in error


def test_the_oldest_python_is_the_one_that_the_package_declares():
    declared = re.search(r'requires-python = ">=(\d+)\.(\d+)"', (ROOT / "pyproject.toml").read_text())
    assert tuple(map(int, declared.groups())) == interpreter.OLDEST_FOR_SAFEOPS
