import pytest

from safeops.testing import _paddle


def pytest_collect_file(file_path, parent):
    """Paddle looks for devices only as it is imported, which the first test module does."""
    if parent.config.getoption("device") == "simulated":
        _paddle.simulate()


@pytest.fixture(autouse=True)
def views():
    """The simulated device turns these off, but tests on the CPU should meet Paddle as users do."""
    import paddle

    paddle.set_flags({"FLAGS_use_stride_kernel": True})
    yield
    paddle.set_flags({"FLAGS_use_stride_kernel": True})


@pytest.fixture
def simulate():
    """`_paddle.simulate`, with the device made current, and healthy again after the test."""
    import paddle

    paddle.set_device(_paddle.simulate().name)
    yield _paddle.simulate
    _paddle.simulate()
    paddle.set_device("cpu")


@pytest.fixture
def device(request):
    """Makes the device that `--device` names the current one, and gives its safeops name."""
    import paddle

    name = request.config.getoption("device")
    if name == "simulated":
        name = request.getfixturevalue("simulate")().name
    paddle.set_device(name.replace("cuda", "gpu"))
    yield name if name == "cpu" or ":" in name else f"{name}:0"
    paddle.set_device("cpu")


@pytest.fixture(params=["cpu", "device"])
def anywhere(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("device")


@pytest.fixture
def reads(monkeypatch):
    """Each read of a device tensor's values by safeops, which on hardware is a host sync."""
    import sys

    import paddle

    seen = []

    def counted(name, original):
        def method(tensor, *args, **kwargs):
            caller = sys._getframe(1).f_globals["__name__"]
            if caller.startswith(("safeops._core", "safeops._backends")) and not tensor.place.is_cpu_place():
                seen.append(name)
            return original(tensor, *args, **kwargs)

        return method

    for name in ("numpy", "item", "tolist", "cpu", "__bool__", "__int__", "__float__", "__index__", "__array__"):
        monkeypatch.setattr(paddle.Tensor, name, counted(name, getattr(paddle.Tensor, name)))
    return seen
