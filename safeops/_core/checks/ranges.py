"""Where one device's kernel takes more, or less, than an op's usual range.

    DeviceRange("npu", from_start, "aclnnIndexSelect.md in github.com/hicann/ops-nn")

says that on this device no index counts from the end, and where that can be read.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import Any, Callable, NamedTuple, Union

from safeops._core.checks.declarations import Checks
from safeops._core.checks.rules import Bound, Number

Finder = Callable[..., Sequence[Bound]]
"""From an op's own arguments to their bounds, for the few rules that do not fit a declaration."""
Rules = Union[Checks, Finder]
Change = Callable[[Any], Rules]
"""From an op's usual checks to a device's."""


class DeviceRange(NamedTuple):
    device: str
    change: Change
    source: str
    chips: tuple[str, ...] = ()
    """Patterns for the device's name. With any, the exception holds only on a chip that is known to match."""


def changed(argument: str, **fields: Any) -> Change:
    """For a declaration: other fields for the check of one argument."""

    def change(usual: Checks) -> Checks:
        return _with(usual, [c._replace(**fields) if c.argument == argument else c for c in usual.checks])

    return change


def unchecked(usual: Checks) -> Checks:
    """For a declaration: every value is valid."""
    return _with(usual, [])


def from_start(usual: Rules) -> Rules:
    """No index counts from the end."""
    if isinstance(usual, Checks):
        return _with(usual, [check._replace(negative=False) for check in usual.checks])
    return _limited(usual, low=0)


def past_the_end(usual: Finder) -> Finder:
    """An index may be too large, because the kernel then drops the write."""
    return _limited(usual, high=inf)


def _with(usual: Checks, checks: Sequence[Any]) -> Checks:
    return Checks(" ".join(usual.parameters), *checks, **usual.defaults)


def _limited(usual: Finder, **limits: Number) -> Finder:
    def bounds(*args: Any, **kwargs: Any) -> list[Bound]:
        return [bound._replace(rule=bound.rule._replace(**limits)) for bound in usual(*args, **kwargs)]  # type: ignore[arg-type]

    return bounds
