"""Options and fixtures for the whole suite. Each framework is tested in an environment of its own."""

import contextlib
import gc
import importlib
import os

import pytest

import safeops
from safeops._core import catalog
from safeops._core.runtime import sync_points
from safeops._core.runtime.state import state
from safeops._pytest_plugin import simulate  # noqa: F401 - the fixture, which a checkout has no entry point for
from tests.process import ROOT

# What runs in every environment; the rest of the suite runs once, beside torch.
EVERYWHERE = ("core", "contract", "backends", "nms")
GC_THRESHOLD = 50_000


def pytest_addoption(parser):
    parser.addoption("--framework", default="torch", choices=catalog.FRAMEWORKS, help="the framework to test")
    parser.addoption(
        "--device",
        default="simulated",
        help="where device tests run: simulated, or a real device such as cuda, npu or cpu",
    )
    parser.addoption("--native", action="store_true", help="use torch's native checks, and not the portable ones")
    parser.addoption("--write-coverage", action="store_true", help="put what is found in docs/coverage.md")


def pytest_ignore_collect(collection_path, config):
    framework = config.getoption("framework")
    parts = collection_path.relative_to(config.rootpath).parts[1:]
    if parts[:3] == ("backends", "torch", "native"):
        return not config.getoption("native") or None
    if len(parts) > 1 and parts[0] == "backends" and parts[1] in catalog.FRAMEWORKS:
        return parts[1] != framework or None
    return (framework != "torch" and bool(parts) and parts[0] not in EVERYWHERE) or None


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        if config.getoption("native") and item.get_closest_marker("portable"):
            return True
        # A test that breaks its device on purpose needs the simulated one.
        needy = "simulate" in item.fixturenames or item.get_closest_marker("simulated")
        return needy and config.getoption("device") != "simulated"

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_sessionstart(session):
    for name in [name for name in os.environ if name.startswith("SAFEOPS_")]:
        del os.environ[name]
    native = session.config.getoption("native")
    os.environ.update(SAFEOPS_NATIVE="on" if native else "off", XDG_CACHE_HOME=str(ROOT / ".venvs" / "cache"))
    # Or each process that compiles would try out the C++ compiler, and start a pool of workers that import torch.
    os.environ.update(TORCHINDUCTOR_VEC_ISA_OK="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    os.environ["TESTS_GC_THRESHOLD"] = str(GC_THRESHOLD)  # for fewer-collections.pth
    if (session.config.getoption("framework"), session.config.getoption("device")) == ("torch", "simulated"):
        safeops.testing.simulate()  # autograd counts its devices once, at the first backward pass
        if native:
            load_the_kernel()


def load_the_kernel():
    """Its proof waits for the device, which a test that counts syncs must not see."""
    from tests.backends.torch.native.stand_in import RECORDS, attach

    attach()
    with safeops.guard():
        assert RECORDS.address("npu:0")
    safeops.disable()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # the imports make millions of objects and little garbage
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(GC_THRESHOLD)
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Hide what each file leaves, mostly imported libraries, from the collector and from `gc.get_objects`."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_safeops():
    yield
    safeops.disable()
    with contextlib.suppress(RuntimeError):  # the test may have killed its device
        sync_points.take(list(state.busy))  # the native records are outside Python
    state.reset()


@pytest.fixture
def device(request):
    """The torch device that `--device` names."""
    import torch

    name = request.config.getoption("device")
    if name == "simulated":
        request.getfixturevalue("simulate")
        name = "npu"
    elif name == "npu":
        importlib.import_module("torch_npu")
    return torch.empty(0, device=name).device


@pytest.fixture
def driver(request):
    """The contract suite's few operations, in the framework that `--framework` names."""
    if (
        request.config.getoption("framework") == "torch"
        and request.node.name == "test_bad_input_is_named_exactly[index]"
    ):
        request.applymarker(importlib.import_module("tests.backends.torch.reach").needs_dispatcher)
    return importlib.import_module(f"tests.contract.drivers.{request.config.getoption('framework')}")
