"""Options and fixtures for the whole suite. Each framework is tested in an environment of its own."""

import importlib
import os

import pytest

import safeops
from safeops._core import catalog
from safeops._core.runtime.state import state

# What runs in every environment; the rest of the suite runs once, beside torch.
EVERYWHERE = ("core", "contract", "backends", "nms")


def pytest_addoption(parser):
    parser.addoption("--framework", default="torch", choices=catalog.FRAMEWORKS, help="the framework to test")
    parser.addoption(
        "--device",
        default="simulated",
        help="where device tests run: simulated, or a real device such as cuda, npu or cpu",
    )


def pytest_ignore_collect(collection_path, config):
    framework = config.getoption("framework")
    parts = collection_path.relative_to(config.rootpath).parts[1:]
    if len(parts) > 1 and parts[0] == "backends" and parts[1] in catalog.FRAMEWORKS:
        return parts[1] != framework or None
    return (framework != "torch" and bool(parts) and parts[0] not in EVERYWHERE) or None


def pytest_collection_modifyitems(config, items):
    """A test that breaks its device on purpose needs the simulated one."""
    if config.getoption("device") != "simulated":
        needy = [item for item in items if "simulate" in item.fixturenames or item.get_closest_marker("simulated")]
        config.hook.pytest_deselected(items=needy)
        items[:] = [item for item in items if item not in needy]


def pytest_sessionstart(session):
    for name in [name for name in os.environ if name.startswith("SAFEOPS_")]:
        del os.environ[name]
    if (session.config.getoption("framework"), session.config.getoption("device")) == ("torch", "simulated"):
        safeops.testing.simulate()  # autograd counts its devices once, at the first backward pass


@pytest.fixture(autouse=True)
def fresh_safeops():
    yield
    safeops.disable()
    state.reset()


@pytest.fixture
def simulate():
    """`safeops.testing.simulate`, with the device healthy again after the test."""
    safeops.testing.simulate().reset()
    yield safeops.testing.simulate
    safeops.testing.simulate().reset()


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
