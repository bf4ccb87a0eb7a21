"""Every private name of torch's that the backend's Python touches, each with the releases that have it.

Each is found by looking, never by the version. One that is missing has a default here or makes its caller fail,
and then costs one mechanism or one patch.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import Module

_C = torch._C
# Comparing `torch.__version__` itself makes old releases import `pkg_resources`, which may warn or be missing.
RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])


def _find(path: str, default: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return default


def _require(owner: object, *paths: str) -> None:
    operator.attrgetter(*paths)(owner)


# Tensors and modules. In every release, unless one is named.

version_of = operator.attrgetter("_version")
address_of = operator.attrgetter("_cdata")  # that of its C++ object
base_of = operator.attrgetter("_base")
flattened = _find("_utils._flatten_dense_tensors")
is_transformed = _find("_C._functorch.is_functorch_wrapped_tensor", lambda tensor: False)  # since 1.13
is_functional = _find("_is_functional_tensor", lambda tensor: False)  # since 1.13
# Under autocast, `cat` and `stack` refuse any narrow float but autocast's own. 1.11 lacks the switch for every device.
without_autocast = _find("_C._DisableAutocast", functools.partial(torch.autocast, "cpu", enabled=False))


def buffers_of(module: Module) -> Any:
    return module._buffers


def children_of(module: Module) -> Any:
    return module._modules


def is_built(module: Module) -> bool:
    """Whether `Module.__init__` has run."""
    return "_modules" in vars(module)


def is_sharded(module: Module) -> bool:
    """Whether FSDP, of either generation, has wrapped it."""
    return any(base.__name__ in ("FullyShardedDataParallel", "FSDPModule") for base in type(module).__mro__)


def join_config(module: Module) -> Any:
    """How a distributed model takes part in `Join`, or None."""
    return vars(module).get("_join_config")


# Autograd. Without the first two, a gradient's ops count as any other call.

graph_task = _find("_C._current_graph_task_id", lambda: -1)  # since 1.13
autograd_node = _find("_C._current_autograd_node", lambda: None)  # since 2.0
is_forward_grad_enabled = _find("_C._is_fwd_grad_enabled", lambda: False)  # since 1.13
# Since 2.1: autograd numbers its nodes in the order in which they are made.
next_node_number: Callable[[], int] | None = _find("autograd._get_sequence_nr")
node_number = operator.methodcaller("_sequence_nr")
# Since 2.3 one function sits below both public ones, and so sees their early aliases.
BACKWARD_ENTRIES = ["_engine_run_backward"] if _find("autograd._engine_run_backward") else ["backward", "grad"]


# Training.

# torch calls it for each optimizer that is made or unpickled. The second name is torch 1's.
ON_NEW_OPTIMIZER = "_patch_step_function" if _find("optim.Optimizer._patch_step_function") else "_hook_for_profile"


NORM_LAYER = torch.nn.modules.batchnorm._NormBase  # of BatchNorm and InstanceNorm, in every release
CALL_METHOD = "_call_impl"  # `Module.__call__` looks it up on the module since 2.1


def step_cell(function: Any) -> Any:
    """If this is torch's wrapper of an optimizer's step: the cell that holds the step. In every release."""
    code = getattr(function, "__code__", None)
    if code is None or code.co_name != "wrapper" or function.__globals__["__name__"] != "torch.optim.optimizer":
        return None
    return dict(zip(code.co_freevars, function.__closure__ or ())).get("func")


def loader_iterator() -> type:
    return torch.utils.data.dataloader._BaseDataLoaderIter  # type: ignore[no-any-return]


DRAW_INDICES = "_next_index"  # in every release, as are the names that the next five use


def loader_parts(iterator: Any) -> tuple[Any, Any, bool, int, Any, str | None]:
    """What the core's `Source` holds, in its order."""
    method = next((worker._start_method for worker in getattr(iterator, "_workers", ())), None)
    workers = (iterator._num_workers, getattr(iterator, "_worker_init_fn", None), method)
    return iterator._dataset, iterator._collate_fn, iterator._auto_collation, *workers


def fetch(dataset: Any, batched: bool, collate: Any, drawn: Any) -> Any:
    return torch.utils.data._utils.fetch._MapDatasetFetcher(dataset, batched, collate, False).fetch(drawn)


def set_worker_info(**fields: Any) -> None:
    worker = torch.utils.data._utils.worker
    worker._worker_info = worker.WorkerInfo(**fields)


def next_task(iterator: Any) -> int | None:
    """The number under which the indices being drawn will go to a worker. None if there are no workers."""
    return getattr(iterator, "_send_idx", None)


def open_tasks(iterator: Any) -> Any:
    return getattr(iterator, "_task_info", ())


def process_groups() -> list[Any]:
    """Those that this rank is in, oldest first."""
    return list(torch.distributed.distributed_c10d._pg_map) if torch.distributed.is_available() else []


def describe_group(group: Any) -> tuple[str, frozenset[int]]:
    """Its backend and its ranks."""
    registry = torch.distributed.distributed_c10d
    return str(registry._pg_map[group][0]), frozenset(registry._pg_group_ranks[group])


def group_devices(group: Any) -> Sequence[torch.device]:
    return getattr(group, "_device_types", ())  # since 2.0 a group has a backend for each device type


def collectives_of(group: Any) -> int | None:
    """How many the group has launched, or None if its backend does not say."""
    try:
        backends = [group._get_backend(device) for device in group_devices(group)] or [group]
        return sum(backend._get_sequence_number_for_group() for backend in backends)
    except (AttributeError, RuntimeError):
        return None


# torch.compile.

# Public since 2.3. The private one, which the compiler knows too, is in 2.0 to 2.2.
is_compiling = _find("compiler.is_compiling") or _find("_utils.is_compiling", lambda: False)


def is_known(condition: Any) -> bool:
    """Whether a condition on symbolic sizes holds for all of them. Since 2.3; it adds no guard."""
    known = _find("fx.experimental.symbolic_shapes.statically_known_true")
    return bool(known and known(condition))


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


# Since 2.1. Unlike the public form, it does not import the compiler until it is called.
uncompiled: Callable[..., Any] = _find("_disable_dynamo", lambda function: function)(_call)
"""Call a function as plain Python. In code that is being compiled, this is a graph break."""


def hidden_from_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, torch.compile tries to compile each Python frame that runs, ours included."""
    with contextlib.suppress(AttributeError, TypeError):  # recent torch only; it costs nothing per call
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function

    def paused(*args: Any, **kwargs: Any) -> Any:
        compiler = set_compiler(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_compiler(compiler)

    with contextlib.suppress(AttributeError, TypeError):  # since 2.0
        set_compiler = _C._dynamo.eval_frame.set_eval_frame
        _C._dynamo.eval_frame.skip_code(paused.__code__)
        return paused
    return function


def at_compile_time() -> Callable[[Callable[[Any], None]], None]:
    """A function whose callback runs while its caller is traced. Since 2.0; it adds nothing to the graph."""
    from torch._dynamo.comptime import comptime

    return comptime  # type: ignore[no-any-return]


def traced_local(context: Any, name: str) -> Any:
    """For such a callback: the real value of one of the caller's variables, or None."""
    return getattr(context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker(), "value", None)


# What torch.compile calls with each graph: Inductor since 2.0, and any other backend since 2.1.
COMPILER_BACKENDS = (_find("_TorchCompileInductorWrapper"), _find("_TorchCompileWrapper"))
SUBGRAPH_OPS = "torch._higher_order_ops"
INDUCTOR, INDUCTOR_OPTIONS = "torch._inductor.compile_fx", "torch._inductor.config"  # since 2.0
BACKEND_CALLER = "torch._dynamo.output_graph:OutputGraph.call_user_compiler"  # since 2.0
# Each graph that comes from a cache or a saved file passes here. Since 2.6.
GRAPH_LOADER = "torch._inductor.output_code:CompiledFxGraph.after_deserialization"
# What loads the code of AOTInductor, and of `torch.compiler.precompile`. A release has those that it has formats for.
EXPORT_LOADERS = (
    "torch.export.pt2_archive._package:AOTICompiledModel.__init__",
    "torch._export:aot_load",
    "torch._precompile:_make_inlined_forward",
)


def inductor_entries(module: Any) -> tuple[str, str | None]:
    """The names of the functions that begin Inductor's two halves: before autograd has split a graph, and after.

    Recent releases look these up at each call, so a backend that imported `compile_fx` early still passes them.
    """
    first = next(name for name in ("_compile_fx_main", "compile_fx") if hasattr(module, name))
    return first, "_compile_fx_inner" if hasattr(module, "_compile_fx_inner") else None


def backend_name(backend: Any) -> str:
    """A server's goes by its package. Any other object goes by its class, where torch's name holds an address."""
    given = getattr(backend, "compiler_fn", backend)
    if (package := str(getattr(given, "__module__", "")).partition(".")[0]) in ("vllm", "sglang"):
        return package
    name = getattr(backend, "compiler_name", None) or getattr(given, "__name__", None)
    return type(given).__name__ if name is None or name == str(given) else str(name)


def traced_function(output: Any) -> tuple[Any, tuple[Any, Any]]:
    """For the `self` of `BACKEND_CALLER`: the code that the graph comes from, and its local and global variables."""
    return output.root_tx.f_code, (output.local_scope, output.global_scope)


_MODULE_STATE = re.compile(r"(?P<owner>(?P<model>.*?)(\._modules\b.*)?)\._(?P<kind>buffers|parameters)\['[^']*'\]")


def modules_of_inputs(output: Any) -> dict[int, tuple[str, str | None]]:
    """By position, for each input that is a weight or a buffer: expressions for its model, and for a buffer's layer.

    They are inputs since 2.5. Before that, a graph held them itself and served one model.
    """
    names = (getattr(argument.source, "name", "") for argument in output.graphargs)
    found = (_MODULE_STATE.fullmatch(name() if callable(name) else name) for name in names)
    return {
        position: (match["model"], match["owner"] if match["kind"] == "buffers" else None)
        for position, match in enumerate(found)
        if match
    }


def evaluate(expression: Any, local_variables: Any, global_variables: Any) -> Any:
    """The value of such an expression. The compiler wrote it, and evaluates it in this way for its own guards."""
    return eval(expression, {"L": local_variables, "G": global_variables}, _guard_functions())


@functools.cache
def _guard_functions() -> Any:
    return _find("_dynamo.guards._get_closure_vars", dict)()


def graphs_compiled() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def original_module(module: Any) -> Any:
    """The module that torch.compile made this one for, or None."""
    return vars(module).get("_modules", {}).get("_orig_mod")


# The rest of this section is for the checks inside compiled code. All of it is there since 2.10.


def can_fuse_checks() -> bool:
    needed = (
        "_library.utils.is_impure",
        "compiler.config.cache_key_tag",
        "fx.experimental.proxy_tensor.get_proxy_slot",
    )
    return all(_find(path) is not None for path in needed)


is_dynamo_tracing = _find("compiler.is_dynamo_compiling", lambda: False)
is_exporting = _find("compiler.is_exporting", lambda: True)
are_transforms_active = _find("_C._are_functorch_transforms_active")


def constant(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile calls it while tracing, and keeps the result. The public form would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def fixed(number: Any) -> Any:
    """With dynamic shapes, the compiler makes a symbol of any number that it reads. This undoes that."""
    return torch.fx.experimental.symbolic_shapes.guard_scalar(number)


def decomposer() -> tuple[Any, str]:
    """The function that the tracer shows each op to first, since it may have a decomposition."""
    return torch.fx.experimental.proxy_tensor, "maybe_handle_decomp"


def code_writer() -> tuple[Any, str]:
    """The method with which Inductor begins the Python file for a graph."""
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    return PythonWrapperCodegen, "write_header"


def graph_being_written() -> Any:
    return torch._inductor.virtualized.V.graph.module


def tracing_for() -> str:
    """The name of the compiler that will get the graph which is being traced."""
    compiler = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.compiler_fn
    while hasattr(compiler, "_torchdynamo_orig_backend"):
        compiler = compiler._torchdynamo_orig_backend
    return backend_name(compiler)


def is_subclass_or_transformed(value: Any) -> bool:
    """For what AOTAutograd gives a graph, such as a DTensor, or any tensor under `vmap`."""
    return bool(torch.utils._python_dispatch.is_traceable_wrapper_subclass(value) or are_transforms_active())


def is_decomposing(mode: Any) -> bool:
    return bool(mode.decomp_layers)


def is_left_to_torch(op: Any) -> bool:
    """Whether Inductor calls the op's own kernel, where the dispatcher's guard sees it."""
    from torch._inductor import decomposition, lowering

    return op not in decomposition.select_decomp_table() and (op in lowering.fallbacks or op not in lowering.lowerings)


def will_capture() -> bool:
    """Whether Inductor is compiling for `mode="reduce-overhead"`."""
    return bool(torch._inductor.config.triton.cudagraphs)


def is_compiling_ahead() -> bool:
    """Whether Inductor is working for AOTInductor."""
    return torch._inductor.virtualized.V.aot_compilation is True


def is_backward_graph(compiled: Any) -> bool:
    return bool(getattr(compiled, "fx_kwargs", {}).get("is_backward"))


def cached_with(options: Any, functions: Iterable[Callable[..., Any]], version: str) -> dict[str, Any]:
    """Inductor's option under which a graph that calls these can still be cached. Empty in a torch that lacks it."""
    name, ours = (
        "unsafe_marked_cacheable_functions",
        {f"{each.__module__}.{each.__name__}": version for each in functions},
    )
    known = getattr(options, name, None)
    return {name: {**known, **ours}} if isinstance(known, dict) else {}


def traced_node_meta() -> Any:
    return torch.fx.traceback.get_current_meta()


def traced_node(mode: Any, tensor: Tensor) -> Any:
    slot = torch.fx.experimental.proxy_tensor.get_proxy_slot(tensor, mode.tracer, None)
    return None if slot is None else slot.proxy.node


def node_behind(tensor: Tensor) -> Any:
    """The same, for a tensor as the graph's own functions see it. None in the run that comes before the trace."""
    mode = torch.fx.experimental.proxy_tensor.get_proxy_mode()
    return mode and traced_node(mode, torch._functorch._aot_autograd.functional_utils.from_fun(tensor))


def flex_attention() -> Any:
    return torch._higher_order_ops.flex_attention


def subscripts_under_vmap() -> Any:
    """A context in which `table[i]` takes an `i` of no dimensions for a tensor, and not for a number to be read."""
    return torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex()


class BlockLists:
    """A `BlockMask`, as the tuple that flex attention's op takes."""

    _COUNTS = (2, 4, 6, 8)  # of partial and of full blocks, by row and then by column; each is followed by its lists

    def __init__(self, blocks: Sequence[Any]) -> None:
        self._blocks, self.block_size = blocks, blocks[-3:-1]
        self.lists = [(blocks[place], blocks[place + 1]) for place in self._COUNTS[:2] if blocks[place] is not None]
        """For the partial blocks, and for any full ones: how many each row has, and their columns."""

    def emptied_unless(self, flag: Tensor) -> tuple[Any, ...]:
        return tuple(
            item * flag if place in self._COUNTS and item is not None else item
            for place, item in enumerate(self._blocks)
        )


# Ops by name, in every release.


def schemas(name: str) -> list[Any]:
    return list(_C._jit_get_schemas_for_operator(name))


def op_names() -> set[str]:
    return {schema.name for schema in _C._jit_get_all_schemas()}


def is_loading_sparse() -> bool:
    """`torch.load` makes a sparse tensor first, and in its older format reads the indices only afterwards."""
    return any(frame.f_code.co_name == "_rebuild_sparse_tensor" for frame, _ in traceback.walk_stack(None))


def functional_builtins() -> Any:
    """The module of built-in functions that `torch.nn.functional` calls."""
    return _C._nn


def register_builtin(function: Callable[..., Any], op: str | None) -> None:
    """Have TorchScript compile calls of `function` as `op`."""
    torch.jit._builtins._register_builtin(function, op)


# The dispatcher, since 2.0. A kernel is never removed, so the `require_` functions try first what it will need.

Key = _find("_C.DispatchKey")
KeySet = _find("_C.DispatchKeySet")
schema_of = operator.attrgetter("_schema")
HAS_PYTHON_KERNELS = _find("_ops.OpOverload._get_dispatch") is not None


def add_kernel(library: Any, op: Any, kernel: Callable[..., Any], key: str, **options: Any) -> None:
    """torch takes one Python kernel for each op and key. Ours does not count, so a program can still add its own."""
    library.impl(op, hidden_from_compiler(kernel), key, **options)
    torch.library._impls.difference_update(library._op_impls)
    library._op_impls.clear()


def require_kernels(op: Any) -> None:
    _require(torch, "library.Library", "_C.DisableTorchFunction", "_C.DispatchKey.AutogradOther")
    _require(op, "_op_dk", "namespace", "_schema.is_mutable")


def require_resolving(op: Any) -> None:
    """For `resolved_kernel`, `has_fallback` and `alias_covers`."""
    _require(_C, "_dispatch_has_backend_fallback", "_dispatch_is_included_in_alias", "DispatchKey.PythonDispatcher")
    _require(op, "_get_dispatch", "_dispatch_cache")


def overloads(name: str) -> list[Any]:
    """Every form of an op such as `normal`, or the one that is named, as in `normal.out` or `normal.default`."""
    name, _, form = name.partition(".")
    namespace, _, base = name.rpartition("::")
    packet = getattr(getattr(torch.ops, namespace or "aten"), base, None)
    found = [getattr(packet, each) for each in packet.overloads() if form in ("", each)] if packet is not None else []
    return [op for op in found if _C._dispatch_has_kernel(op.name())]  # the rest are TorchScript's


def has_kernel(op: Any, key: Any) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def has_fallback(key: Any) -> bool:
    return bool(_C._dispatch_has_backend_fallback(key))


def alias_covers(alias: Any, key: Any) -> bool:
    return bool(_C._dispatch_is_included_in_alias(key, alias))


def takes_numbers(op: Any) -> bool:
    """Whether a number may stand for a tensor, as in `x * 2`."""
    return bool(_C._should_allow_numbers_as_tensors(op.name().partition("::")[2].partition(".")[0]))


def hermetic_switch() -> Callable[[bool], None] | None:
    """Sets this thread's hermetic mode. From 1.13 to 2.2 torch turns that on around each Python kernel."""
    import ctypes

    library, symbol = _C.__file__, "_ZN3c104impl19HermeticPyObjectTLS9set_stateEb"
    if sys.platform == "win32":  # names are mangled otherwise, and a library does not show those of its dependencies
        library, symbol = f"{torch.__path__[0]}/lib/c10.dll", "?set_state@HermeticPyObjectTLS@impl@c10@@SAX_N@Z"
    switch = getattr(ctypes.PyDLL(library), symbol, None)
    if switch is not None:
        switch.argtypes, switch.restype = [ctypes.c_bool], None
    return switch


def runs_kernels_hermetically() -> bool:
    return RELEASE < (2, 3)  # nothing else shows it


def keys_after(key: Any) -> Any:
    return _C._dispatch_keyset_full_after(key)


def keys_of(tensors: Iterable[Tensor]) -> Any:
    """The key set that the dispatcher works out for a call on this thread."""
    keys = _C._dispatch_tls_local_include_set()
    for tensor in tensors:
        keys = keys | _C._dispatch_keys(tensor)
    return keys - _C._dispatch_tls_local_exclude_set()


def redispatcher(op: Any) -> Callable[..., Any]:
    """It takes a key set, and then the op's arguments. Since 2.4."""
    return op._handle.redispatch_boxed  # type: ignore[no-any-return]


def call_kernel(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`key` must be the one that the kernel is registered under."""
    with _C.DisableTorchFunction():  # subclasses and modes have already seen this call
        return op._op_dk(key, *args, **kwargs)


def resolved_kernel(op: Any, key: Any) -> Any:
    """The Python dispatcher's choice for a key: a function, or the key of a kernel."""
    return op._dispatch_cache[key] if key in op._dispatch_cache else op._get_dispatch(key)


# For tracing, which needs a torch whose compiler can work under a dispatch mode. `can_trace` tells.

THREAD_BODY = "_bootstrap_inner"  # the standard library's, in every release; unlike `run`, no subclass replaces it
MODULE_CALL = _find("nn.Module._call_impl.__code__")
count_dispatch_modes = _find("_C._len_torch_dispatch_stack", lambda: 0)
no_subclasses = _find("_C.DisableTorchFunction")  # in every release
is_lazy_zero = _find("Tensor._is_zerotensor", lambda tensor: False)  # such a tensor has no memory


DISTRIBUTION_CHECKS = ("__init__", "_validate_sample")  # where `torch.distributions` refuses a value


def can_trace() -> bool:
    return _find("utils._python_dispatch.TorchDispatchMode.ignore_compile_internals") is not None


def dispatch_mode_class() -> Any:
    return torch.utils._python_dispatch.TorchDispatchMode


def dispatch_modes() -> list[Any]:
    """This thread's, from the bottom of the stack."""
    return [_C._get_dispatch_stack_at(index) for index in range(count_dispatch_modes())]


def set_dispatch_modes(modes: Iterable[Any]) -> None:
    while count_dispatch_modes():
        _C._pop_torch_dispatch_stack(None)
    for mode in modes:
        _C._push_on_torch_dispatch_stack(mode)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the ops in the block from modes and subclasses."""
    with no_subclasses(), _C._DisableTorchDispatch() if count_dispatch_modes() else contextlib.nullcontext():
        yield


def kernel_of(op: Any) -> Callable[..., Any] | None:
    """The op as a built-in function. None for one that takes functions, such as `cond`."""
    return getattr(op, "_op", None)


@functools.cache
def _lazy_keys() -> Any:
    return KeySet(Key.Conjugate) | KeySet(Key.Negative) | KeySet(Key.ZeroTensor)


def as_without_mode(op: Any) -> Any:
    """A context for a mode to run `op` in. torch switches off more for a mode than it would for the op's kernel.

    Kernels that conjugate lazily, as that of `pinv` does, would be wrong, and a library's would miss autocast.
    """
    excluded = _C._dispatch_tls_local_exclude_set() - _lazy_keys()
    if op.namespace != "aten":
        with _C._RestorePythonTLSSnapshot():
            callers = _C._dispatch_tls_local_exclude_set()
        for key in (Key.AutocastCPU, Key.AutocastCUDA, Key.AutocastPrivateUse1, Key.AutocastXPU, Key.AutocastMPS):
            if not callers.has(key) and _C._dispatch_has_kernel(op.name()) and not has_kernel(op, key):
                excluded = excluded - KeySet(key)
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


def has_lasting_storage(tensor: Tensor) -> bool:
    """Whether its storage has one Python object. In 2.1 it has not, and a weak reference to one crashes."""
    return hasattr(tensor, "untyped_storage") and tensor.untyped_storage() is tensor.untyped_storage()


def is_custom(node: Any) -> bool:
    """Whether an autograd node is that of a `torch.autograd.Function`."""
    return hasattr(node, "_forward_cls")


# For the waiting modes.

ON_NEW_DEVICE = "_register_device_module"  # in every release; a vendor's package calls it
PRINTING = (_find("_tensor_str"), "_str")  # in every release; `repr` and `print` end here
norms = _find("_foreach_norm", lambda tensors: [tensor.norm() for tensor in tensors])  # since 1.12
sparse_values = operator.methodcaller("_values")


def added_device_type() -> str:
    return str(_find("_C._get_privateuse1_backend_name", lambda: "npu")())  # since 2.1


def default_store() -> Any:
    """That of the default group, with its prefix."""
    return torch.distributed.distributed_c10d._pg_map[torch.distributed.group.WORLD][1]


def hook_states(module: Module) -> list[Any]:
    """The states of a DDP model's communication hooks. Since 2.1."""
    return [state for _, state in vars(module).get("_comm_hooks", ())]


def storage_address(tensor: Tensor) -> int:
    return int(tensor.data_ptr() - tensor.storage_offset() * tensor.element_size())


# For the ops and kernels that users declare.

TRITON_LAUNCH = "triton_kernel_wrapper_mutation"  # the name of a launch in a compiler's graph, since 2.2
FUNCTION_CALL = "autograd_function_apply"  # and of an `autograd.Function`, whose forward is its first argument
TRACED_FUNCTION = "AutogradFunctionApplyVariable"  # the compiler's class that traces such a function, since 2.3


def overloads_of(target: Any) -> list[Any]:
    """The ops that a `custom_op` (since 2.4), or an entry of `torch.ops`, stands for. None for any other object."""
    if isinstance(target, _find("_library.custom_ops.CustomOpDef", ())):
        return [target._opoverload]
    if isinstance(target, _find("_ops.OpOverloadPacket", ())):
        return [getattr(target, form) for form in target.overloads()]
    return [target] if isinstance(target, _find("_ops.OpOverload", ())) else []


def triton_launch(node: Any) -> tuple[Any, dict[str, Any]]:
    """The kernel that a `TRITON_LAUNCH` node launches, and the arguments that the node does not hold itself."""
    table = torch._higher_order_ops.triton_kernel_wrap.kernel_side_table
    return table.get_kernel(node.kwargs["kernel_idx"]), table.get_constant_args(node.kwargs["constant_args_idx"])


def triton_kernels_in(op: Any) -> list[Any]:
    """Those that a `torch.library.triton_op` launches. Since 2.9."""
    return list(_find("_library.triton.get_triton_kernels_for_op", lambda name: ())(op.name()))


def trace_like(function: Any, model: Any) -> None:
    """The compiler lists some of torch's functions by name, and so takes a wrapper for the function. Since 2.3."""
    rules = torch._dynamo.trace_rules.get_torch_obj_rule_map()
    if model in rules:
        rules.setdefault(function, rules[model])
