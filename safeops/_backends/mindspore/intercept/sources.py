"""Functions whose source MindSpore's parser can read, although the user's files do not hold it in that form."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import linecache
import os
import tempfile
import textwrap
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Callable

from safeops._core.errors import ConfigError


@functools.cache
def _folder(process: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="safeops-")


def _publish(source: str) -> str:
    """A file that holds `source` until exit. `linecache` is not enough: the compiler's C++ opens it too."""
    path = Path(_folder(os.getpid()).name, f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.py")
    path.parent.mkdir(mode=0o700, exist_ok=True)  # a long run may outlive its temporary files
    path.write_text(source, encoding="utf-8")
    return str(path)


def define(name: str, parameters: str, body: Sequence[str], closure: Mapping[str, Any]) -> Callable[..., Any]:
    """The parser looks for globals in a real module, so the function gets its values as a closure."""
    function = f"def {name}({parameters}):\n" + textwrap.indent("\n".join(body), "    ")
    source = f"def make({', '.join(closure)}):\n{textwrap.indent(function, '    ')}\n    return {name}\n"
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, _publish(source), "exec"), namespace)
    made: Callable[..., Any] = namespace["make"](**closure)
    return made


def _traits(code: types.CodeType) -> tuple[Any, ...]:
    constants = [repr(value) for value in code.co_consts if not isinstance(value, (types.CodeType, str))]
    return code.co_varnames, code.co_names, code.co_freevars, constants


def _compiled(node: ast.Lambda, like: types.CodeType) -> types.CodeType:
    code = compile(f"lambda {', '.join(like.co_freevars)}: {ast.unparse(node)}", "<lambda>", "eval")
    for _ in range(2):
        code = [value for value in code.co_consts if isinstance(value, types.CodeType)][-1]
    return code


def parseable(callback: Any) -> Any:
    """A lambda as a `def`. The parser takes a lambda only if it stands alone on its line, and ours never do."""
    if not inspect.isfunction(callback) or callback.__code__.co_name != "<lambda>":
        return callback
    code = callback.__code__
    tree = ast.parse("".join(linecache.getlines(code.co_filename, callback.__globals__)))
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
    for tell_apart in (_traits, lambda code: (code.co_code, code.co_consts)):
        if len(nodes) > 1:
            nodes = [node for node in nodes if tell_apart(_compiled(node, code)) == tell_apart(code)]
    if not nodes:
        raise ConfigError(
            f"safe_loss: MindSpore compiles this loss, and the lambda at {code.co_filename}:{code.co_firstlineno} "
            "has no source to compile. Pass a function that a file defines with `def`."
        )
    source = f"def callback({ast.unparse(nodes[0].args)}):\n    return {ast.unparse(nodes[0].body)}\n"
    moved = code.replace(co_filename=_publish(source), co_firstlineno=1, co_name="callback")
    return types.FunctionType(moved, callback.__globals__, "callback", callback.__defaults__, callback.__closure__)
