import pytest

from safeops.testing import simulate


@pytest.fixture(autouse=True)
def npu():
    """The simulated device, whatever `--device` says: these tests are about the simulator."""
    yield simulate()
    simulate()
