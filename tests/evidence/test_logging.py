"""Events reach `logging` with rank and step, the console shows each once, and a run ends with a summary."""

import logging
import re
import warnings

import numpy as np
import pytest
import torch

import safeops
from safeops._core.evidence import ranks
from safeops._core.runtime.state import state
from tests.evidence.kit import PRELUDE, refuse, suspect
from tests.process import run_script


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ({}, 0),
        ({"RANK": "5", "SLURM_PROCID": "1"}, 5),
        ({"RANK_ID": "6"}, 6),
        ({"MS_NODE_ID": "7"}, 7),
        ({"PADDLE_TRAINER_ID": "2"}, 2),
        ({"OMPI_COMM_WORLD_RANK": "3", "SLURM_PROCID": "1"}, 3),
        ({"PMI_RANK": "4"}, 4),
        ({"RANK": "", "MS_NODE_ID": "scheduler", "SLURM_PROCID": "9"}, 9),
    ],
)
def test_the_rank_is_the_innermost_launchers(monkeypatch, variables, rank):
    monkeypatch.setattr("os.environ", variables)
    assert ranks.rank() == rank
    state.rank = 11
    assert ranks.rank() == 11


def test_each_fault_is_logged_with_its_own_rank_step_and_value(caplog):
    caplog.set_level(logging.INFO, "safeops")
    state.rank = 2
    for state.step in (10, 11):
        refuse(np.array([state.step]))
    assert [(r.name, r.levelname, r.rank, r.step, r.kind, r.op) for r in caplog.records] == [
        ("safeops", "ERROR", 2, 10, "fault", "safe_loss"),
        ("safeops", "INFO", 2, 11, "fault", "safe_loss"),
    ]
    assert caplog.messages[1].startswith("[rank 2, step 11] safe_loss: label 11 at labels[0]")


def test_a_remedy_that_was_asked_for_is_logged_once_whatever_its_call_sites(caplog, device):
    caplog.set_level(logging.DEBUG, "safeops")
    safeops.enable(fallback="nonzero")
    for _ in range(3):
        torch.ones(2, device=device).nonzero()
        torch.ones(3, device=device).nonzero()
    assert [(record.levelname, record.kind) for record in caplog.records] == [("INFO", "fallback")]


def test_a_record_factory_that_sets_a_rank_does_not_break_logging(caplog):
    usual = logging.getLogRecordFactory()

    def with_rank(*args, **kwargs):
        record = usual(*args, **kwargs)
        record.rank = 0
        return record

    logging.setLogRecordFactory(with_rank)
    try:
        refuse(np.array([3]))
    finally:
        logging.setLogRecordFactory(usual)
    assert "label 3" in caplog.text


def test_a_warning_that_the_log_shows_can_still_be_caught(capsys):
    handler, usual = logging.StreamHandler(), warnings.formatwarning
    logging.getLogger().addHandler(handler)
    try:
        with pytest.warns(safeops.SafeOpsWarning, match=r"(?s)nms: value NaN.*\[rank 0, step 0\]"):
            suspect()
    finally:
        logging.getLogger().removeHandler(handler)
    assert capsys.readouterr().err.count("nms: value NaN") == 1
    assert warnings.formatwarning is usual


@pytest.mark.parametrize(
    "setup",
    [
        "pass",
        "logging.basicConfig()",
        "logging.basicConfig(level=logging.INFO, stream=sys.stdout)",
        "logging.basicConfig(level=logging.ERROR)",
        "logging.basicConfig(); logging.captureWarnings(True)",
        "logging.basicConfig(); warnings.simplefilter('ignore')",
        "logging.basicConfig(filename='run.log')",
    ],
)
def test_the_console_shows_a_suspect_once_and_one_summary(tmp_path, setup):
    script = f"import logging, sys, warnings\n{setup}{PRELUDE}suspect(); suspect()"
    process = run_script(tmp_path, script, RANK="4")
    shown = process.stdout + process.stderr
    assert (shown.count("nms: value NaN"), shown.count("safeops summary")) == (1, 1), shown
    assert "py.warnings" not in shown
    assert "[rank 4, step 0]" in shown
    if "run.log" in setup:
        logged = (tmp_path / "run.log").read_text()
        assert (logged.count("nms: value NaN"), logged.count("safeops summary")) == (1, 1)


def test_the_summary_says_what_where_how_often_and_which_setting(tmp_path):
    process = run_script(tmp_path, f"{PRELUDE}for _ in range(1200): suspect()\nfault()", RANK="1")
    assert process.returncode == 0
    assert process.stderr.splitlines()[-3:] == [
        "safeops summary (rank 1, step 0): 1,201 events",
        "  fault    safe_loss  1 time       at train.py:11",
        "  suspect  nms        1,200 times  at train.py:16  to change: SAFEOPS_DISABLE=nms",
    ]


def test_the_summary_stays_short_with_hundreds_of_call_sites(tmp_path):
    script = """
        import safeops.auto
        from safeops._core import catalog
        from safeops._core.evidence import events
        from safeops._core.runtime import location
        for op in list(catalog.OPS)[:30]:
            for number in [*range(1, 21), 7]:
                line = location.Line("model.py", number)
                events.record("fallback", op, line, lambda: "moved", setting="SAFEOPS_FALLBACK", asked=True)
        events.record("fault", "take", line, lambda: "refused", setting="SAFEOPS_MODE")
    """
    lines = run_script(tmp_path, script).stderr.splitlines()
    assert len(lines) == 12
    assert lines[0].endswith("631 events") and lines[1].split()[:2] == ["fault", "take"]
    assert re.search(r"21 times +at model.py:7 and 19 other lines", lines[2])
    assert lines[-1].startswith("  and 441 other events")


def test_a_fault_found_at_exit_is_in_the_summary_and_the_report(tmp_path):
    script = f"{PRELUDE}loss(np.array([5]))"
    process = run_script(tmp_path, script, SAFEOPS_MODE="defer", SAFEOPS_REPORT="events.jsonl")
    assert process.returncode == 1
    assert process.stderr.index("still pending at exit") < process.stderr.index("safeops summary")
    assert '"value": 5' in (tmp_path / "events.jsonl").read_text()


def test_turning_the_logger_down_silences_the_summary(tmp_path):
    script = f"import logging; logging.getLogger('safeops').setLevel('ERROR'){PRELUDE}fault()"
    assert run_script(tmp_path, script).stderr == ""


def test_a_clean_run_prints_and_writes_nothing(tmp_path):
    script = "import sys, safeops.auto\nassert not {'numpy', 'json', 'zipfile'} & (set(sys.modules) - before)"
    script = f"import sys, wrapt; before = set(sys.modules) - {{'numpy'}}\n{script}{PRELUDE}loss(np.array([1]))"
    process = run_script(tmp_path, script, SAFEOPS_REPORT="events.jsonl", SAFEOPS_DUMP="dumps")
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]
