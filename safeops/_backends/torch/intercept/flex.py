"""Check the lookups in flex attention's score and mask functions, such as `bias[query - key]`.

Those functions become part of one kernel, which cannot hold a check. So each index is worked out before the launch, for
every position that the kernel will visit, and reduced as it is made. If a fault has to wait, the launch gets an empty
block mask, and so makes no lookup at all.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.intercept import fusing, hooking, intervals
from safeops._core.checks import rules, subscripts
from safeops._core.checks.points import Point
from safeops._core.checks.rules import Bound, Rule

_AXES = ("batch", "head", "query", "key")


class _Function(NamedTuple):
    """A traced score or mask function. It takes the score if it is the former, then a position, then its tensors."""

    module: GraphModule
    takes_score: bool

    def parameters(self) -> list[Node]:
        return [node for node in self.module.graph.nodes if node.op == "placeholder"]

    def positions(self) -> list[Node]:
        return self.parameters()[self.takes_score :][: len(_AXES)]

    def reads_score(self, index: Node) -> bool:
        return self.takes_score and self.parameters()[0] in _sources([index])


class _Lookup(NamedTuple):
    node: Node
    table: Node
    subscript: tuple[Any, ...]
    index: Node  # one item of the subscript
    op: str = "index"


def _lookups(function: _Function) -> Iterator[_Lookup]:
    aten = torch.ops.aten
    for node in function.module.graph.nodes:
        if node.target in (operator.getitem, aten.index, aten.index.Tensor):
            op, (table, subscript) = "index", node.args
        elif node.target is torch.nn.functional.embedding:
            op, (subscript, table) = "embedding", node.args[:2]
        elif node.target in (torch.embedding, aten.embedding, aten.embedding.default):
            op, (table, subscript) = "embedding", node.args[:2]
        else:
            continue
        items = tuple(subscript) if isinstance(subscript, (tuple, list)) else (subscript,)
        if node.target in (aten.index, aten.index.Tensor):  # for which None is a whole dimension
            items = tuple(slice(None) if item is None else item for item in items)
        yield from (_Lookup(node, table, items, item, op) for item in dict.fromkeys(filter(_is_index, items)))


def _is_index(item: Any) -> bool:
    value = item.meta.get("example_value", item.meta.get("val")) if isinstance(item, Node) else None
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)


def _sources(nodes: Sequence[Node]) -> set[Node]:
    """These nodes, and all that they are computed from."""
    found, queue = set(nodes), list(nodes)
    for node in queue:
        queue += [source for source in node.all_input_nodes if source not in found]
        found.update(node.all_input_nodes)
    return found


def has_lookups(module: GraphModule, node: Node) -> bool:
    """Whether this call of flex attention has any that can be checked. The log tells of the others."""
    score, mask = (operator.attrgetter(each.target)(module) for each in (node.args[3], node.args[4][-1]))
    found = False
    for function in (_Function(score, True), _Function(mask, False)):
        for lookup in _lookups(function):
            if function.reads_score(lookup.index):
                what = "a lookup in flex attention is not checked, because its index depends on the score"
                hooking.say_unguarded(what, "Clamp the index")
            else:
                found = True
    return found


def attend(query: Tensor, key: Tensor, value: Tensor, score: GraphModule, blocks: Any, *rest: Any) -> Any:
    """Takes the place of flex attention's op, in the graph that is about to be traced."""
    with fusing.forgiving("flex attention"):
        _, options, score_tensors, mask_tensors = rest
        mask = internals.BlockLists(blocks)
        launch = _Launch(query, key, mask, options)
        verdicts = [
            *launch.check(_Function(score, True), score_tensors),
            *launch.check(_Function(blocks[-1], False), mask_tensors),
        ]
        if verdicts:
            blocks = mask.emptied_unless(functools.reduce(operator.and_, verdicts))
    return internals.flex_attention()(query, key, value, score, blocks, *rest)


class _Launch:
    def __init__(self, query: Tensor, key: Tensor, mask: internals.BlockLists, options: dict[str, Any]) -> None:
        self._sizes, self._mask, self._device = (*query.shape[:3], key.shape[2]), mask, query.device
        # FlashAttention may ignore the block mask, and the CPU's kernel for one query cannot take an empty one.
        self._at_once = options.get("BACKEND") == "FLASH" or (query.is_cpu and BACKEND.surely(query.shape[2] == 1))

    def check(self, function: _Function, tensors: Sequence[Any]) -> Iterator[Tensor]:
        """Emit the checks of a function's lookups. Each gives a flag, which is false if its fault is waiting."""
        for lookup in _lookups(function):
            if function.reads_score(lookup.index):
                continue
            sources = _sources([lookup.index])
            axes = [axis for axis, node in enumerate(function.positions()) if node in sources]
            indices, limits = self._evaluate(function, tensors, lookup, axes)
            for rule in limits:
                if not fusing.holds(rule, intervals.of(internals.node_behind(indices))):
                    yield from self._check(lookup, rule, indices, axes, self._visited(axes, function.takes_score))

    def _check(
        self, lookup: _Lookup, rule: Rule, indices: Tensor, axes: list[int], visited: Tensor
    ) -> Iterator[Tensor]:
        visited = visited[(..., *[None] * (indices.dim() - len(axes)))]
        values, named = torch.where(visited, indices, 0), [axis for axis in axes if axis != 3 or 2 not in axes]
        if values.dim() > len(named):  # keep each query's worst, so that nothing of size queries x keys is stored
            rest = list(range(len(named), values.dim()))
            most = values.amax(rest)
            values = torch.where(most >= rule.high, most, values.amin(rest))
        names = ", ".join(_AXES[axis] for axis in named)
        rule = rule._replace(argument=f"({names})" if len(named) > 1 else names or "every position")
        point = fusing.placed(Point(lookup.op, rule), {**internals.traced_node_meta(), **_traced_at(lookup.node)})
        passed = fusing.emit(Bound(rule._replace(at_once=self._at_once), values, values), point)
        yield (passed == values).all()

    def _along(self, axis: int) -> Tensor:
        return torch.arange(self._sizes[axis], device=self._device)

    def _evaluate(
        self, function: _Function, tensors: Sequence[Any], lookup: _Lookup, axes: list[int]
    ) -> tuple[Tensor, list[Rule]]:
        """A lookup's index, with a dimension for each axis that it depends on, and the ranges that it must keep."""
        parameters = function.parameters()
        limits: list[Rule] = []

        def at(*position: Tensor) -> Tensor:
            zero = torch.zeros((), dtype=torch.int64, device=self._device)
            given = dict.fromkeys(parameters, zero)
            given.update(zip((function.positions()[axis] for axis in axes), position))
            given.update(zip(parameters[function.takes_score + len(_AXES) :], tensors))
            evaluation = _Evaluation(function, given)
            limits[:] = _ranges(lookup, evaluation.value_of(lookup.table))
            return evaluation.value_of(lookup.index).long()

        mapped = at
        for axis in reversed(axes):
            mapped = torch.vmap(mapped, tuple(0 if each == axis else None for each in axes))
        with torch.no_grad(), internals.subscripts_under_vmap():
            return mapped(*map(self._along, axes)), limits

    def _visited(self, axes: list[int], with_full_blocks: bool) -> Tensor:
        """Along these axes: the positions at which the kernel calls the function. Full blocks need no mask."""
        height, width = self._mask.block_size
        spare = (self._sizes[3] + width - 1) // width  # a column past the last, for the unused end of each list
        tables = []
        for counts, columns in self._mask.lists[: 1 + with_full_blocks]:
            used = torch.arange(columns.shape[-1], device=self._device) < counts[..., None]
            columns = torch.where(used, columns.long(), spare).clamp(0, spare)
            tables.append(used.new_zeros((*columns.shape[:-1], spare + 1)).scatter(-1, columns, True))
        table = functools.reduce(operator.or_, tables) & (torch.arange(spare + 1, device=self._device) < spare)
        for axis in reversed(range(len(_AXES))):
            if axis not in axes:
                table = table.any(axis)
            else:  # a mask that has one batch or one head serves them all
                block = self._along(axis) // (1, 1, height, width)[axis]
                table = table.index_select(axis, block % table.shape[axis])
        return table


def _traced_at(node: Node) -> dict[str, Any]:
    return {name: node.meta[name] for name in ("stack_trace", "nn_module_stack") if node.meta.get(name)}


def _ranges(lookup: _Lookup, table: Tensor) -> list[Rule]:
    if lookup.op == "embedding":
        return [Rule("id", "", 0, table.shape[0])]
    dims = (
        dim for _, dim, item in subscripts.placed(lookup.subscript, table.dim(), lambda _: 1) if item is lookup.index
    )
    return [rules.index(None, "", table.shape[dim], negative=True, dim=dim).rule for dim in dims]


class _Evaluation(Interpreter):
    """Runs the part of a function that a value needs. Lookups on the way are clamped, as each has its own check."""

    def __init__(self, function: _Function, given: dict[Node, Any]) -> None:
        super().__init__(function.module)
        self.env, self._lookups = given, list(_lookups(function))

    def value_of(self, wanted: Node) -> Any:
        needed = _sources([wanted])
        for node in [node for node in self.graph.nodes if node in needed and node not in self.env]:
            own = [lookup for lookup in self._lookups if lookup.node is node]
            exact = {lookup.index: self.env[lookup.index] for lookup in own}
            for lookup in own:
                for rule in _ranges(lookup, self.env[lookup.table]):
                    self.env[lookup.index] = self.env[lookup.index].clamp(rule.low, rule.high - 1)
            self.env[node] = getattr(self, node.op)(node.target, *self.fetch_args_kwargs_from_env(node))
            self.env.update(exact)
        return self.env[wanted]
