"""Tell what an expression in a function's source names, without running any of it."""

from __future__ import annotations

import ast
import inspect
import os
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import mindspore as ms
from mindspore import nn

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.bindings import indexing
from safeops._backends.mindspore.intercept import eager

UNKNOWN: Any = object()
_HOME = os.path.join(os.path.dirname(ms.__file__), "")
_MOST_ALIASES = 6
_NUMBER = ast.Constant(0)
_reaching: dict[types.CodeType, bool] = {}  # not by function, whose closure may hold a model


class Instance(NamedTuple):
    """An object that the function makes of this class."""

    kind: type


class Item(NamedTuple):
    """One of the layers in a container."""

    container: Any


def is_mindspores(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and code.co_filename.startswith(_HOME)


def _named(function: Any) -> Iterator[Any]:
    """Every global, and every attribute of a global module, that a function's code may name."""
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    names = {name for code in codes for name in code.co_names}
    spaces = [function.__globals__]
    for space in spaces:
        for value in (space[name] for name in names if name in space):
            if not inspect.ismodule(value):
                yield value
            elif value.__name__.startswith("mindspore") and all(vars(value) is not known for known in spaces):
                spaces.append(vars(value))
    yield from filter(None, map(internals.compiled_method, names & indexing.COMPILED_METHODS))


def _reaches(function: Any) -> bool:
    queue, known = [function], {function}
    for caller in queue:
        for value in _named(caller):
            if eager.guard_of_primitive(value if inspect.isclass(value) else type(value)):
                return True
            if inspect.isfunction(value) and is_mindspores(value):
                if value in eager.functions:
                    return True
                value = inspect.unwrap(value)
                if inspect.isfunction(value) and value not in known:
                    known.add(value)
                    queue.append(value)
    return False


def reaches_fragile_op(function: Any) -> bool:
    """Whether one of MindSpore's functions may end in a guarded primitive. A needless yes costs only time."""
    if not inspect.isfunction(function) or not is_mindspores(function) or internals.is_replaced_by_compiler(function):
        return False
    own = inspect.unwrap(function)
    if own.__code__ not in _reaching:
        _reaching[own.__code__] = _reaches(own)
    return _reaching[own.__code__]


def may_be_fragile(callee: Any) -> bool:
    return bool(eager.guard_of_primitive(type(callee)) or eager.guard_of_function(callee) or reaches_fragile_op(callee))


class Names:
    """Those of one function."""

    def __init__(self, parser: Any, tree: ast.AST, owner: Any) -> None:
        self._spaces = (parser.closure_namespace, parser.global_namespace)
        self._given: dict[str, list[ast.AST | None]] = {}  # each value that a local is given, or None for any
        self.parameters: set[str] = set()
        stored: dict[ast.AST, ast.AST] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.Assign):
                stored.update((target, node.value) for target in node.targets)
            elif isinstance(node, (ast.For, ast.comprehension)):
                stored.update(_loop_variables(node.target, node.iter))
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._given.setdefault(node.id, []).append(stored.get(node))
            elif isinstance(node, ast.arg):
                self._given.setdefault(node.arg, []).append(None)
                self.parameters.add(node.arg)
            elif isinstance(node, ast.FunctionDef) and node is not getattr(tree, "body", [None])[0]:
                self._given.setdefault(node.name, []).append(None)
        self._self = {} if owner is None else dict.fromkeys(parser.fn.__code__.co_varnames[:1], owner)

    def resolve(self, node: ast.AST | None, depth: int = 0) -> Any:
        if isinstance(node, ast.Name):
            return self._variable(node.id, depth)
        if isinstance(node, ast.Attribute):
            owner = self.resolve(node.value, depth)
            is_plain = owner is not UNKNOWN and not isinstance(owner, (ms.Tensor, Instance, Item))
            return getattr(owner, node.attr, UNKNOWN) if is_plain else UNKNOWN
        if isinstance(node, ast.Subscript):
            container = self.resolve(node.value, depth)
            return Item(container) if isinstance(container, (nn.CellList, nn.SequentialCell)) else UNKNOWN
        if isinstance(node, ast.Call):
            callee = self.resolve(node.func, depth)
            if callee is internals.primitive_cache() and node.args:
                return self.resolve(node.args[0], depth)
            return Instance(callee) if inspect.isclass(callee) else UNKNOWN
        return UNKNOWN

    def _variable(self, name: str, depth: int) -> Any:
        if name in self._self:
            return self._self[name]
        if name in self._given:
            first, *others = self._given[name]
            return UNKNOWN if others or depth > _MOST_ALIASES else self.resolve(first, depth + 1)
        for space in self._spaces:
            if name in space:
                try:
                    return space[name]
                except NameError:  # a closure's variable that has no value yet
                    break
        return UNKNOWN

    def candidates(self, node: ast.AST) -> list[Any]:
        """What it names, or for a variable that is set in several places, what each of those does."""
        given = self._given.get(getattr(node, "id", ""), ())
        return [self.resolve(value, 1) for value in given] if len(given) > 1 else [self.resolve(node)]

    def may_hold_tensor(self, node: ast.AST | None, depth: int = 0) -> bool:
        """For a subscript. MindSpore checks constant numbers itself."""
        if isinstance(node, (ast.Tuple, ast.List)):
            return any(self.may_hold_tensor(item, depth) for item in node.elts)
        if isinstance(node, ast.BinOp):
            return self.may_hold_tensor(node.left, depth) or self.may_hold_tensor(node.right, depth)
        if isinstance(node, ast.UnaryOp):
            return self.may_hold_tensor(node.operand, depth)
        if isinstance(node, (ast.Constant, ast.Slice, ast.JoinedStr)):
            return False
        if isinstance(node, ast.Name) and node.id in self._given and depth < _MOST_ALIASES:
            return any(self.may_hold_tensor(value, depth + 1) for value in self._given[node.id])
        if isinstance(node, ast.Call) and self.resolve(node.func) is len:
            return False
        found = self.resolve(node)
        return found is UNKNOWN or isinstance(found, (ms.Tensor, Instance, tuple, list))


def _loop_variables(target: ast.AST, values: ast.expr) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each variable of a loop, with an expression like those that it takes."""
    called, args = (getattr(values.func, "id", None), values.args) if isinstance(values, ast.Call) else (None, [])
    if called == "range":
        yield target, _NUMBER
    elif called == "enumerate" and args and isinstance(target, ast.Tuple) and len(target.elts) == 2:
        yield target.elts[0], _NUMBER
        yield from _loop_variables(target.elts[1], args[0])
    else:
        yield target, ast.Subscript(values, _NUMBER, ast.Load())
