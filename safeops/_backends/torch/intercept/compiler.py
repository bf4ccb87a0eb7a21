"""Guard what torch.compile gives to Inductor. Export and AOTInductor take other roads, and stay as they are."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import threading
from typing import Any, Callable

import torch
from torch.fx import GraphModule, Node

from safeops._backends.torch import internals
from safeops._backends.torch.intercept import checked, dispatcher, fusing, mechanism
from safeops._backends.torch.native import gates
from safeops._backends.torch.native.records import RECORDS
from safeops._core import catalog, patching
from safeops._core.checks import points, rules
from safeops._core.checks.points import Point
from safeops._core.evidence import console
from safeops._core.policy.policy import Policy
from safeops._core.runtime import scopes
from safeops._core.runtime.state import state

_Original = Callable[..., Any]
_RUN_EACH_OP = ("eager", "aot_eager")
_ADVICE = "Debug it with TORCH_COMPILE_DISABLE=1, or set SAFEOPS_DISABLE=compiled to silence this."


class _Thread(threading.local):
    fuser: fusing.Fuser | None = None


_thread = _Thread()


def is_unwanted(policy: Policy | None) -> bool:
    """While safeops is merely off, the checks still go in, so that turning it on needs no recompile."""
    return policy is not None and catalog.COMPILED in policy.settings.disable


def _say_unguarded(what: str) -> None:
    scope = state.current()
    if scope is not None and not scope.policy.disables([catalog.COMPILED]):
        console.notice(("compiled", what), f"safeops: {what}. {_ADVICE}")


def _inductor(original: _Original, backend: Any, graph: GraphModule, inputs: Any, /, **kwargs: Any) -> Any:
    kernels, scope = mechanism.chosen(), state.current()
    reason = why_unfit() if backend.compiler_name == "inductor" else "AOTInductor makes it"
    if reason is not None:
        _say_unguarded(f"compiled code is not checked, because {reason}")
    if reason is not None or is_unwanted(scope.policy if scope else None):
        return original(backend, graph, inputs, **kwargs)
    assert isinstance(kernels, dispatcher.Kernels)
    if RECORDS.library and any(
        isinstance(each, torch.Tensor) and each.device.type in RECORDS.vendors for each in inputs
    ):
        scopes.expect_late_faults()
    with contextlib.ExitStack() as stack:
        with fusing.forgiving("a graph"):
            _watch_inductor()
            modules, nodes = _modules(graph), _nodes(graph)
            tag = f"{torch.compiler.config.cache_key_tag} safeops {_fingerprint(nodes, kernels)}"
            stack.enter_context(torch.compiler.config.patch(cache_key_tag=tag))
            stack.enter_context(internals.cached_with(fusing.call_whole))
            stack.callback(setattr, _thread, "fuser", _thread.fuser)
            _thread.fuser = fusing.Fuser(kernels.guards, {node.name: _called(node) for node in nodes})
            with internals.as_compiled_by(backend):
                for module in modules:
                    _place_checks(module)
        return original(backend, graph, inputs, **kwargs)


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
    if changed:
        module.recompile()


def _fingerprint(nodes: list[Node], kernels: dispatcher.Kernels) -> str:
    """What the checks depend on, beyond the graph: the compiler's own key knows neither its lines nor our rules."""
    blank = Point("", rules.loss(None, "").rule)
    places = [fusing.placed(blank, node.meta).text() for node in nodes]
    guarded = sorted(name for name, guard in kernels.guards.items() if guard.checks is not None)
    return hashlib.sha256(repr((places, guarded, checked.version())).encode()).hexdigest()


def _decompose(original: _Original, mode: Any, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = NotImplemented if _thread.fuser is None else _thread.fuser.traced(mode, op, args, kwargs)
    return original(mode, op, args, kwargs) if result is NotImplemented else result


def _other_backend(original: _Original, backend: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not backend.compiler_name.startswith(_RUN_EACH_OP):
        _say_unguarded(f"ops that the compiler {backend.compiler_name!r} replaces with its own kernels are not checked")
    return original(backend, *args, **kwargs)


def takes_our_ops(policy: Policy) -> bool:
    """Whether the compiler of the graph being traced is known to run them. torchair, for one, converts each node."""
    name = internals.tracing_for()
    is_known = name.startswith(("inductor", *_RUN_EACH_OP))
    if not is_known and policy.mode.guards:
        text = f"safeops: its decorators check nothing inside code that {name!r} compiles. Put them around the call."
        console.notice(("decorators", name), text)
    return is_known


def _write_header(original: _Original, writer: Any, /) -> None:
    """The code may be saved, and loaded by a process in which nothing else defines our ops."""
    original(writer)
    with fusing.forgiving("a graph"):
        ops = (node.target for node in _nodes(internals.graph_being_written()))
        if any(getattr(op, "namespace", None) == "safeops" for op in ops):
            writer.imports.writeline("import safeops._compiled")


def _modules(graph: GraphModule) -> list[GraphModule]:
    return [module for module in graph.modules() if isinstance(module, GraphModule)]


def _nodes(graph: GraphModule) -> list[Node]:
    return [node for module in _modules(graph) for node in module.graph.nodes]


@functools.cache
def _watch_inductor() -> None:
    patching.wrap(*internals.code_writer(), _write_header)


@functools.cache
def why_unfit() -> str | None:
    """Get ready for checks in graphs, or say why not. Call it only while something is being compiled."""
    if type(mechanism.chosen()) is not dispatcher.Kernels or not internals.can_fuse_checks():
        return f"torch {torch.__version__} is too old for that"
    checked.define()
    patching.wrap(*internals.decomposer(), _decompose)
    if RECORDS.library is not None:
        gates.cover()
    return None


def install() -> None:
    for backend, wrapper in zip(internals.COMPILER_BACKENDS, (_inductor, _other_backend)):
        if backend is not None:
            patching.wrap(backend, "__call__", wrapper)
    if internals.graphs_compiled():
        text = "safeops: code that was compiled before it was enabled is not checked. Import safeops.auto first."
        console.notice("compiled early", text)
