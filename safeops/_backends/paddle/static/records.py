"""What a guarded program hands to the host, and how the host reads it.

Checks are tested in groups. The record has one number for each group, which is 1 if any of its checks failed. The
group's values stay on the device, in one flat tensor. Only after a fault does the host fetch and examine them.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from safeops._backends.paddle import tensors
from safeops._backends.paddle.adapter import BACKEND
from safeops._core import settings
from safeops._core.checks.points import Point
from safeops._core.checks.rules import KINDS
from safeops._core.runtime import programs, scopes
from safeops._core.runtime.programs import FailedCheck
from safeops._core.runtime.state import state

if TYPE_CHECKING:
    from numpy.typing import NDArray

STOP = 734_003_200  # exact in float32
"""A program that must not go on asks for a tensor one larger than this. Paddle refuses that, and names the size."""

Fetch = Callable[[int], "NDArray[Any]"]
"""Reads one of a run's extra outputs, by its position among them."""


class KeptCheck(NamedTuple):
    order: int
    point: Point
    view: Callable[[NDArray[Any]], NDArray[Any]] | None


class Kept(NamedTuple):
    """A tensor in a group's values."""

    shape: list[int]  # with -1 for a size that varies
    checks: list[KeptCheck]


class Group(NamedTuple):
    """The numbers in its fields are positions among the program's extra outputs."""

    kept: list[Kept]
    options: str | None  # of the decorators that its checks are under, as JSON
    flag: int
    values: int
    sizes: int | None = None  # for each tensor: its shape if that varies, then the range of each `sized` check

    def moved(self, old: str | None, new: str | None) -> Group:
        """The same checks, with the layers that were at or under the path `old` at or under `new`."""

        def renamed(check: KeptCheck) -> KeptCheck:
            layer, start = check.point.layer, old.split(".") if old else []
            names = layer.path.split(".") if layer and layer.path else []
            if layer is None or names[: len(start)] != start:
                return check
            path = ".".join(filter(None, [new, *names[len(start) :]])) or None
            return check._replace(point=check.point._replace(layer=layer._replace(path=path)))

        return self._replace(kept=[Kept(shape, list(map(renamed, checks))) for shape, checks in self.kept])

    def failures(self, fetch: Fetch) -> Iterator[tuple[int, FailedCheck]]:
        values, sizes = fetch(self.values), iter([] if self.sizes is None else fetch(self.sizes).tolist())
        for shape, checks in self.kept:
            shape = [next(sizes) for _ in shape] if -1 in shape else shape
            tensor, values = values[: math.prod(shape)].reshape(shape), values[math.prod(shape) :]
            for order, point, view in checks:
                for failed in programs.examined(point, view(tensor) if view else tensor, sizes):
                    yield order, failed


def failures(groups: Sequence[Group], fetch: Fetch, flags: Sequence[Any]) -> list[FailedCheck]:
    found = [pair for group, flag in zip(groups, flags) if flag for pair in group.failures(fetch)]
    return [failed for _, failed in sorted(found, key=lambda pair: pair[0])]


def hand_over(
    groups: Sequence[Group], record: Any, fetch: Fetch, device: str, why_at_once: str | None = None, kept: int = 0
) -> None:
    """Raise the run's fault, or let it wait, as the mode asks. A decorator inside the program may have its own mode."""
    outer = programs.policy_in_force()
    for position, options in enumerate(dict.fromkeys(group.options for group in groups)):
        reader = functools.partial(_read, groups, options, fetch)
        policy = scopes.policy_for(settings.parse_options(json.loads(options))) if options else None
        # The decorator's scope has ended by now, and only `skip` waits past the end of its scope.
        has_ended = policy is not None and not policy.mode.votes and (outer is None or outer.mode is not policy.mode)
        with scopes.borrowed(policy) if policy else contextlib.nullcontext():
            own = record[:] if position else record  # a ledger tells records apart by identity
            reason = "" if has_ended or state.current() is None else why_at_once
            programs.after_run(
                BACKEND, own, reader, why_at_once=reason, sees_reads=True, device=device, kept_values=kept
            )


def _read(groups: Sequence[Group], options: str | None, fetch: Fetch, flags: NDArray[Any]) -> list[FailedCheck]:
    if not flags.any():
        return []
    return failures(groups, fetch, [flag and group.options == options for group, flag in zip(groups, flags)])


def has_fault(groups: Sequence[Group], flags: NDArray[Any]) -> bool:
    return any(flag and not KINDS[group.kept[0].checks[0].point.rule.kind].warns for group, flag in zip(groups, flags))


def in_scope(scope: Any, name: str) -> NDArray[Any]:
    variable = scope.find_var(name)
    if variable is None or not variable.get_tensor()._is_initialized():
        raise LookupError(name)
    with tensors.eagerly():
        return tensors.to_numpy(tensors.sharing(variable.get_tensor()))


def has_stopped(error: Exception) -> bool:
    return str(STOP + 1) in str(error)


def raise_after_stop(groups: Sequence[Group], fetch: Fetch, device: str) -> None:
    """The program ended before it made its record. The groups after the one that stopped it hold nothing new."""
    flags = np.zeros(len(groups), np.int32)
    for position, group in enumerate(groups):
        with contextlib.suppress(LookupError):
            flags[position] = fetch(group.flag).any()
    hand_over(groups, flags, fetch, device, "no value can stand in for the bad one")
