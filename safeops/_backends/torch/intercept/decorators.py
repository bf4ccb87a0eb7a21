"""`guard` and `safe_loss` inside code that torch.compile traces. Their checks become nodes, with no graph break."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.intercept import compiler, fusing
from safeops._core import containers, settings
from safeops._core.backend import Backend
from safeops._core.checks import rules
from safeops._core.checks.points import Point
from safeops._core.checks.rules import Bound
from safeops._core.evidence import console
from safeops._core.runtime import loss, scopes

_MARKS = "safeops_marks"


class DynamoTracer:
    def enter(self, options: str) -> bool:
        if not internals.is_dynamo_tracing() or not is_wanted(options):
            return False
        internals.at_compile_time()(_note_start)
        return True

    def leave(self, options: str) -> None:
        internals.at_compile_time()(_mark_nodes)

    def note_block(self) -> None:
        if internals.is_dynamo_tracing():
            _say_ignored()

    def backend_of(self, value: object) -> Backend | None:
        is_plain = type(value) in (Tensor, torch.nn.Parameter) and not internals.are_transforms_active()
        return BACKEND if is_plain and value.layout == torch.strided else None  # type: ignore[attr-defined]

    def check(self, options: str, bounds: list[tuple[Backend, Bound]], inputs: Any) -> Any:
        for _, bound in bounds:
            rule, source = bound.rule, bound.source
            sized = not isinstance(rule.high, float)
            numbers = [internals.fixed(number) for number in (rule.low, 0 if sized else rule.high, *rule.ignore)]
            text = _text(options, rule.kind, rule.argument, *numbers)
            arguments = (source.detach(), None, 0, rule.high if sized else 0, text)
            if rules.KINDS[rule.kind].harmless is None:
                torch.ops.safeops.watched.default(*arguments)
            else:
                passed = torch.ops.safeops.checked.default(*arguments)
                inputs = _replaced(
                    inputs, source, passed + (source - source.detach()) if source.requires_grad else passed
                )
        return inputs


def _replaced(inputs: Any, old: Tensor, new: Tensor) -> Any:
    return containers.mapped(lambda value: new if value is old else value, inputs)


@internals.constant
def is_wanted(options: str) -> bool:
    if internals.is_exporting():  # asked here, since in traced code torch 2.11 always says yes
        return False
    policy = scopes.policy_for(settings.parse_options(json.loads(options)))
    return compiler.why_unfit() is None and not compiler.is_unwanted(policy) and compiler.takes_our_ops(policy)


@internals.constant
def _say_ignored() -> None:
    if not (settings.switched_off() or internals.is_exporting()):
        text = "safeops: `with safeops.guard()` does nothing inside compiled code. Put it around the call, or decorate."
        console.notice("compiled block", text)


@internals.constant
def _text(options: str, kind: str, argument: str, low: float, high: float, *ignore: float) -> str:
    rule = rules.Rule(kind, argument, low, high, ignore)
    return Point(loss.OP, rule, sized=not isinstance(high, float), options=options).text()


def _note_start(context: Any) -> None:
    graph = context.graph()
    vars(graph).setdefault(_MARKS, []).append(set(graph.nodes))


def _mark_nodes(context: Any) -> None:
    """Each node that was added since is under these options, and under those of any decorator inside."""
    graph, options = context.graph(), json.loads(internals.traced_local(context, "options"))
    for earlier in vars(graph).get(_MARKS, [])[-1:]:  # a graph break in between leaves none
        vars(graph)[_MARKS].pop()
        for node in set(graph.nodes) - earlier:
            custom = node.meta.get("custom") or {}
            inner = json.loads(custom.get(fusing.OPTIONS, "{}"))
            node.meta["custom"] = {**custom, fusing.OPTIONS: json.dumps({**options, **inner})}


TRACER = DynamoTracer()
