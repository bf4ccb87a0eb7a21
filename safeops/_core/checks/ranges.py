"""Where one device's kernel takes more, or less, than an op's usual range.

    DeviceRange("npu", from_start, "aclnnIndexSelect.md in github.com/hicann/ops-nn")

says that on this device no index counts from the end, and where that can be read.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import Any, Callable, NamedTuple, Protocol, Union

from safeops._core.checks.declarations import Signature
from safeops._core.checks.rules import Bound
from safeops._core.checks.tensors import Tensors


class Bounded(Protocol):
    def bounds(self, tensors: Tensors, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Bound]: ...


Finder = Callable[..., Sequence[Bound]]
"""From a kernel's own arguments to their bounds, for the few rules that fit no description."""
Rules = Union[Bounded, Finder]
Change = Callable[[Any], Rules]
"""From a kernel's usual checks to a device's."""


class DeviceRange(NamedTuple):
    device: str
    change: Change
    source: str
    chips: tuple[str, ...] = ()
    """Patterns for the device's name. With any, the exception holds only on a chip that is known to match."""


def changed(argument: str, **fields: Any) -> Change:
    """Other fields for the `Check` of one argument."""
    return lambda usual: _with(usual, (c._replace(**fields) if c.argument == argument else c for c in usual.checks))


def unchecked(usual: Signature) -> Signature:
    """Every value is valid."""
    return _with(usual, ())


def from_start(usual: Signature) -> Signature:
    """No index counts from the end."""
    return _with(usual, (check._replace(negative=False) for check in usual.checks))


def only_if(condition: Callable[..., bool], change: Change) -> Change:
    """A change that holds for the calls whose arguments meet the condition."""
    return lambda usual: _Either(condition, change(usual), usual)


class PastTheEnd(NamedTuple):
    """A `Change` by which an index may be too large, because the kernel then drops the write."""

    usual: Bounded

    def bounds(self, tensors: Tensors, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Bound]:
        found = self.usual.bounds(tensors, args, kwargs)
        return [bound._replace(rule=bound.rule._replace(high=inf)) for bound in found]


class _Either(NamedTuple):
    condition: Callable[..., bool]
    changed: Any
    usual: Bounded

    def bounds(self, tensors: Tensors, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Bound]:
        return (self.changed if self.condition(*args, **kwargs) else self.usual).bounds(tensors, args, kwargs)


def _with(usual: Signature, checks: Iterable[Any]) -> Signature:
    other = copy.copy(usual)
    other.checks = tuple(checks)
    return other
