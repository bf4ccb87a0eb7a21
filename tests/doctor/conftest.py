import pytest

from safeops._cli import main


@pytest.fixture
def explain(tmp_path, capsys):
    """Returns the exit status and the output, on one line."""

    def explain(log):
        if isinstance(log, str):
            (tmp_path / "job.log").write_text(log, encoding="utf-8")
            log = tmp_path / "job.log"
        status = main(["explain", str(log)])
        return status, " ".join("".join(capsys.readouterr()).split())

    return explain
