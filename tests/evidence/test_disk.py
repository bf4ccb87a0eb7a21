"""A full disk or an unwritable path warns once and never stops training."""

import sys
import warnings

import numpy as np
import pytest

import safeops
from tests.evidence.kit import PRELUDE, lines_of, refuse
from tests.process import output_of, run_script


@pytest.mark.parametrize("setting", ["report", "dump"])
@pytest.mark.parametrize("name", ["file/inside", "nul\0byte"])
def test_an_unwritable_path_warns_once_and_the_error_is_raised_as_usual(tmp_path, setting, name):
    (tmp_path / "file").touch()
    with pytest.warns(safeops.SafeOpsWarning, match=f"cannot .* {setting} .* The run goes on") as warned:
        errors = [refuse(np.array([3]), **{setting: tmp_path / name}) for _ in range(3)]
    assert [warning.category for warning in warned].count(safeops.SafeOpsWarning) == 1
    assert all(error.value == 3 and "saved" not in str(error) for error in errors)


def test_it_does_not_raise_even_where_warnings_are_errors(tmp_path, capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error", safeops.SafeOpsWarning)
        assert refuse(np.array([3]), report=tmp_path).value == 3
    assert "cannot write its report" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="the disk is filled with a POSIX resource limit")
def test_a_full_disk_leaves_no_partial_file_or_line_and_writing_resumes_when_there_is_room(tmp_path, report, folder):
    script = f"""{PRELUDE}
import resource
_, most = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (700, most))
for label in range(3, 9):
    fault(label)
resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
fault(9)
print("finished")
"""
    process = run_script(tmp_path, script, SAFEOPS_REPORT=str(report), SAFEOPS_DUMP=str(folder))
    assert output_of(process) == "finished\n"
    assert (process.stderr.count("cannot write its report"), process.stderr.count("cannot save a dump")) == (1, 1)
    assert [(line["value"], line["count"]) for line in lines_of(report)] == [(3, 1), (9, 7)]
    assert [path.name for path in folder.iterdir()] == ["dump-01.npz"]


def test_a_closed_standard_error_does_not_fail_the_run(tmp_path):
    process = run_script(tmp_path, f"{PRELUDE}import sys; fault(); sys.stderr.close(); print('finished')")
    assert (output_of(process), process.stderr) == ("finished\n", "")
