import os
import time

import pytest

from safeops._doctor.child import Outcome, run_program, run_python


def test_records_and_arguments_arrive_apart_from_printed_noise():
    code = "import sys; print('{', end=''); report(words=sys.argv[1:]); sys.exit('no')"
    outcome = run_python(code, "a b", "昇腾", timeout=60)
    assert outcome.records == ({"words": ["a b", "昇腾"]},)
    assert (outcome.stdout, outcome.stderr.strip()) == ("{", "no")
    assert (outcome.ok, outcome.signal, outcome.ending) == (False, None, "exited with status 1")


def test_a_death_by_signal_is_a_result_that_keeps_earlier_records():
    outcome = run_python("import ctypes; report(step=1); ctypes.string_at(0); report(step=2)", timeout=60)
    assert outcome.records == ({"step": 1},)
    assert (outcome.signal, outcome.ending) == ("SIGSEGV", "was killed by SIGSEGV")


def test_a_record_is_passed_on_while_the_child_still_runs(tmp_path):
    code = "import os, time; report(step=1)\nwhile not os.path.exists(sys.argv[1]): time.sleep(0.01)\nreport(step=2)"
    outcome = run_python(code, str(tmp_path / "go"), timeout=60, on_record=lambda _: (tmp_path / "go").touch())
    assert outcome.ok and outcome.records == ({"step": 1}, {"step": 2})


def test_a_windows_crash_counts_as_a_signal():
    assert Outcome(0xC0000005, False, "", "").ending == "was killed by an access violation"


def test_a_child_that_ignores_sigterm_is_killed_with_its_workers(tmp_path):
    beat = tmp_path / "beat"
    script = f"trap '' TERM; (while true; do echo >> '{beat}'; sleep 0.02; done) & wait"
    outcome = run_program(["sh", "-c", script], timeout=0.5)
    assert (outcome.timed_out, outcome.ok, outcome.signal) == (True, False, None)
    time.sleep(0.1)
    size = beat.stat().st_size
    time.sleep(0.2)
    assert beat.stat().st_size == size


def test_children_inherit_no_safeops_setting_unless_given_one(monkeypatch):
    monkeypatch.setenv("SAFEOPS_MODE", "debug")
    monkeypatch.setenv("SAFEOPS_FALLBACK", "nms")
    code = "import os; report(**{k: v for k, v in os.environ.items() if k.startswith('SAFEOPS_')})"
    assert run_python(code, timeout=60).records == ({"SAFEOPS_MODE": "off"},)
    guarded = run_python(code, timeout=60, variables={"SAFEOPS_MODE": "raise"})
    assert guarded.records == ({"SAFEOPS_MODE": "raise"},)


def test_a_child_can_import_safeops_from_any_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert run_python("import safeops", timeout=60).ok


def test_only_the_end_of_a_flood_of_output_is_kept():
    outcome = run_python("print('x' * 5_000_000 + 'end', end='')", timeout=60)
    assert outcome.stdout.endswith("xend")
    assert len(outcome.stdout) == 1 << 20


def test_a_missing_program_is_an_oserror(tmp_path):
    with pytest.raises(OSError):
        run_program([os.fspath(tmp_path / "absent")], timeout=1)
