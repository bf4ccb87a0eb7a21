"""The troubleshooting page says what `explain` says."""

import re

import pytest

from safeops._cli import main
from tests.doctor.answers import CRASHES, first_step, row
from tests.process import ROOT

PAGE = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def table(heading):
    """One item for each text in the first column: that text, and the row's other cells."""
    lines = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)[1].splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines]
    return [(text, *cells) for texts, *cells in rows for text in quoted(texts)]


@pytest.mark.parametrize(("text", "ops"), [cells[:2] for cells in table("Assertion")])
def test_an_assert_has_the_ops_that_the_page_gives(explain, text, ops):
    assert set(quoted(ops)) <= set(quoted(row(explain(text)[1], "Op")))


@pytest.mark.parametrize(("text", "step"), [cells[::2] for cells in table("Text")])
def test_a_fault_has_the_first_step_that_the_page_gives(explain, text, step):
    assert step.replace("`", "") in first_step(explain(text)[1]).replace("`", "")


@pytest.mark.parametrize(("heading", "section"), re.findall(r"^### (.*)\n([^#]*)", PAGE, re.MULTILINE))
def test_a_known_failure_has_the_commands_and_settings_that_the_page_gives(explain, heading, section):
    steps = explain("\n".join(quoted(heading)))[1].partition("Next 1.")[2]
    commands = [words for words in quoted(section) if words.lower().startswith("safe")]
    assert commands
    assert [command for command in commands if command not in steps] == []


def test_the_sample_is_real_output(capsys):
    main(["explain", str(CRASHES / "written_ascend_gather_v3_with_code.log")])
    shown = re.search(r"```text\n.*\n((?:.*\n)+?)```", PAGE)[1]
    assert set(shown.splitlines()) <= set(capsys.readouterr().out.splitlines())
