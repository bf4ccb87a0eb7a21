import pytest

from safeops import _nms


@pytest.fixture(params=["C kernel", "NumPy"])
def each_path(request, monkeypatch):
    """Runs a test once with the C kernel and once without."""
    if request.param == "NumPy":
        monkeypatch.setattr(_nms, "_why_no_kernel", "switched off")
    assert _nms.implementation().startswith(request.param), "run `python setup.py build_ext --inplace`"
