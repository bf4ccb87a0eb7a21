"""Mark the code that Inductor writes under our checks, and say so when code without that mark is loaded."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable

from safeops._backends.torch import internals
from safeops._backends.torch.intercept import fusing, hooking
from safeops._core import patching

_Original = Callable[..., Any]
_MARK = "# Compiled with the checks of safeops."  # a graph may need none, and must then load without safeops
_IS_CHECKED = re.compile(rf"^{re.escape(_MARK)}$|^import safeops\._compiled$|\"safeops::", re.MULTILINE)


def _write_header(original: _Original, writer: Any, /) -> None:
    """The code may be saved, and loaded by a process in which nothing else defines our ops."""
    original(writer)
    with fusing.forgiving("a graph"):
        ops = (node.target for node in fusing.nodes_of(internals.graph_being_written()))
        if any(getattr(op, "namespace", None) == "safeops" for op in ops):
            writer.imports.writeline("import safeops._compiled")
        elif fusing.thread.fuser is not None:
            writer.imports.writeline(_MARK)


@functools.cache
def mark_from_now_on() -> None:
    patching.wrap(*internals.code_writer(), _write_header)


def _load_graph(
    why_unfit: Callable[[], str | None], original: _Original, graph: Any, /, *args: Any, **kwargs: Any
) -> Any:
    fusing.thread.reached_inductor = True
    with fusing.forgiving("a saved graph"):
        # A backward graph is compiled later than its forward graph, which speaks for both.
        if fusing.thread.fuser is None and not internals.is_backward_graph(graph):
            if (reason := why_unfit()) is not None:
                hooking.say_unguarded(f"compiled code is not checked, because {reason}")
            elif _IS_CHECKED.search(graph.source_code):
                hooking.expect_devices(graph.device_types)
            else:
                hooking.say_unguarded(
                    "compiled code was loaded ready-made without checks, and runs unchecked",
                    "Delete the saved file or the server's compile cache, and compile it again with safeops enabled",
                )
    return original(graph, *args, **kwargs)


def _load_export(original: _Original, /, *args: Any, **kwargs: Any) -> Any:
    hooking.say_unguarded(
        "a model that was compiled ahead of time was loaded ready-made, and runs unchecked",
        "Check its inputs before each call, or use torch.compile",
    )
    return original(*args, **kwargs)


def install(why_unfit: Callable[[], str | None]) -> None:
    """`why_unfit` gets the process ready to run checks in graphs, native ones included, or says why it cannot."""
    hooking.wrap_on_import(internals.GRAPH_LOADER, functools.partial(_load_graph, why_unfit))
    for loader in internals.EXPORT_LOADERS:
        hooking.wrap_on_import(loader, _load_export)
