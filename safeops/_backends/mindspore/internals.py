"""Every private name of MindSpore's that the backend touches, found by probing. Tried on 2.0 and 2.10."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mindspore as ms
from mindspore.communication import GlobalComm

RELEASE = tuple(int(part) for part in ms.__version__.split(".")[:2])
GRADIENT_FORWARD = "_pynative_forward_run"
"""The function under which `grad` and `value_and_grad` run an eager forward pass."""
_CACHE_VARIABLE = "MS_COMPILER_CACHE_ENABLE"
SERVING = "_predict"
"""A Cell's method, since 2.3, that runs the graph of a serving phase without asking the compiler for it."""


def find(*paths: str) -> Any:
    """The first of these `module:name` paths that exists. `import mindspore` has loaded every one that does."""
    for path in paths:
        module, _, name = path.partition(":")
        namespace = getattr(sys.modules.get(f"mindspore.{module}"), "__dict__", {})
        if name in namespace:
            return namespace[name]
    return None


def require(*paths: str) -> Any:
    found = find(*paths)
    if found is None:
        raise AttributeError(f"mindspore.{paths[0].replace(':', '.')} has moved")
    return found


def parser() -> Any:
    return require("graph._parse.parser:Parser", "_extends.parse.parser:Parser")


def function_executor() -> Any:
    return require("graph.api:_JitExecutor", "common.api:_JitExecutor", "common.api:_MindsporeFunctionExecutor")


def cell_executor() -> Any:
    return require("graph.api:_CellGraphExecutor", "common.api:_CellGraphExecutor")


@functools.cache
def decay_wrappers() -> tuple[Any, ...]:
    """The Cell that an optimizer puts around a scheduled weight decay, which it keeps as `weight_decay`."""
    return tuple(filter(None, [find("nn.optim.optimizer:_WrappedWeightDecay")]))


def schedule_bases() -> tuple[Any, ...]:
    return (ms.nn.learning_rate_schedule.LearningRateSchedule, *decay_wrappers())


def graph_executors() -> list[Any]:
    """The C++ classes that make the key under which a graph is kept in memory."""
    return list(filter(None, map(find, ("_c_expression:GraphExecutor_", "_c_expression:JitExecutor_"))))


@functools.cache
def primitive_cache() -> Any:
    """`primitive_cache()(Gather)(0)` is how MindSpore's own functions spell `Gather(0)`."""
    return require("ops._primitive_cache:_get_cache_prim")


def compiled_method(name: str) -> Any:
    """The function that the compiler takes for a tensor's method, in the form that it has had since 2.0."""
    modules = ("graph._parse.standard_method", "_extends.parse.standard_method")
    spellings = (name, f"tensor_{name}", f"tensor_{name}".replace("scatter", "sactter"))  # as `scatter_div` has it
    paths = (f"{module}:{spelling}" for spelling in spellings for module in modules)
    return find(f"ops.tensor_method:deprecated_tensor_{name}", *paths)


def is_replaced_by_compiler(function: Any) -> bool:
    return function in require(
        "graph._parse.resources:convert_object_map", "_extends.parse.resources:convert_object_map"
    )


def precision_of(cell: Any) -> dict[str, bool]:
    """The flags by which `to_float` casts the inputs of each primitive that `construct` calls."""
    kind = cell.get_mixed_precision_type().name.lower() if isinstance(cell, ms.nn.Cell) else "notset"
    return {} if kind == "notset" else {kind: True}


def set_precision(function: Any, flags: dict[str, bool]) -> None:
    function._func_graph_flags = flags


def subscripts_by_views() -> bool:
    """Whether a graph builds `t[i, j]` as eager code on Ascend does, and not on `GatherNd`."""
    return os.environ.get("MS_DEV_TENSOR_INDEX_BOOST") == "1"


def shards_graphs() -> bool:
    return ms.get_auto_parallel_context("parallel_mode") in ("semi_auto_parallel", "auto_parallel")


def tensor_classes() -> list[Any]:
    """Before 2.6 an op returns a `StubTensor`, which took its own copy of each method."""
    return [ms.Tensor, *filter(None, [find("common._stub_tensor:StubTensor")])]


def norm_layers() -> tuple[Any, ...]:
    """The bases of the layers that keep running statistics."""
    private = ("nn.layer.normalization:_InstanceNorm", "mint.nn.layer.normalization:_NormBase")
    return (ms.nn.BatchNorm2d.__base__, *filter(None, map(find, private)))


def optimizer_bases() -> tuple[Any, ...]:
    """The optimizers in `mint` and `experimental` have a base of their own."""
    return (ms.nn.Optimizer, *filter(None, [find("experimental.optim.optimizer:Optimizer")]))


def fragile_gradients() -> list[Any]:
    """What has a `GRADIENT_FORWARD`, which leaves half a graph behind when a function raises.

    In 2.0 that is the two gradient classes, and in 2.10 their module.
    """
    owners = (find("ops.composite.base:GradOperation"), find("ops.composite.base:_Grad"))
    return [
        owner for owner in (*owners, sys.modules["mindspore.ops.composite.base"]) if hasattr(owner, GRADIENT_FORWARD)
    ]


def eager_executor() -> Any:
    return require("graph.api:_pynative_executor", "common.api:_pynative_executor")


def block_on_launches() -> None:
    """Run each op before its call returns. An error then comes from that call, and no launch thread spins."""
    if hasattr(ms, "runtime"):
        ms.runtime.launch_blocking()
    else:
        ms.set_context(pynative_synchronize=True)


def caches_graphs() -> bool:
    """Whether compiled graphs are kept on disk for the next process, which then does not parse them."""
    setting = ms.get_context("enable_compile_cache")
    return (os.environ.get(_CACHE_VARIABLE) if setting is None else setting) in (True, "1")


@contextmanager
def without_disk_cache() -> Iterator[None]:
    """The setting is in Python, in a variable and, after 2.0, in C++. `set_context` would give a warning."""
    context, name = (
        require("context:_context")(),
        getattr(find("_c_expression:ms_ctx_param"), "enable_compile_cache", None),
    )
    with ExitStack() as restoring:
        restoring.callback(setattr, context, "enable_compile_cache", context.enable_compile_cache)
        context.enable_compile_cache = False
        if name is not None:
            restoring.callback(context.set_param, name, context.get_param(name))
            context.set_param(name, 0)
        if _CACHE_VARIABLE in os.environ:
            restoring.callback(os.environ.__setitem__, _CACHE_VARIABLE, os.environ.pop(_CACHE_VARIABLE))
        yield


def bytecode_capture() -> Any:
    """The class of the decorator that `jit(capture_mode="bytecode")` is, if this release has one."""
    return find("graph._utils.pijit_context:PIJitCaptureContext", "common._pijit_context:PIJitCaptureContext")


def served_phase(cell: Any) -> str | None:
    """The graph that `SERVING` would run."""
    phase = getattr(cell, "phase", None) if isinstance(cell, ms.nn.Cell) else None
    return getattr(cell, "phase_cache", {}).get(phase) if phase in ("prefill", "increment") else None


def has_graph(phase: str) -> bool:
    """False once the Cell that it was compiled for is gone."""
    return any(executor.get_instance().has_compiled(phase) for executor in graph_executors())


def described_graph(executor: Any, phase: str) -> tuple[Any, tuple[int, ...]]:
    """A compiled graph's nodes, without those in its branches and loops, and the codes of the types of indices."""
    from mindspore.train import anf_ir_pb2

    model = anf_ir_pb2.ModelProto()
    model.ParseFromString(executor._graph_executor.get_func_graph_proto(phase, "anf_ir", False))
    return model.graph, (anf_ir_pb2.DT_INT32, anf_ir_pb2.DT_INT64)


def has_peers() -> bool:
    return bool(GlobalComm.INITED and ms.communication.get_group_size() > 1)


def _fast_device_target() -> Any:
    """`get_context` costs as much as a small op, and this is asked on every guarded call."""
    context, names = find("_c_expression:MSContext"), find("_c_expression:ms_ctx_param")
    try:
        return functools.partial(context.get_instance().get_param, names.device_target)
    except AttributeError:
        return functools.partial(ms.get_context, "device_target")


device_target = _fast_device_target()
mode = find("context:_get_mode") or functools.partial(ms.get_context, "mode")
_trace = find("graph.jit_context:jit_context", "common.jit_context:jit_context") or (lambda: None)


def is_recording() -> bool:
    """Whether `jit(capture_mode="trace")` is running Python, with tensors that may hold nothing."""
    return _trace() is not None
