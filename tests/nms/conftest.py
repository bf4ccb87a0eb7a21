import pytest

from safeops import _nms
from safeops._core.catalog import FRAMEWORKS


def pytest_ignore_collect(collection_path, config):
    """Each framework's folder runs in its own environment; the tests that compile run once, beside torch."""
    framework, name = config.getoption("framework"), collection_path.name
    if name in FRAMEWORKS:
        return name != framework or None
    return (framework != "torch" and name in ("test_install.py", "test_kernel.py")) or None


@pytest.fixture(params=["C kernel", "NumPy"])
def each_path(request, monkeypatch):
    """Runs a test once with the C kernel and once without."""
    if request.param == "NumPy":
        monkeypatch.setattr(_nms, "_why_no_kernel", "switched off")
    assert _nms.implementation().startswith(request.param), "run `python setup.py build_ext --inplace`"
