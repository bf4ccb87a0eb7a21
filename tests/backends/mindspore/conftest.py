import gc

import mindspore as ms
import pytest

from safeops._backends.mindspore import internals
from safeops._core.runtime import sync_points

# MindSpore's launch threads spin, which is very slow on a busy machine. They also keep a kernel's error in two places,
# and seem on rare occasions to raise it again in a later call. Tests in a process of their own keep the threads.
internals.block_on_launches()


@pytest.fixture(scope="session", autouse=True)
def no_layer_left_at_exit():
    """2.10 keeps compiled functions in a cache, with their layers. One that is freed at exit prints an error."""
    yield
    for cache in filter(None, [internals.find("graph.api:_get_func_args_info_cached")]):
        cache.cache_clear()
    gc.collect()


@pytest.fixture(autouse=True)
def no_schedule_left_pending():
    yield
    sync_points.take()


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


@pytest.fixture
def kernels():
    """The kernels in a Cell's latest graph, or those that take or give a type, or those that are pinned to the CPU."""
    free = ("MakeTuple", "TupleGetItem", "Depend", "Load", "UpdateState", "Reshape", "StopGradient")

    def of(cell, *, on=None, pinned=False):
        (phase,) = [phase for phase in cell.compile_cache if phase.endswith(f".{cell.arguments_key}")]
        executor = internals.require("graph.api:_cell_graph_executor", "common.api:_cell_graph_executor")
        graph, (_, int64) = internals.described_graph(executor, phase)
        types = {given.name: given.type for given in graph.parameters}
        types.update((node.name, node.output_type) for node in graph.node)
        wide = {name for name, kind in types.items() if kind.tensor_type.elem_type == int64}
        return [
            node.op_type
            for node in graph.node
            if node.op_type not in free
            if on is None or wide & {node.name, *(given.name for given in node.input)}
            if not pinned
            or (any(each.name == "primitive_target" for each in node.attribute) and "Gradients" not in node.scope)
        ]

    return of
