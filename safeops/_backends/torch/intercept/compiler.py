"""Guard each graph that Inductor compiles, whether torch.compile, a server's own backend or the program hands it over.

Export and AOTInductor get nothing of ours, since their results must run without Python.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import sys
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch.fx import GraphModule, Node

from safeops._backends.torch import internals
from safeops._backends.torch.intercept import checked, dispatcher, flex, fusing, hooking, mechanism, saved
from safeops._backends.torch.intercept.hooking import say_unguarded
from safeops._backends.torch.native import gates
from safeops._backends.torch.native.records import RECORDS
from safeops._core import catalog, patching
from safeops._core.checks import points, rules
from safeops._core.checks.points import Point
from safeops._core.evidence import console
from safeops._core.policy.policy import Policy
from safeops._core.runtime import anchors
from safeops._core.runtime.state import state

_Original = Callable[..., Any]
_RUN_EACH_OP = ("eager", "aot_eager", "sglang")  # SGLang does so whenever it does not call Inductor

graph_passes: list[Callable[[GraphModule], None]] = []
"""Each may add calls of our two ops to a graph or a subgraph, before those get their lines and the key is made."""


def is_unwanted(policy: Policy | None) -> bool:
    """While safeops is merely off, the checks still go in, so that turning it on needs no recompile."""
    return policy is not None and catalog.COMPILED in policy.settings.disable


def _is_unwanted_now() -> bool:
    scope = state.current()
    return is_unwanted(scope.policy if scope else None)


def _compile(original: _Original, graph: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Every road into Inductor passes here, with the caller's options already in force."""
    fusing.thread.reached_inductor = True
    reason = why_unfit() or ("AOTInductor makes it" if internals.is_compiling_ahead() else None)
    if reason is not None:
        say_unguarded(f"compiled code is not checked, because {reason}")
    with contextlib.ExitStack() as stack:
        if reason is None and not _is_unwanted_now():
            hooking.expect_devices(each.device.type for each in inputs if isinstance(each, torch.Tensor))
            with fusing.forgiving("a graph"):
                _prepare(graph, stack)
        return original(graph, inputs, *args, **kwargs)


def _prepare(graph: GraphModule, stack: contextlib.ExitStack) -> None:
    """Have the checks put into this graph, for as long as `stack` is open."""
    kernels = mechanism.chosen()
    assert isinstance(kernels, dispatcher.Kernels)
    saved.mark_from_now_on()
    anchors.read_again()
    for add_checks in graph_passes:
        for module in fusing.modules_of(graph):
            add_checks(module)
    nodes = fusing.nodes_of(graph)
    for node in nodes:
        node.meta.setdefault("stack_trace", "")  # it tells the user's ops from Inductor's, and `make_fx` notes none
    tag = f"{torch.compiler.config.cache_key_tag} safeops {_fingerprint(nodes, kernels)}"
    state.note_change()  # the native gate remembers lines, which may have moved
    stack.enter_context(torch.compiler.config.patch(cache_key_tag=tag))
    options = sys.modules[internals.INDUCTOR_OPTIONS]
    stack.enter_context(options.patch(_cacheable(options)))
    calls = {node.name: _called(node) for node in nodes}
    stack.enter_context(_setting("fuser", fusing.Fuser(kernels.guards, calls)))
    for module in fusing.modules_of(graph):
        _place_checks(module)


@contextlib.contextmanager
def _setting(name: str, value: object) -> Iterator[None]:
    earlier = getattr(fusing.thread, name)
    setattr(fusing.thread, name, value)
    try:
        yield
    finally:
        setattr(fusing.thread, name, earlier)


def _called(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _place_checks(module: GraphModule) -> None:
    """Give the checks of `safe_loss` their lines, and put ours around the ops that a tracer never sees whole."""
    ours, changed = (torch.ops.safeops.checked.default, torch.ops.safeops.watched.default), False
    for node in module.graph.nodes:
        name = _called(node)
        if node.target in ours:
            point = points.parsed(node.args[checked.POINT])
            node.update_arg(checked.POINT, fusing.placed(point, node.meta).text())
            changed = True
        elif name in fusing.WHOLE and node.target is getattr(torch.nn.functional, name):
            node.target, node.args, changed = fusing.call_whole, (name, *node.args), True
        elif node.target is internals.flex_attention() and flex.has_lookups(module, node):
            node.target, changed = flex.attend, True
    if changed:
        module.recompile()


def _fingerprint(nodes: list[Node], kernels: dispatcher.Kernels) -> str:
    """What the checks depend on, beyond the graph. The compiler's own key knows neither its places nor our rules."""
    blank = Point("", rules.loss(None, "").rule)
    places = [fusing.placed(blank, node.meta).text() for node in nodes if node.op.startswith("call_")]
    guarded = sorted(name for name, guard in kernels.guards.items() if guard.checks is not None)
    return hashlib.sha256(repr((places, guarded, checked.version())).encode()).hexdigest()


def _cacheable(options: Any) -> dict[str, Any]:
    return internals.cached_with(options, (fusing.call_whole, flex.attend), checked.version())


def _sign_options(options: Any) -> None:
    """vLLM keeps a cache of its own, under a hash of Inductor's options. It must not serve an unchecked model."""
    if not _is_unwanted_now():
        for name, value in _cacheable(options).items():
            setattr(options, name, value)


def _decompose(original: _Original, mode: Any, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    fuser = fusing.thread.fuser
    result = NotImplemented if fuser is None else fuser.traced(mode, op, args, kwargs)
    return original(mode, op, args, kwargs) if result is NotImplemented else result


def _lower(original: _Original, /, *args: Any, **kwargs: Any) -> Any:
    """Inductor's second half. A graph that enters here has been broken up already, and autograd has split it."""
    fusing.thread.reached_inductor = True
    is_explained = why_unfit() or internals.is_compiling_ahead()
    if fusing.thread.fuser is None and not (kwargs.get("is_backward") or is_explained):
        say_unguarded("a graph that goes straight to `compile_fx_inner` is not checked", "Give it to `compile_fx`")
    return original(*args, **kwargs)


def _own_backend(original: _Original, /, *args: Any, **kwargs: Any) -> Any:
    with _setting("is_whole_graph", True):
        return original(*args, **kwargs)


def _other_backend(original: _Original, backend: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _setting("reached_inductor", False):
        compiled, name = original(backend, *args, **kwargs), internals.backend_name(backend)
        if not (fusing.thread.reached_inductor or name.startswith(_RUN_EACH_OP)):
            say_unguarded(f"ops that the compiler {name!r} replaces with its own kernels are not checked")
    return compiled


def takes_our_ops(policy: Policy) -> bool:
    """Whether the compiler of the graph being traced is known to run them. torchair, for one, converts each node."""
    name = internals.tracing_for()
    is_known = name.startswith(("inductor", "vllm", *_RUN_EACH_OP))
    if not is_known and policy.mode.guards:
        text = f"safeops: its decorators check nothing inside code that {name!r} compiles. Put them around the call."
        console.notice(("decorators", name), text)
    return is_known


@functools.cache
def why_unfit() -> str | None:
    """Get ready for checks in graphs, or say why not. Call it only while something is being compiled or loaded."""
    if type(mechanism.chosen()) is not dispatcher.Kernels or not internals.can_fuse_checks():
        return f"torch {torch.__version__} is too old for that"
    checked.define()
    patching.wrap(*internals.decomposer(), _decompose)
    if RECORDS.library is not None:
        gates.cover()
    return None


def _watch_inductor(module: Any) -> None:
    entry, second_half = internals.inductor_entries(module)
    patching.wrap(module, entry, _compile)
    if second_half is not None:
        patching.wrap(module, second_half, _lower)


def install() -> None:
    for backend, wrapper in zip(internals.COMPILER_BACKENDS, (_own_backend, _other_backend)):
        if backend is not None:
            patching.wrap(backend, "__call__", wrapper)
    hooking.on_import(internals.INDUCTOR, _watch_inductor)
    hooking.on_import(internals.INDUCTOR_OPTIONS, _sign_options)
    saved.install(why_unfit)
    if internals.graphs_compiled():
        text = "safeops: code that was compiled before it was enabled is not checked. Import safeops.auto first."
        console.notice("compiled early", text)
