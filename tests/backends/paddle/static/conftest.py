import pytest


@pytest.fixture(autouse=True)
def small_graphs(monkeypatch):
    """Otherwise the bytecode compiler runs a small graph eagerly."""
    monkeypatch.setenv("MIN_GRAPH_SIZE", "0")
