"""Names of files and patches reach the terminal as text, and never as its codes."""

import sys

import pytest

import safeops
from safeops._cli import list as listing
from safeops._cli import main
from tests.evidence.kit import PRELUDE
from tests.process import run_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it allows no such names")
NAME, SHOWN = "a\x1b[2J\x9b\u202ez", r"a\x1b[2j\x9b\u202ez"
PATCH = 'summary = "x"\nframework = "torch"\nops = ["nms"]\ndevices = ["npu\\u001b[2J"]\nremedy = "cpu"\n'


def is_inert(text):
    return SHOWN in text.lower() and text.replace("\n", "").isprintable()


@pytest.mark.parametrize("content", [None, "x", PATCH.replace("cpu", "host")])
def test_a_bad_patchs_name_is_escaped_in_its_error(tmp_path, content):
    path = tmp_path / f"{NAME}\n.toml"
    if content:
        path.write_text(content)
    with pytest.raises(safeops.ConfigError) as caught:
        safeops.enable(patches=path)
    assert is_inert(str(caught.value)) and "\n" not in str(caught.value)


def test_list_escapes_a_patchs_name_and_takes_it_back_in_either_form(tmp_path, monkeypatch, capsys):
    (tmp_path / f"{NAME}.toml").write_text(PATCH)
    monkeypatch.setenv("SAFEOPS_PATCHES", str(tmp_path))
    monkeypatch.setattr(listing, "_inspect", lambda name, policy: listing._Framework("not inspected"))
    assert main(["list"]) == 0
    assert all(map(is_inert, capsys.readouterr()))
    safeops.enable(disable=[NAME, SHOWN])


def test_a_wrong_call_escapes_the_words_that_it_quotes(capsys):
    assert main(["run", NAME]) == 2
    assert is_inert(capsys.readouterr().err)
    with pytest.raises(SystemExit):
        main(["explain", "first.log", NAME])
    assert is_inert(capsys.readouterr().err)


@pytest.mark.parametrize("setup", ["", "import logging; logging.basicConfig(format='%(pathname)s %(message)s')"])
def test_a_scripts_name_is_escaped_in_warnings_the_log_and_the_last_words(tmp_path, setup):
    script = tmp_path / f"{NAME}.py"
    script.write_text(f"{setup}{PRELUDE}suspect(); fault()")
    said = run_python(script, SAFEOPS_MODE="defer", SAFEOPS_REPORT=str(script / "report")).stderr
    assert all(part in said for part in ("cannot write its report", "still pending at exit", "safeops summary"))
    assert is_inert(said)
