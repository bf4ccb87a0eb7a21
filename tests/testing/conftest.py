import pytest


@pytest.fixture(autouse=True)
def npu(simulate):
    """The simulated device, with no defects."""
    return simulate()
