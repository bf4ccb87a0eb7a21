import pytest

from safeops._core.events import progress


@pytest.fixture(autouse=True)
def fresh_progress():
    progress.step, progress.rank = 0, None
    yield
    progress.step, progress.rank = 0, None


@pytest.fixture
def report(tmp_path):
    return tmp_path / "logs" / "events.jsonl"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "dumps"
