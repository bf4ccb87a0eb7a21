import mindspore as ms
import pytest

from safeops._backends.mindspore import internals
from safeops._core.runtime import checkpoints

# MindSpore's launch threads spin, which is very slow on a busy machine. They also keep a kernel's error in two places,
# and seem on rare occasions to raise it again in a later call. Tests in a process of their own keep the threads.
if hasattr(ms, "runtime"):
    ms.runtime.launch_blocking()
else:
    ms.set_context(pynative_synchronize=True)


@pytest.fixture(autouse=True)
def no_schedule_left_pending():
    yield
    checkpoints.take()


@pytest.fixture(params=["pynative", "graph"])
def mode(request):
    ms.set_context(mode=ms.GRAPH_MODE if request.param == "graph" else ms.PYNATIVE_MODE)
    yield request.param
    ms.set_context(mode=ms.PYNATIVE_MODE)


@pytest.fixture
def graph_mode():
    ms.set_context(mode=ms.GRAPH_MODE)
    yield
    ms.set_context(mode=ms.PYNATIVE_MODE)


@pytest.fixture
def called_ascend(monkeypatch):
    """safeops is told that the device is an Ascend. The kernels are still the CPU's."""
    monkeypatch.setattr(internals, "device_target", lambda: "Ascend")


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    """A compilation that fails leaves files behind."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def notices(caplog):
    """What safeops has said, so far, about code that it does not check."""
    return lambda: [message for message in caplog.messages if message.startswith("safeops: ")]
