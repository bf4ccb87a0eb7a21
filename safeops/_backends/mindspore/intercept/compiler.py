"""Compiled code: `ms.jit`, graph mode, and the optimizers, which are compiled in every mode.

The compiler parses source, so it drops every wrapper without a word. Its parser is therefore the place to see what
goes into a graph, and to put checks into it. What was seen is kept, and acted on around each run.
"""

from __future__ import annotations

import re
import threading
import types
from dataclasses import dataclass, field
from typing import Any, Callable, Optional

from mindspore import nn

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.adapter import BACKEND, device_types
from safeops._backends.mindspore.graphs import building, caches, rewriting, unseen
from safeops._backends.mindspore.graphs.building import GraphBuild
from safeops._backends.mindspore.graphs.running import CheckedRuns
from safeops._backends.mindspore.intercept import eager
from safeops._backends.mindspore.intercept.eager import patch
from safeops._core import catalog
from safeops._core.checks.guards import Launch
from safeops._core.errors import ConfigError
from safeops._core.runtime import decoration, nesting, programs, scopes
from safeops._core.runtime.decoration import Decoration
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state


@dataclass
class Graph:
    """What to do around each run of one graph. The keys keep out repeats, since a function may be parsed twice."""

    before: dict[object, Callable[[], None]] = field(default_factory=dict)
    after: dict[object, Callable[[], None]] = field(default_factory=dict)
    checks: CheckedRuns | None = None


Reader = Callable[[Graph, Any], Optional[Launch]]
readers: list[Reader] = []
"""Each sees every function or method that is compiled, and may return another to compile in its place."""


@dataclass
class _Run:
    root: Any  # what is being called from Python
    graph: Graph | None = None

    def start(self, graph: Graph) -> None:
        if self.graph is graph:
            return
        for action in graph.before.values():
            action()
        if graph.checks is not None:
            graph.checks.before()
        self.graph = graph

    def end(self, result: Any) -> None:
        if self.graph is not None:
            if self.graph.checks is not None:
                self.graph.checks.after(result)
            for action in self.graph.after.values():
                action()


@dataclass
class _Compilation:
    root: Any
    build: GraphBuild | None
    graph: Graph = field(default_factory=Graph)
    twins: list[Launch] = field(default_factory=list)  # MindSpore knows them by id until it has finished
    parsed: bool = False
    refusal: ConfigError | None = None


class _Thread(threading.local):
    run: _Run | None = None


_thread = _Thread()
_graphs: dict[str, Graph] = {}
_compilation: _Compilation | None = None  # not for one thread: the compiler reads each branch on a thread of its own
_compiler = threading.RLock()
_FUNCTION = "_safeops_function"  # on a parser, what it was given


def is_running() -> bool:
    return _thread.run is not None


def is_root(function: Any) -> bool:
    """Whether the graph being compiled is this decorated function's own, which `_run` checks from the host."""
    root = _compilation.root if _compilation else None
    same_owner = getattr(root, "__self__", None) is getattr(function, "__self__", None)
    return same_owner and decoration.find(root) is decoration.find(function)


def _parsing(original: Launch) -> Launch:
    def __init__(parser: Any, fn: Any, *args: Any, **kwargs: Any) -> None:
        compilation = _compilation
        if compilation is not None:
            try:
                twins = [twin for reader in readers if (twin := reader(compilation.graph, fn)) is not None]
            except ConfigError as error:  # the compiler would bury it in an error of its own
                compilation.refusal = error
                raise
            compilation.parsed = True
            compilation.twins += twins
            fn = twins[0] if twins else fn
            setattr(parser, _FUNCTION, fn)
        original(parser, fn, *args, **kwargs)

    return __init__


def _editing(original: Launch) -> Launch:
    def parse(parser: Any) -> Any:
        tokens, tree = original(parser)
        build, function = building.current, getattr(parser, _FUNCTION, None)
        if build is None or function is None or tree is None:
            return tokens, tree
        try:
            return tokens, build.variables.copy().run(rewriting.edited, parser, function, tree)
        except Exception as error:
            build.doubts.append((parser.function_name, f"safeops could not read it ({error!r}), which is a bug"))
            return tokens, tree

    return parse


def _new_build(root: Any) -> GraphBuild | None:
    """None for a graph that is to be MindSpore's own. With no policy, a decorator in it may ask for checks."""
    policy, scope = programs.policy_in_force(), state.current()
    if (scope.policy if scope is not None and scope.checks else scopes.policy_for({})).disables([catalog.COMPILED]):
        return None
    if internals.has_peers() and internals.shards_graphs():
        if policy is not None:
            programs.say_unchecked(BACKEND.name, "compiled code", "MindSpore splits its graphs among the ranks")
        return None
    alone = nesting.thread.stepping or isinstance(getattr(root, "__self__", None), internals.optimizer_bases())
    return GraphBuild(policy, in_loss=scope is not None and scope.in_loss, is_optimizer_alone=alone)


def _compiled(compilation: _Compilation | None, compile: Callable[[], Any]) -> Any:
    global _compilation
    outer = _compilation, building.current
    _compilation, building.current = compilation, compilation.build if compilation else None
    try:
        with nesting.unguarded():  # the compiler runs ops of its own on constants
            return compile()
    except Exception:
        if compilation is not None and compilation.refusal is not None:
            raise compilation.refusal from None
        raise
    finally:
        _compilation, building.current = outer


def _compiling(original: Launch) -> Launch:
    """MindSpore calls this before every run, and mostly finds the graph in its cache."""

    def compile(executor: Any, *args: Any, **kwargs: Any) -> Any:
        def own() -> Any:
            return original(executor, *args, **kwargs)

        with _compiler:
            if "export" in kwargs.get("phase", ""):  # the file must hold the user's model and nothing of ours
                return _compiled(None, own)
            run, is_nested = _thread.run, _compilation is not None
            root = run.root if run else getattr(args[0], "construct", None)
            compilation = _Compilation(root, _new_build(root))
            with caches.kept_apart(compilation.build):
                result, compilation = _compiled_safely(compilation, own)
            phase = result[0] if isinstance(result, tuple) else result
            if compilation.parsed or phase not in _graphs:
                _keep(phase, compilation, executor)
        if run is not None and not is_nested:
            run.start(_graphs[phase])
        return result

    return compile


def _compiled_safely(compilation: _Compilation, compile: Callable[[], Any]) -> tuple[Any, _Compilation]:
    """If the graph does not compile with our edits, it is compiled without. An error then is MindSpore's own."""
    root = compilation.root
    try:
        return _compiled(compilation, compile), compilation
    except Exception as error:
        if compilation.refusal or compilation.build is None or not compilation.build.is_edited:
            raise
        reason = _gist(error)
    compilation = _Compilation(root, None)
    result = _compiled(compilation, compile)
    programs.say_unchecked(BACKEND.name, _name(root), f"it does not compile with them ({reason})")
    return result, compilation


def _gist(error: Exception) -> str:
    """MindSpore's errors are in sections, between rules of dashes, and end in two long call stacks."""
    text = re.split(r"- (?:The Traceback|C\+\+ Call Stack|Framework)", str(error))[0]
    return " ".join(word for word in text.split() if word.strip("-"))[:300] or type(error).__name__


def _name(root: Any) -> str:
    owner = getattr(root, "__self__", None)
    return f"the graph of {getattr(root, '__qualname__', 'a function') if owner is None else type(owner).__name__}"


def _keep(phase: str, compilation: _Compilation, executor: Any) -> None:
    for gone in [known for known, graph in _graphs.items() if graph.checks and not internals.has_graph(known)]:
        del _graphs[gone]
    graph, build = compilation.graph, compilation.build
    _graphs[phase] = graph
    if build is None or build.any_policy is None:
        return
    build.finish()
    graph.checks = CheckedRuns(build) if build.record.counts else None
    policy = build.policy
    # With some ops left out on purpose, an index with no clamp proves nothing.
    if (
        policy
        and build.may_hide_ops
        and policy.guards_device(*device_types())
        and policy.settings.disable.isdisjoint(catalog.OPS)
    ):
        with attempt("mindspore", ["compiled code"]):
            build.doubts += unseen.in_graph(*internals.described_graph(executor, phase))
    for what, reason in build.doubts:
        programs.say_unchecked(BACKEND.name, what, reason)


def _run(root: Any, launch: Launch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def watched(*args: Any, **kwargs: Any) -> Any:
        outer, run, result = _thread.run, _Run(root), None
        _thread.run = run
        try:
            # In its phases for serving, MindSpore goes straight to a graph that it has compiled.
            if (known := _graphs.get(internals.served_phase(getattr(root, "__self__", None)) or "")) is not None:
                run.start(known)
            return (result := launch(*args, **kwargs))
        finally:
            _thread.run = outer
            run.end(result)  # after a failure too: a fault that the graph noted came first

    found = decoration.find(root)
    if found is None:
        return watched(*args, **kwargs)
    if type(root) is types.MethodType:  # the decorator saw the plain function, which takes `self`
        return _decorated(found, lambda _, *args, **kwargs: watched(*args, **kwargs))(root.__self__, *args, **kwargs)
    return _decorated(found, watched)(*args, **kwargs)


def _decorated(outermost: Decoration, function: Launch) -> Launch:
    inner = decoration.find(outermost.function)
    return outermost.around(function if inner is None else _decorated(inner, function))


def _running_cell(original: Launch) -> Launch:
    def compile_and_run(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _run(self.construct, types.MethodType(original, self), args, kwargs)

    return compile_and_run


def _serving_cell(original: Launch) -> Launch:
    def _predict(self: Any, *args: Any, **kwargs: Any) -> Any:
        if internals.served_phase(self) is None:
            return original(self, *args, **kwargs)
        return True, _run(self.construct, lambda *args, **kwargs: original(self, *args, **kwargs)[1], args, kwargs)

    return _predict


def _running_function(original: Launch) -> Launch:
    def __call__(executor: Any, *args: Any, **kwargs: Any) -> Any:
        launch = types.MethodType(original, executor)
        if executor.obj is None:
            return _run(executor.fn, launch, args, kwargs)
        method = getattr(executor.obj, executor.fn.__name__, None)
        return _run(method, types.MethodType(launch, args[0]), args[1:], kwargs)

    return __call__


def _capturing_bytecode(original: Launch) -> Launch:
    def __call__(self: Any, function: Any) -> Any:
        eager.say_unchecked("bytecode")
        return original(self, function)

    return __call__


def _loading_graph(original: Launch) -> Launch:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if programs.policy_in_force() is not None:
            programs.say_unchecked(BACKEND.name, "a graph from ms.load", "it has no source to put them into")
        original(self, *args, **kwargs)

    return __init__


def install() -> None:
    with attempt("mindspore", ["compiled code"]):
        parser, functions, cells = internals.parser(), internals.function_executor(), internals.cell_executor()
        patch(nn.Cell, "compile_and_run", _running_cell)
        if hasattr(nn.Cell, internals.SERVING):
            patch(nn.Cell, internals.SERVING, _serving_cell)
        if (capture := internals.bytecode_capture()) is not None:
            patch(capture, "__call__", _capturing_bytecode)
        patch(nn.GraphCell, "__init__", _loading_graph)
        caches.install()
        patch(functions, "__call__", _running_function)
        patch(functions, "compile", _compiling)
        patch(cells, "compile", _compiling)
        patch(parser, "parse", _editing)
        patch(parser, "__init__", _parsing)  # last: a twin is no use unless its runs are watched
