import pytest


@pytest.fixture
def report(tmp_path):
    return tmp_path / "logs" / "events.jsonl"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "dumps"
