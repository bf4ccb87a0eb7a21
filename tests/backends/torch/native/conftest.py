import pytest


@pytest.fixture
def gpu(simulate):
    """The stand-in driver. It must have refused nothing by the end of the test."""
    from tests.backends.torch.native.stand_in import attach

    driver = attach()
    driver.finish()
    driver.panel.launches = driver.panel.refusals = 0
    yield driver
    assert driver.panel.refusals == 0
