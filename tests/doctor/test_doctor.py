"""The command as a whole, against the frameworks that are really installed."""

import json

import pytest

from safeops._cli import doctor, main
from safeops._doctor import installation
from safeops._doctor.installation import frameworks, nvidia
from safeops._doctor.installation.finding import error, note
from safeops._doctor.installation.interpreter import Interpreter
from tests.doctor import stand_ins
from tests.doctor.stand_ins import problems
from tests.process import output_of, run_python


def test_a_healthy_machine_passes_and_doctor_itself_imports_no_framework(tmp_path):
    (tmp_path / "torch").mkdir()  # a source checkout in the current folder is not what is installed
    (tmp_path / "torch" / "__init__.py").write_text("raise ImportError")
    code = (
        "import sys; del sys.path[0]; from safeops._cli import main; status = main(['doctor', '--json']); "
        "assert not {'torch', 'mindspore', 'paddle', 'numpy'} & set(sys.modules); sys.exit(status)"
    )
    report = json.loads(output_of(run_python("-c", code, cwd=tmp_path)))
    assert report["ok"] is True
    assert "imports and computes" in report["findings"][0]["found"]
    assert [finding for finding in report["findings"] if finding["check"] == "wheels"] == []


def test_a_truncated_cudnn_fails_the_check_whatever_the_build(tmp_path):
    file = stand_ins.truncated_cudnn(tmp_path / "libcudnn.so.7")
    process = run_python("-m", "safeops", "doctor", LD_LIBRARY_PATH=str(tmp_path))
    output = " ".join(process.stdout.split())
    assert (process.returncode, process.stderr) == (1, "")
    assert "libcudnn.so.7 is truncated" in output
    assert f"was killed by SIGBUS where: {file} expected: a version number fix: " in output
    assert "Found 2 errors" in output


def test_a_framework_that_dies_on_import_is_a_finding(tmp_path, monkeypatch):
    # torch's own libraries need libgcc_s, so the real import maps this truncated one.
    stand_ins.truncated_cudnn(tmp_path / "libgcc_s.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    (problem,) = problems(frameworks.check(frameworks.start("torch", "site", Interpreter())))
    assert problem.startswith("error: importing torch was killed by SIGBUS")


def test_a_numpy_that_torch_cannot_use_is_a_finding(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise ModuleNotFoundError('no NumPy for this Python', name='numpy')")
    monkeypatch.syspath_prepend(tmp_path)
    problem, *_ = problems(frameworks.check(frameworks.start("torch", "site", Interpreter())))
    assert problem.startswith("error: computing with a NumPy array in torch failed with ModuleNotFoundError")


@pytest.mark.parametrize(
    ("versions", "fix"),
    [
        ({"torch": "2.14.1+cu130", "torchvision": "0.29.1", "numpy": "2.4.6"}, None),
        ({"torch": "1.11.0", "torchvision": "0.12.0", "numpy": "1.26.4"}, None),
        ({"torch": "3.0.0", "torchvision": "1.0.0"}, None),
        ({"torch": "2.1.0", "torchvision": "0.19.0"}, '"torchvision==0.16.*"'),
        ({"torch": "2.1.0", "numpy": "2.0.0rc1"}, '"numpy<2"'),
        ({"mindspore": "2.10.0", "numpy": "2.4.6"}, '"numpy<2"'),
    ],
)
def test_torchvision_and_numpy_must_fit_the_framework(tmp_path, versions, fix):
    installed = {name: stand_ins.wheel(tmp_path, name, version) for name, version in versions.items()}
    found = problems(frameworks.check_versions([], installed, Interpreter()))
    assert len(found) == (fix is not None)
    assert all(problem.startswith("warning") and fix in problem for problem in found)


def test_a_wheels_own_numpy_requirement_counts(tmp_path):
    requires = ["numpy>=1.21", "numpy<1; extra == 'old'", "broken (>=1.*x"]
    installed = {
        "paddlepaddle": stand_ins.wheel(tmp_path, "paddlepaddle", "3.3.1", requires=requires),
        "numpy": stand_ins.wheel(tmp_path, "numpy", "1.19.5"),
    }
    (problem,) = problems(frameworks.check_versions([], installed, Interpreter()))
    assert problem.endswith('pip install "numpy>=1.21"')


def test_a_check_that_breaks_does_not_hide_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(frameworks, "present", lambda python: {})
    monkeypatch.setattr(nvidia, "check", lambda builds: 1 / 0)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "absent"))
    found = problems(installation.examine(Interpreter()))
    assert found[0].startswith("warning: this check stopped early: ZeroDivisionError")
    assert "should hold CANN does not exist" in found[-1]


def test_the_json_format_is_version_1_and_text_is_safe_for_a_terminal(monkeypatch, capsys):
    findings = [note("torch", "fine"), error("cudnn", "bad", where="a\x1b[2J\x07b", expected="good", fix="mend")]
    monkeypatch.setattr(doctor, "examine", lambda python: findings)
    assert main(["doctor", "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == {
        "format": 1,
        "ok": False,
        "findings": [
            {"level": "info", "check": "torch", "found": "fine", "where": None, "expected": None, "fix": None},
            {
                "level": "error",
                "check": "cudnn",
                "found": "bad",
                "where": "a\x1b[2J\x07b",
                "expected": "good",
                "fix": "mend",
            },
        ],
    }
    assert main(["doctor"]) == 1
    assert "where:    a\\x07b\n" in capsys.readouterr().out
