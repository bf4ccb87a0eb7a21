"""Edit a function's syntax tree on its way to the compiler.

    x[i]                      ->  x[ask(1, x, i)]
    self.gather(x, i, 0)      ->  call(ask(2, self.gather, x, i, 0))
    ops.gather(x, i, 0)       ->  a copy of ops.gather, which is edited in its turn
    depend(loss, ema())       ->  depend(loss, ema() if ask(3) else True), next to an optimizer's call

Each number stands for an `asking.Answer`. The parser shares its trees through a cache, so no node is changed in place.
"""

from __future__ import annotations

import ast
import copy
import inspect
from typing import Any, TypeVar

from mindspore import Parameter, Tensor, nn, ops

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.adapter import BACKEND
from safeops._backends.mindspore.graphs import asking, building, calls, holding, resolving
from safeops._backends.mindspore.graphs.building import Caller
from safeops._backends.mindspore.graphs.resolving import UNKNOWN, Instance, Item, Names
from safeops._backends.mindspore.intercept import eager, sources
from safeops._core.checks.guards import Guard
from safeops._core.runtime.location import Line

_Node = TypeVar("_Node", bound=ast.AST)
_ASK = "_safeops_ask"
_GRADIENTS = ("mindspore.ops.composite.base", "mindspore.ops.function.grad")


def edited(parser: Any, function: Any, tree: ast.Module) -> ast.Module:
    """`function` is what the parser was given, which may be a method or a wrapper."""
    build, own = building.active(), parser.fn
    owner = function.__self__ if inspect.ismethod(function) else None
    build.differentiates |= own.__module__.startswith(_GRADIENTS)
    is_cell = BACKEND.named_layers(owner) is not None
    if is_cell:
        build.cells.setdefault(id(owner), owner)
    is_users = not resolving.is_mindspores(own) and not own.__module__.startswith("safeops.")
    if own.__name__ == "bprop":  # the compiler reads it when it is too late to give the graph more parameters
        if is_users and _has_fragile_op(Names(parser, tree, owner), tree):
            build.doubts.append((own.__qualname__, "MindSpore compiles a custom gradient after the checks are in"))
        return tree
    if not (is_users or (_has_a_part(function, owner) if is_cell else build.is_copy(function))):
        return tree
    editor = _Editor(parser, function, tree, is_users=is_users)
    result = editor.whole(tree)
    parser.global_namespace.dicts += (editor.added,)  # this parser's view alone: the user's module gains no name
    return result


def _has_fragile_op(names: Names, tree: ast.AST) -> bool:
    def is_fragile(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            method = getattr(node.func, "attr", "")
            return calls.is_fragile_method(method) or any(map(resolving.may_be_fragile, names.candidates(node.func)))
        return isinstance(node, ast.Subscript) and names.may_hold_tensor(node.slice)

    return any(map(is_fragile, ast.walk(tree)))


def _has_a_part(method: Any, cell: Any) -> bool:
    """Whether one of MindSpore's own layers needs editing. Most do not, and this spares reading their source."""
    if (
        _steps(cell)
        or isinstance(cell, (nn.TrainOneStepCell, nn.DistributedGradReducer))
        or method.__func__ in eager.functions
    ):
        return True
    held = [*vars(cell).values(), *vars(cell).get("_primitives", {}).values()]
    return any(map(resolving.may_be_fragile, [method.__func__, *held]))


def _with(node: _Node, **fields: Any) -> _Node:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _located(new: _Node, old: ast.AST) -> _Node:
    """So that MindSpore's own errors, and its fallback to Python, see the user's text."""
    for part in ast.walk(new):
        if isinstance(part, (ast.expr, ast.stmt, ast.arg, ast.arguments)) and not hasattr(part, "first_token"):
            vars(part).update(first_token=old.first_token, last_token=old.last_token)  # type: ignore[attr-defined]
            ast.copy_location(part, old)
    return new


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _ask(answer: asking.Answer, *args: ast.expr) -> ast.Call:
    return ast.Call(_name(_ASK), [ast.Constant(asking.register(answer)), *args], [])


def _has_call(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Call) for part in ast.walk(node))


class _Editor:
    def __init__(self, parser: Any, function: Any, tree: ast.Module, *, is_users: bool) -> None:
        self._build, self._parser, self._function, self._is_users = building.active(), parser, function, is_users
        self._owner = function.__self__ if inspect.ismethod(function) else None
        self._context, self._names = self._build.context(function), Names(parser, tree, self._owner)
        self.added: dict[str, Any] = {_ASK: asking.ask}
        callees = (self._names.resolve(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
        self._is_optimizer = isinstance(self._owner, internals.optimizer_bases())
        self._steps = not self._is_optimizer and any(map(_steps, callees))
        # MindSpore's own optimizers look up nothing but their schedules, which `tables` clamps.
        self._checks = is_users or not (self._is_optimizer or isinstance(self._owner, internals.schedule_bases()))

    def _caller(self, node: ast.AST | None) -> Caller:
        number = getattr(node, "lineno", 1) + self._parser.line_offset - 1
        return Caller(self._context, Line(self._parser.filename, number))

    def whole(self, tree: ast.Module) -> ast.Module:
        definition = tree.body[0]
        if not isinstance(definition, ast.FunctionDef):  # a lambda
            return self._visit(tree)  # type: ignore[no-any-return]
        entry = self._entry(definition)
        body = [*entry, *map(self._visit, definition.body)]
        if self._is_optimizer and definition.name == "construct" and not self._build.is_optimizer_alone:
            body = self._gated(definition, body)
        return _with(tree, body=[_with(definition, body=body), *tree.body[1:]])

    def _entry(self, definition: ast.FunctionDef) -> list[ast.stmt]:
        """What comes before the function's own statements."""
        owner = () if self._owner is None else (self._owner,)
        if (
            isinstance(self._owner, nn.DistributedGradReducer)
            and definition.name == "construct"
            and internals.has_peers()
        ):
            return [_located(ast.Expr(_ask(holding.vote)), definition)]
        guard, _ = eager.functions.get(getattr(self._function, "__func__", None), (None, None))
        if guard is None:
            return []
        given = definition.args
        keywords = [each.arg for each in given.kwonlyargs]
        names = [*(each.arg for each in (*given.posonlyargs, *given.args)[len(owner) :]), *keywords]
        caller = self._caller(definition)
        inside = building.FunctionContext(self._context.policy, callers=[caller._replace(line=None)], is_checked=True)
        inside.on_host, self._context = calls.is_remedied(guard, caller), inside
        targets = ast.Tuple([ast.Name(name, ast.Store()) for name in names], ast.Store())
        checked = _ask(calls.Screening(caller, keywords, guard, None, owner), *map(_name, names))
        return [_located(ast.Assign([targets], checked), definition)]

    def _gated(self, definition: ast.FunctionDef, body: list[ast.stmt]) -> list[ast.stmt]:
        gate = holding.StepGate(self._caller(definition), self._owner)

        def returning(node: Any) -> Any:
            if isinstance(node, ast.Return):
                return _with(node, value=_located(_ask(gate.passed, node.value or ast.Constant(None)), node))
            return node if isinstance(node, (ast.FunctionDef, ast.expr)) else _mapped(node, returning)

        ending = [] if isinstance(body[-1], ast.Return) else [_located(ast.Return(None), definition)]
        gradients = [_name(each.arg) for each in definition.args.args[1:2]]
        held = ast.Return(_ask(gate.held))
        return [
            _located(ast.If(_ask(gate.is_open, *gradients), list(map(returning, [*body, *ending])), [held]), definition)
        ]

    def _visit(self, node: Any) -> Any:
        if isinstance(node, (ast.Assign, ast.AugAssign)) and (target := self._written_parameter(node)) is not None:
            use = calls.SubscriptUse(self._caller(target), writes=True)
            write = _with(node, value=self._visit(node.value))
            return _located(ast.If(_ask(use.may_write, target.value, self._visit(target.slice)), [write], []), node)
        new = _mapped(node, self._visit)
        if isinstance(node, ast.Subscript):
            return self._subscript(node, new)
        if isinstance(node, ast.Call):
            return self._call(node, new)
        if isinstance(node, ast.Expr) and self._is_update(node.value):
            gate = holding.StepGate(self._caller(node))
            return _located(ast.If(_ask(gate.is_open), [new], []), node)
        return new

    def _written_parameter(self, node: ast.Assign | ast.AugAssign) -> ast.Subscript | None:
        target, *others = node.targets if isinstance(node, ast.Assign) else [node.target]
        if others or not isinstance(target, ast.Subscript) or not self._is_users or self._context.policy is None:
            return None
        is_parameter = isinstance(self._names.resolve(target.value), Parameter)
        return target if is_parameter and self._names.may_hold_tensor(target.slice) else None

    def _is_update(self, node: ast.AST) -> bool:
        """A call whose result is not used, in a function that steps an optimizer: an average, or an accumulation."""
        if not self._steps or not isinstance(node, ast.Call):
            return False
        callee = self._names.resolve(node.func)
        is_plain = callee is UNKNOWN or inspect.isbuiltin(callee) or callee is ops.depend
        return not is_plain and not isinstance(callee, (*internals.optimizer_bases(), ops.Depend))

    def _subscript(self, old: ast.Subscript, node: ast.Subscript) -> ast.expr:
        base, reads = self._names.resolve(old.value), isinstance(old.ctx, ast.Load)
        if not self._is_users or self._context.policy is None or not self._names.may_hold_tensor(old.slice):
            return node
        if not (base is UNKNOWN or isinstance(base, (Tensor, Instance))):
            return node
        use = calls.SubscriptUse(self._caller(old), writes=not reads)
        if reads and _has_call(node.value):  # it is named twice, and must run once
            lookup = self._helper("number, x, i", "x[ask(number, x, i)]", ask=asking.ask)
            return _located(_with(_ask(use, node.value, node.slice), func=lookup), old)
        if not reads and _has_call(old.value):
            self._build.doubts.append((f"the write at {use.caller.line}", "its target is the result of a call"))
            return node
        return _located(_with(node, slice=_ask(use, node.value, node.slice)), old)

    def _call(self, old: ast.Call, node: ast.Call) -> ast.expr:
        callee, caller, build = self._names.resolve(old.func), self._caller(old), self._build
        if (callee is ops.depend or isinstance(callee, ops.Depend)) and len(old.args) == 2:
            return self._depend(old, node)
        build.differentiates |= str(getattr(callee, "__module__", "")).startswith(_GRADIENTS)
        if self._context.on_host and inspect.isfunction(callee) and not resolving.is_mindspores(callee):
            return _located(_with(node, func=self._named(build.copy(callee, caller))), old)  # a part of a remedy
        is_users = inspect.isroutine(callee) and not resolving.is_mindspores(callee)
        if is_users or isinstance(callee, Item) or BACKEND.named_layers(callee) is not None:
            for called in callee.container if isinstance(callee, Item) else [callee]:
                build.note_call(caller, called)
            return node
        if self._context.policy is None or not self._checks:
            return node
        binding = eager.guard_of_function(callee)
        build.may_hide_ops |= self._is_users and self._may_hide_op(old, callee)
        if binding is None and resolving.reaches_fragile_op(callee):
            return _located(_with(node, func=self._named(build.copy(callee, caller))), old)
        if any(word.arg is None for word in node.keywords):
            return node
        keywords, args = (
            [str(word.arg) for word in node.keywords],
            [*node.args, *(word.value for word in node.keywords)],
        )
        if binding is not None:
            screened = _ask(calls.Screening(caller, keywords, *binding, (None,) * inspect.isclass(callee)), *args)
            return _located(self._call_with(screened, node, self._bound_function(callee, binding[0], caller)), old)
        if self._may_be_fragile_primitive(old.func):
            return _located(
                self._call_with(_ask(calls.PrimitiveCall(caller, keywords), node.func, *args), node, None), old
            )
        if callee is UNKNOWN and isinstance(node.func, ast.Attribute) and calls.is_fragile_method(node.func.attr):
            return _located(_ask(calls.MethodCall(caller, keywords, node.func.attr), node.func.value, *args), old)
        return node

    def _named(self, function: Any) -> ast.Name:
        name = f"_safeops_function_{id(function)}"
        self.added[name] = self._build.made[name] = function
        return _name(name)

    def _helper(self, parameters: str, result: str, **closure: Any) -> ast.Name:
        """A lambda would do, but in 2.10 a function that has one inside a `for` returns None."""
        return self._named(sources.define("call", parameters, [f"return {result}"], closure))

    def _call_with(self, values: ast.expr, like: ast.Call, callee: Any) -> ast.Call:
        """A call whose arguments come in a tuple, those for keywords last. With no `callee`, that is its first item."""
        first, count = int(callee is None), len(like.keywords)
        args = [f"values[{first + position}]" for position in range(len(like.args))]
        if any(isinstance(argument, ast.Starred) for argument in like.args):
            args = [f"*values[{first}:{-count or ''}]"]
        listed = ", ".join([*args, *(f"{word.arg}=values[{k - count}]" for k, word in enumerate(like.keywords))])
        if callee is not None:
            return ast.Call(self._helper("values", f"callee({listed})", callee=callee), [values], [])
        precision = internals.precision_of(self._owner) if self._parser.fn.__name__ == "construct" else {}
        helper = self._helper("values", f"values[0]({listed})")
        internals.set_precision(self.added[helper.id], precision)
        return ast.Call(helper, [values], [])

    def _bound_function(self, callee: Any, guard: Guard, caller: Caller) -> Any:
        """What to call for a function that has a binding. The ops inside it get their remedies, but no more checks."""
        moves = calls.is_remedied(guard, caller)
        if moves and guard.host is not None:
            return calls.on_host(guard, caller)
        if resolving.reaches_fragile_op(callee):
            return self._build.copy(callee, caller, is_checked=True, on_host=moves)
        return callee

    def _may_hide_op(self, node: ast.Call, callee: Any) -> bool:
        """Whether a fragile op could be called here, or be handed on, with no check."""
        given = [*node.args, *(word.value for word in node.keywords)]
        if any(resolving.may_be_fragile(self._names.resolve(each)) for each in given if not isinstance(each, ast.Call)):
            return True
        if callee is UNKNOWN:
            return not any(hasattr(kind, getattr(node.func, "attr", "")) for kind in (Tensor, list, dict, str))
        return any(word.arg is None for word in node.keywords)

    def _may_be_fragile_primitive(self, node: ast.expr) -> bool:
        if self._is_users and getattr(node, "id", None) in self._names.parameters:
            return True
        kinds = (each.kind if isinstance(each, Instance) else type(each) for each in self._names.candidates(node))
        return any(map(eager.guard_of_primitive, kinds))

    def _depend(self, old: ast.Call, node: ast.Call) -> ast.expr:
        if not self._is_update(old.args[1]):
            return node
        gate = holding.StepGate(self._caller(old))
        update = ast.IfExp(_ask(gate.is_open), _ask(gate.passed, node.args[1]), ast.Constant(True))
        return _located(_with(node, args=[node.args[0], update]), old)


def _steps(callee: Any) -> bool:
    """Whether it is an optimizer, or a Cell around one that is no whole training step."""
    layers = callee.cells() if BACKEND.named_layers(callee) is not None else ()
    is_step = isinstance(callee, nn.TrainOneStepCell)
    return not is_step and any(isinstance(each, internals.optimizer_bases()) for each in (callee, *layers))


def _mapped(node: Any, visit: Any) -> Any:
    """`node`, or a copy of it if `visit` replaces any of its children."""
    changes = {}
    for field, value in ast.iter_fields(node):
        if isinstance(value, ast.AST):
            if (new := visit(value)) is not value:
                changes[field] = new
        elif isinstance(value, list):
            items = [visit(item) if isinstance(item, ast.AST) else item for item in value]
            if any(item is not before for item, before in zip(items, value)):
                changes[field] = items
    return _with(node, **changes) if changes else node
