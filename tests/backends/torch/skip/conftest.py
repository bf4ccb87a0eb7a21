import warnings

import pytest

import safeops


@pytest.fixture(autouse=True)
def quiet_skips():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", safeops.SafeOpsWarning)
        yield
