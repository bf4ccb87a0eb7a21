"""The two ops by which a compiled graph makes its checks. They read the mode as they run, so no change recompiles.

`checked` returns a copy of an argument for the graph to use, which orders the check before the op that it guards.
In a waiting mode that copy is the replacement. `watched` is for values that need none, and returns nothing.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._core import settings
from safeops._core.checks import points
from safeops._core.checks.guards import Guard
from safeops._core.checks.rules import Bound
from safeops._core.runtime import pipeline, scopes

_PARAMETERS = "(Tensor source, Tensor? derived, SymInt low, SymInt high, str point)"
HIGH, POINT = 3, 4  # positions among those

plain_guards: dict[str, Guard] = {}
"""By their text: those that have run, and that the native gate can take over."""
ungated: list[Any] = []
"""`checked`, from when it is defined until the native gate is put in front of it."""


@functools.cache
def _guard(text: str) -> tuple[Guard, dict[str, Any] | None]:
    point = points.parsed(text)

    def bounds(source: Tensor, derived: Tensor | None, low: int, high: int) -> list[Bound]:
        rule = point.rule._replace(low=low, high=high) if point.sized else point.rule
        return [Bound(rule, source if derived is None else derived, source, point.blames)]

    guard = Guard(point.op, bounds, backward=point.backward, point=point)
    if point.plain and point.options is None:
        plain_guards[text] = guard
    return guard, None if point.options is None else settings.parse_options(json.loads(point.options))


def _first(source: Tensor, *_: Any) -> Tensor:
    return source


def _screened(source: Tensor, derived: Tensor | None, low: int, high: int, text: str) -> Any:
    guard, options = _guard(text)
    if source.is_meta:
        return source
    with contextlib.nullcontext() if options is None else scopes.borrowed(scopes.policy_for(options)):
        return pipeline.run(BACKEND, guard, (source.device.type,), _first, (source, derived, low, high), {})


def _checked(source: Tensor, *rest: Any) -> Tensor:
    passed: Tensor = _screened(source, *rest)
    return source.clone(memory_format=torch.contiguous_format) if passed is source else passed.contiguous()


def _watched(*args: Any) -> None:
    _screened(*args)


@functools.cache
def version() -> str:
    """It changes with the code that decides which checks a graph gets, and what their text means."""
    root = Path(points.__file__).parents[2]
    folders = (
        root / "_core" / "checks",
        root / "_ops",
        root / "_backends" / "torch" / "bindings",
        Path(__file__).parent,
    )
    sources = (path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()


@functools.cache
def define() -> Any:
    """Returns the library, whose ops last only as long as it does."""
    library, tags = torch.library.Library("safeops", "DEF"), (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)
    for name, result, kernel, fake in (
        ("checked", "Tensor", _checked, lambda source, *_: source.new_empty(source.shape)),
        ("watched", "()", _watched, lambda *_: None),
    ):
        library.define(f"{name}{_PARAMETERS} -> {result}", tags=tags)
        library.impl(name, internals.hidden_from_compiler(kernel), "BackendSelect")
        torch.library.register_fake(f"safeops::{name}", fake, lib=library)
    torch.fx.node.has_side_effect(torch.ops.safeops.watched.default)
    ungated.append(torch.ops.safeops.checked.default)
    return library
