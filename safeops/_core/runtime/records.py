"""The portable fault record: one device's checks, kept there until a sync point reads them all in one host sync.

Launches are what a check costs, and testing values takes many. So a small argument is only copied, in one launch,
and the host tests the copy at the sync point. A large one is reduced on the device to a tally.

The record has a fixed size. When it is full, its oldest checks are folded into the first fault among them.
"""

from __future__ import annotations

import abc
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Protocol

from safeops._core.checks import violations
from safeops._core.checks.messages import Site
from safeops._core.checks.rules import KINDS, Rule
from safeops._core.runtime.sites import MOST_DIMS, Facts, Fault, Sites
from safeops._core.settings import Settings

if TYPE_CHECKING:
    from numpy.typing import NDArray

SMALL = 2**15
"""Up to this many values, copying them costs less than the kernels that would test them in place."""
_MOST_CHECKS = 4096
_MOST_VALUES = 2**21


class Tally(NamedTuple):
    numbers: Any  # int64: how many values offend, the first one's offset, its value, and after a fold the facts
    real: Any = None  # that value, if it is a float; it is read only after a fault


class DeviceOps(abc.ABC):
    """What a record needs of a backend. Only `read` may sync."""

    @abc.abstractmethod
    def can_log(self, tensor: Any) -> bool:
        """Whether `read` takes this type."""

    @abc.abstractmethod
    def joined(self, tensors: Sequence[Any]) -> Any:
        """One flat copy of tensors of one type, outside autograd."""

    @abc.abstractmethod
    def tally(self, rule: Rule, values: Any) -> Tally:
        """For the values that the range applies to."""

    @abc.abstractmethod
    def fold(self, earlier: Tally | None, tally: Tally, facts: Facts) -> Tally:
        """`earlier` if it counts an offender, or else `tally` with the facts appended."""

    @abc.abstractmethod
    def read(self, tensors: Sequence[Any]) -> Sequence[NDArray[Any]]:
        """Flat tensors of one device, on the host, in one sync."""

    def copy(self, tensor: Any) -> Any:
        """A private copy of any tensor, on its device and outside autograd, for a dump."""
        return tensor.detach().clone()


class Readable(Protocol):
    """A backend, as far as a record uses it."""

    device_ops: DeviceOps | None

    def read(self, tensors: Sequence[Any]) -> Sequence[NDArray[Any]]: ...


class Waiting(NamedTuple):
    """A check that has not been read."""

    order: int
    site: Site
    settings: Settings
    rule: Rule
    shape: tuple[int, ...]
    stored: tuple[int, ...]  # the shape without repeats

    def facts(self, sites: Sites) -> Facts:
        shape, stored = self.shape, self.stored
        if self.rule.kind == "first_offset":
            shape = stored = (1,)
        elif self.rule.kind == "offset_step":
            shape = stored = (shape[0] - 1,)
        elif len(shape) > MOST_DIMS:
            shape = stored = (math.prod(stored),)
        return sites.facts(self.order, self.site, self.settings, self.rule, shape, stored)


class _Entry(NamedTuple):
    check: Waiting
    kept: Any  # a Tally, or the flat copy that holds the values
    start: int = 0
    stop: int = 0


class Record:
    def __init__(self, backend: Readable, sites: Sites) -> None:
        self._backend, self._sites = backend, sites
        self.runs: dict[int, tuple[Any, Callable[[NDArray[Any]], Iterable[Fault]]]] = {}
        """The records of compiled programs, by their `id`, each with the function that finds the faults in it."""
        self._log: deque[_Entry] = deque()
        self._values = 0
        # By whether the rule only warns, since a suspect must not hide a fault, and whether the value is a float.
        self._folded: dict[tuple[bool, bool], Tally] = {}

    @property
    def _ops(self) -> DeviceOps:
        assert self._backend.device_ops is not None
        return self._backend.device_ops

    def add(self, checks: Sequence[Waiting], tensors: Sequence[Any]) -> None:
        """One call's checks, and the stored values of each."""
        small: dict[Any, dict[int, tuple[Any, int]]] = {}
        for check, tensor in zip(checks, tensors):
            size = math.prod(check.stored)
            if size <= SMALL and self._ops.can_log(tensor):
                small.setdefault(tensor.dtype, {})[id(tensor)] = (tensor, size)
        places = {}
        for group in small.values():
            flat, start = self._ops.joined([tensor for tensor, _ in group.values()]), 0
            for key, (_, size) in group.items():
                places[key], start = (flat, start, start + size), start + size
        for check, tensor in zip(checks, tensors):
            entry = _Entry(check, *places.get(id(tensor)) or [self._ops.tally(check.rule, check.rule.tested(tensor))])
            self._log.append(entry)
            self._values += entry.stop - entry.start
        while len(self._log) > _MOST_CHECKS or self._values > _MOST_VALUES:
            self._fold(self._log.popleft())

    def _fold(self, entry: _Entry) -> None:
        rule, tally = entry.check.rule, entry.kept
        if not isinstance(tally, Tally):
            tally = self._ops.tally(rule, rule.tested(entry.kept[entry.start : entry.stop]))
        self._values -= entry.stop - entry.start
        key = (KINDS[rule.kind].warns, tally.real is not None)
        self._folded[key] = self._ops.fold(self._folded.get(key), tally, entry.check.facts(self._sites))

    def faults(self) -> Iterator[Fault]:
        kept = [*self._folded.values(), *(entry.kept for entry in self._log)]
        tensors = {id(each): each.numbers if isinstance(each, Tally) else each for each in kept}
        tensors.update((key, record) for key, (record, _) in self.runs.items())
        arrays = dict(zip(tensors, self._backend.read(list(tensors.values()))))
        for key, (_, find) in self.runs.items():
            yield from find(arrays[key])
        for tally in self._folded.values():
            yield from self._tallied(tally, arrays[id(tally)].tolist())
        for check, held, start, stop in self._log:
            array = arrays[id(held)]
            if not isinstance(held, Tally):
                violation = violations.examine(check.rule, array[start:stop].reshape(check.stored), check.shape)
                if violation is not None:
                    yield Fault(check.order, check.site, check.settings, violation)
            elif array[0]:
                yield from self._tallied(held, [*array.tolist(), *check.facts(self._sites)])

    def _tallied(self, tally: Tally, numbers: list[int]) -> Iterator[Fault]:
        count, offset, whole, *facts = numbers
        if count:
            yield self._sites.fault(facts, count, offset, whole if tally.real is None else tally.real.item())
