"""Make an argument harmless without knowing whether it is bad, in as few launches as can be.

_core/runtime/replacing.py says what replaces a bad value.
"""

from __future__ import annotations

import functools
from math import inf

import torch
from torch import Tensor

from safeops._backends.torch import reading
from safeops._core.checks import rules
from safeops._core.checks.rules import KINDS, Bound, Number, Rule


def harmless(bound: Bound, source: Tensor, value: Number) -> Tensor:
    """It stays in autograd's graph, so that every rank reduces the same gradients."""
    rule = bound.rule
    if rule.kind == "first_offset":
        return source - source[:1]
    if rule.kind == "offset_step":
        return source * (source[1:] >= source[:-1]).all()
    if rule.kind == "assertion":
        return torch.ones_like(source)
    if rule.kind in ("count", "part", "total"):  # the sum must stay right, so a bad row's first part takes it all
        bad = rule.offenders(bound.values)
        first = torch.arange(source.shape[-1], device=source.device) == 0
        rows = bad[..., None] if rule.kind == "total" else bad.any(-1, keepdim=True)
        return torch.where(rows, (first * (rule.high - 1)).to(source.dtype), source)
    if bound.blames != rules.ELEMENT and rule.kind != "offset":
        return _filled(source, bound.culprits(source, functools.partial(reading.comparable, rule)), value)
    stored = reading.stored(source)
    replaced = _in_range(rule, stored, value)
    return replaced if stored is source else _expanded(replaced, stored, source)


def _expanded(replaced: Tensor, stored: Tensor, source: Tensor) -> Tensor:
    """Beside a dimension that repeats, even the stride of one of size 1 decides the layout of an op's result."""
    if 1 in source.shape:
        room = torch.empty_like(stored)
        if any(given and a != b for given, a, b in zip(source.stride(), replaced.stride(), room.stride())):
            replaced = room.copy_(replaced)
    return replaced.expand(source.shape)


def _in_range(rule: Rule, values: Tensor, value: Number) -> Tensor:
    if not values.is_floating_point():
        if values.dtype is torch.bool:
            return _in_range(rule, values.long(), value).bool()
        kept, kind = reading.clamped(rule, values), torch.iinfo(values.dtype)
        for ignored in rule.ignore:
            kept = torch.where(values == ignored, values, kept) if kind.min <= ignored <= kind.max else kept
        return kept
    if KINDS[rule.kind].brackets == "[]":
        return reading.clamped(rule, values.nan_to_num(value, inf, -inf))
    return _filled(values, rule.offenders(reading.comparable(rule, values)), value)


def _filled(values: Tensor, bad: Tensor, value: Number) -> Tensor:
    """`masked_fill` would lose the order of the strides, which an op's result follows."""
    return values.masked_fill(bad, value) if values.is_contiguous() else values.clone().masked_fill_(bad, value)
