"""Read a function's or a Triton kernel's source, to see whether a replaced argument could do lasting harm.

A waiting mode hands the code a copy of each checked argument, with bad values moved into range. That is wrong if the
code writes to the argument, since the write would go to the copy. It is also wrong if the code writes at those
positions into memory that it was given, since a moved position is someone else's. Such code is checked at once.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from safeops._core.catalog import FRAMEWORKS
from safeops._core.checks.parameters import POSITIONS, ParameterCheck

# What a name may hold: a checked argument or its `into`, other memory that outlives the call, and checked positions.
_NAMED, _GIVEN, _POSITION = "named", "given", "position"
_Traits = frozenset[str]
_NOTHING: _Traits = frozenset()
_DEEPEST = 4
_KNOWN = (*FRAMEWORKS, "numpy", "triton")  # the names of their functions say whether they write
_SIZES = frozenset(["shape", "size", "stride", "numel", "dim", "ndim", "dtype", "device", "element_size"])
_VIEWING = """view view_as reshape reshape_as flatten unflatten ravel contiguous detach squeeze unsqueeze t transpose
    permute narrow select expand to long int make_block_ptr advance make_tensor_descriptor multiple_of"""
_VIEWS = frozenset(_VIEWING.split())


def may_write(function: Any, checks: Sequence[ParameterCheck]) -> bool:
    traits: dict[str, _Traits] = {}
    for check in checks:
        position = {_POSITION} if check.kind in POSITIONS else set()
        traits[check.argument] = traits.get(check.argument, _NOTHING) | {_NAMED, *position}
        if isinstance(check.into, str):
            traits[check.into] = traits.get(check.into, _NOTHING) | {_NAMED}
    try:
        return _Body(function, traits, frozenset({_GIVEN}), _DEEPEST).writes()
    except Exception:  # source that we misread must not fail the call, and waiting for a check is always sound
        return True


def source_function(code: Any) -> Any:
    """The Python function beneath wrappers, and beneath Triton's `jit`, `autotune` and `heuristics`."""
    while is_kernel(code):
        code = code.fn
    return inspect.unwrap(code)


def is_kernel(code: Any) -> bool:
    return any(
        base.__name__ == "KernelInterface" and base.__module__.startswith("triton.") for base in type(code).__mro__
    )


class _Body:
    """One function. Within a loop or a branch the order is ignored, so a name has every trait that it gets there."""

    def __init__(self, code: Any, traits: Mapping[str, _Traits], common: _Traits, depth: int) -> None:
        self._function, self._in_kernel, self._depth = source_function(code), is_kernel(code), depth
        try:
            definition = ast.parse(textwrap.dedent(inspect.getsource(self._function))).body[0]
        except (OSError, TypeError, SyntaxError):  # it is compiled, or was typed at a prompt
            definition = ast.Pass()
        self._statements = definition.body if isinstance(definition, ast.FunctionDef) else [definition]
        nodes = list(ast.walk(definition))
        own = [node.arg for node in nodes if isinstance(node, ast.arg)]
        assigned = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        self._traits = {**dict.fromkeys(assigned, _NOTHING), **{n: traits.get(n, _NOTHING) | common for n in own}}

    def writes(self) -> bool:
        for statement in self._statements:
            nodes, is_plain = list(ast.walk(statement)), isinstance(statement, ast.Assign)
            while not is_plain and self._follow_assignments(nodes):
                pass
            if any(map(self._is_harmful, nodes)):
                return True
            pairs = _assignments(statement) if is_plain else ()
            self._traits.update({name.id: self._of(value) for name, value in pairs if isinstance(name, ast.Name)})
        return False

    def _follow_assignments(self, nodes: Sequence[ast.AST]) -> bool:
        before = dict(self._traits)
        for node in nodes:
            for target, value in _assignments(node):
                if isinstance(target, ast.Name):
                    is_update = isinstance(node, ast.AugAssign) and not self._in_kernel
                    self._traits[target.id] |= self._of(value) & {_POSITION} if is_update else self._of(value)
        return self._traits != before

    def _of(self, node: ast.AST) -> _Traits:
        return self._memory(node) | ({_POSITION} if self._has_position(node) else _NOTHING)

    def _has_position(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return _POSITION in self._traits.get(node.id, _NOTHING)
        if isinstance(node, ast.Attribute) and node.attr in _SIZES:
            return False
        return any(map(self._has_position, ast.iter_child_nodes(node)))

    def _memory(self, node: ast.AST) -> _Traits:
        """Whose memory an expression may refer to. A name that is not the function's own is a global."""
        parts: list[ast.AST] = []
        if isinstance(node, ast.Name):
            return self._traits.get(node.id, frozenset({_GIVEN})) - {_POSITION}
        if isinstance(node, ast.Attribute) and node.attr not in _SIZES:
            parts = [node.value]
        elif isinstance(node, ast.Subscript):  # indexing by a tensor makes a copy
            parts = [] if self._has_position(node.slice) and isinstance(node.ctx, ast.Load) else [node.value]
        elif isinstance(node, ast.BinOp) and self._in_kernel and isinstance(node.op, (ast.Add, ast.Sub)):
            parts = [node.left, node.right]
        elif isinstance(node, ast.IfExp):
            parts = [node.body, node.orelse]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _VIEWS:
            bases = [*node.args[:1], *(word.value for word in node.keywords if word.arg == "base")]
            parts = [node.func.value, *(bases if self._in_kernel else ())]
        return _NOTHING.union(*map(self._memory, parts))

    def _is_harmful(self, node: ast.AST) -> bool:
        for target, places in self._writes_in(node):
            memory = self._memory(target)
            if _NAMED in memory or (_GIVEN in memory and any(map(self._has_position, places))):
                return True
        return self._depth > 0 and isinstance(node, ast.Call) and self._callee_writes(node)

    def _writes_in(self, node: ast.AST) -> Iterator[tuple[ast.AST, Sequence[ast.AST]]]:
        """What a statement or call writes to, and the expressions that choose the place."""
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield node.value, [node.slice]
        elif isinstance(node, ast.AugAssign) and not self._in_kernel:
            yield node.target, []
        elif isinstance(node, ast.Call):
            yield from ((word.value, []) for word in node.keywords if word.arg == "out")
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
            arguments = [*node.args, *(word.value for word in node.keywords)]
            if self._in_kernel and (name == "store" or name.startswith("atomic_")):
                yield from ((pointer, [pointer]) for pointer in arguments[:1])
            if isinstance(node.func, ast.Attribute) and self._resolved(node.func.value) is None:
                if name == "store" or (name.endswith("_") and not name.endswith("__")):  # a method that works in place
                    yield node.func.value, arguments if name != "copy_" else []
            elif name.endswith("_") and not name.endswith("__"):  # the same, as a function
                yield from ((first, arguments[1:]) for first in arguments[:1])

    def _resolved(self, node: ast.AST) -> Any:
        """The module, function or kernel that a name outside the function stands for. It runs none of their code."""
        found = None
        if isinstance(node, ast.Name) and node.id not in self._traits:
            cells = dict(zip(self._function.__code__.co_freevars, self._function.__closure__ or ()))
            try:
                found = cells[node.id].cell_contents if node.id in cells else self._function.__globals__.get(node.id)
            except ValueError:  # the variable is not set yet
                return None
        elif isinstance(node, ast.Attribute) and inspect.ismodule(owner := self._resolved(node.value)):
            found = vars(owner).get(node.attr)
        elif isinstance(node, ast.Subscript):  # `kernel[grid]`
            found = self._resolved(node.value)
        return found if inspect.ismodule(found) or inspect.isfunction(found) or is_kernel(found) else None

    def _callee_writes(self, call: ast.Call) -> bool:
        callee = self._resolved(call.func)
        function = source_function(callee)
        if not inspect.isfunction(function) or str(function.__module__).partition(".")[0] in _KNOWN:
            return False
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        passed = {**dict(zip(names, call.args)), **{word.arg: word.value for word in call.keywords if word.arg}}
        traits = {name: self._of(value) for name, value in passed.items()}
        matters = any(each & {_NAMED, _POSITION} for each in traits.values())
        return matters and _Body(callee, traits, _NOTHING, self._depth - 1).writes()


def _assignments(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    if isinstance(node, ast.For):
        pairs = [(node.target, node.iter)]
    elif isinstance(node, ast.Assign):
        pairs = [(target, node.value) for target in node.targets]
    elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value is not None:
        pairs = [(node.target, node.value)]
    else:
        return
    for target, value in pairs:
        if isinstance(target, ast.Tuple):
            yield from zip(target.elts, value.elts if isinstance(value, ast.Tuple) else [value] * len(target.elts))
        else:
            yield target, value
