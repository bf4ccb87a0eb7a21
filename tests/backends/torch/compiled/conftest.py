import pytest
import torch

from tests.backends.torch.inductor import allow_simulated_device


@pytest.fixture(autouse=True)
def fresh_compiler(request):
    if request.config.getoption("device") == "simulated":
        allow_simulated_device()
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    yield
    torch._dynamo.utils.counters.clear()


@pytest.fixture
def said(caplog):
    """Returns what safeops has logged so far."""
    return lambda: [record.getMessage() for record in caplog.records if record.name == "safeops"]
