"""Compiled code: `ms.jit`, graph mode, and the optimizers, which are compiled in every mode.

The compiler parses source, so it drops every wrapper without a word. Its parser is therefore the place to see what
goes into a graph, and to hand over a checking twin of a function. What was seen is kept, and acted on around each run.
"""

from __future__ import annotations

import threading
import types
from dataclasses import dataclass, field
from typing import Any, Callable, Optional

from mindspore import GRAPH_MODE, nn

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.adapter import BACKEND, cannot, device_types
from safeops._backends.mindspore.intercept.eager import patch
from safeops._core.checks.guards import Launch
from safeops._core.errors import ConfigError
from safeops._core.runtime import decoration, nesting, unchecked
from safeops._core.runtime.decoration import Decoration
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state


@dataclass
class Graph:
    """What to do around each run of one graph. The keys keep out repeats, since a function may be parsed twice."""

    before: dict[object, Callable[[], None]] = field(default_factory=dict)
    after: dict[object, Callable[[], None]] = field(default_factory=dict)
    has_loss: bool = False  # a `safe_loss` is compiled into it


Reader = Callable[[Graph, Any], Optional[Launch]]
readers: list[Reader] = []
"""Each sees every function or method that is compiled, and may return another to compile in its place."""


@dataclass
class _Run:
    root: Any  # what is being called from Python
    graph: Graph | None = None


@dataclass
class _Compilation:
    graph: Graph = field(default_factory=Graph)
    twins: list[Launch] = field(default_factory=list)  # MindSpore knows them by id until it has finished
    parsed: bool = False
    refusal: ConfigError | None = None


class _Thread(threading.local):
    run: _Run | None = None
    compilation: _Compilation | None = None


_thread = _Thread()
_graphs: dict[str, Graph] = {}


def is_root(function: Any) -> bool:
    """Whether the graph being compiled is this decorated function's own, which `_run` checks from the host."""
    root = _thread.run.root if _thread.run else None
    same_owner = getattr(root, "__self__", None) is getattr(function, "__self__", None)
    return same_owner and decoration.find(root) is decoration.find(function)


def _parsing(original: Launch) -> Launch:
    def __init__(parser: Any, fn: Any, *args: Any, **kwargs: Any) -> None:
        compilation = _thread.compilation
        if compilation is not None:
            try:
                twins = [twin for reader in readers if (twin := reader(compilation.graph, fn)) is not None]
            except ConfigError as error:  # the compiler would bury it in an error of its own
                compilation.refusal = error
                raise
            compilation.parsed = True
            compilation.twins += twins
            fn = twins[0] if twins else fn
        original(parser, fn, *args, **kwargs)

    return __init__


def _compiling(original: Launch) -> Launch:
    """MindSpore calls this before every run, and mostly finds the graph in its cache."""

    def compile(*args: Any, **kwargs: Any) -> Any:
        outer, level = _thread.compilation, nesting.thread.level
        compilation = _Compilation()
        # An exported file must hold the user's model and nothing of ours.
        _thread.compilation = None if "export" in kwargs.get("phase", "") else compilation
        nesting.thread.level = nesting.UNGUARDED  # the compiler runs ops of its own on constants
        try:
            result = original(*args, **kwargs)
        except Exception:
            if compilation.refusal is not None:
                raise compilation.refusal from None
            raise
        finally:
            _thread.compilation, nesting.thread.level = outer, level
        phase = result[0] if isinstance(result, tuple) else result
        if compilation.parsed or phase not in _graphs:
            _graphs[phase] = compilation.graph
            if level == nesting.OUTSIDE and not nesting.thread.stepping:  # an optimizer's own graph needs no word
                _warn_of_limits()
                if not compilation.graph.has_loss and _is_users(_thread.run):
                    unchecked.say_compiled("mindspore", "jit or graph mode", "run it in PyNative mode without jit")
        run = _thread.run
        if run is not None and outer is None:
            run.graph = _graphs[phase]
            for action in run.graph.before.values():
                action()
        return result

    return compile


def _is_users(run: _Run | None) -> bool:
    """In PyNative mode, MindSpore compiles some helpers of its own. An export runs nothing."""
    if run is None:
        return False
    return internals.mode() == GRAPH_MODE or not str(getattr(run.root, "__module__", "")).startswith("mindspore.")


def _warn_of_limits() -> None:
    if internals.caches_graphs() and (state.current() is not None or state.policies):
        what = "with the compilation cache on, safe_loss and the end of a schedule go unchecked inside compiled code"
        cannot("guard", what, "Turn the cache off, or put safe_loss around the whole step.")
    scope, (device,) = state.current(), device_types()
    if scope is None or device == "cpu":
        return
    for op in sorted(scope.policy.remedied_ops(BACKEND.name)):
        remedy = scope.policy.remedy(BACKEND.name, [op], device)
        if remedy is not None and remedy.kind == "cpu":
            cannot(op, "the cpu remedy does not reach compiled code", 'There, call set_device("CPU") on the primitive.')


def _run(root: Any, launch: Launch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def watched(*args: Any, **kwargs: Any) -> Any:
        outer, run = _thread.run, _Run(root)
        _thread.run = run
        try:
            return launch(*args, **kwargs)
        finally:
            _thread.run = outer
            # After a failure too: a fault that the graph noted came first, and must not wait for the next run.
            for action in run.graph.after.values() if run.graph else ():
                action()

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


def _running_function(original: Launch) -> Launch:
    def __call__(executor: Any, *args: Any, **kwargs: Any) -> Any:
        launch = types.MethodType(original, executor)
        if executor.obj is None:
            return _run(executor.fn, launch, args, kwargs)
        method = getattr(executor.obj, executor.fn.__name__, None)
        return _run(method, types.MethodType(launch, args[0]), args[1:], kwargs)

    return __call__


def install() -> None:
    with attempt("mindspore", ["compiled code"]):
        parser, functions, cells = internals.parser(), internals.function_executor(), internals.cell_executor()
        patch(nn.Cell, "compile_and_run", _running_cell)
        patch(functions, "__call__", _running_function)
        patch(functions, "compile", _compiling)
        patch(cells, "compile", _compiling)
        patch(parser, "__init__", _parsing)  # last: a twin is no use unless its runs are watched
