"""Checks whose results wait on the device, to be read together in one host sync.

Each check leaves a row of three integers: how many values offend, the first one's offset, and its value.
The host keeps the rest (range, shape, call). So that memory stays flat with no checkpoint, waiting rows are
folded now and then into one row per call site, the first bad one. The host cannot know which that is
without a sync, so a folded row carries its own order, range and shape.
"""

from __future__ import annotations

import abc
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from safeops._core.findings import Finding, Site
from safeops._core.rules import Bound, Number, Rule
from safeops._core.settings import Settings

_FOLD_AT = 1024
_SUMMARY = 3


class DeviceRows(abc.ABC):
    """A backend's operations on rows, which are one-dimensional int64 tensors. Only `read` may sync."""

    @abc.abstractmethod
    def summarize(self, bound: Bound) -> Any:
        """[count, offset, value] for the offenders; a float value as the bits of its float32."""

    @abc.abstractmethod
    def harmless(self, source: Any, row: Any, value: Number) -> Any:
        """`source` if the row counts no offender, else a tensor like it that holds `value` throughout."""

    @abc.abstractmethod
    def fold(self, earlier: Any, rows: Sequence[Any], facts: Sequence[Sequence[int]]) -> Any:
        """Append its facts to each row, put `earlier` (if not None) first, and keep the first with offenders."""

    @abc.abstractmethod
    def read(self, rows: Sequence[Any]) -> list[int]:
        """The rows of one device, joined, on the host."""

    def copy(self, tensor: Any) -> Any:
        """A private copy of any tensor, on its device and outside autograd, for a dump."""
        return tensor.detach().clone()


class _Key(NamedTuple):
    site: Site
    rule: Rule  # without its range, if that is in the facts
    dims: int
    floating: bool
    ranged: bool
    settings: Settings | None  # the scope may have ended by the time that the row is read


class Flags:
    def __init__(self, rows: DeviceRows) -> None:
        self._rows = rows
        self._fresh: list[tuple[_Key, Any, tuple[int, ...]]] = []
        self._folded: dict[_Key, Any] = {}

    def add(
        self, order: int, site: Site, bound: Bound, floating: bool, row: Any, settings: Settings | None = None
    ) -> None:
        rule, shape = bound.rule, bound.values.shape
        ranged = isinstance(rule.low, int) and isinstance(rule.high, int)
        # Sizes change from call to call, so they must not make new keys.
        key = _Key(site, rule._replace(low=0, high=0) if ranged else rule, len(shape), floating, ranged, settings)
        limits = (int(rule.low), int(rule.high)) if ranged else (0, 0)
        self._fresh.append((key, row, (order, *limits, *shape)))
        if len(self._fresh) >= _FOLD_AT:
            self._fold()

    def _fold(self) -> None:
        groups: dict[_Key, list[tuple[Any, tuple[int, ...]]]] = {}
        for key, row, facts in self._fresh:
            groups.setdefault(key, []).append((row, facts))
        for key, group in groups.items():
            rows, all_facts = zip(*group)
            self._folded[key] = self._rows.fold(self._folded.get(key), rows, all_facts)
        self._fresh = []

    def devices(self) -> set[str]:
        return {key.site.device for key in (*self._folded, *(entry[0] for entry in self._fresh))}

    def read(self) -> Iterator[tuple[int, Site, Finding, Settings | None]]:
        """The broken rules, each with its place in the order of calls. One host sync per device."""
        entries = [*((key, row, ()) for key, row in self._folded.items()), *self._fresh]
        for device in self.devices():
            here = [entry for entry in entries if entry[0].site.device == device]
            numbers = iter(self._rows.read([row for _, row, _ in here]))
            for key, _, facts in here:
                length = _SUMMARY if facts else _SUMMARY + 3 + key.dims
                count, offset, bits, order, low, high, *shape = (
                    *(next(numbers) for _ in range(length)),
                    *facts,
                )
                if count:
                    value = struct.unpack("f", struct.pack("i", bits))[0] if key.floating else bits
                    rule = key.rule._replace(low=low, high=high) if key.ranged else key.rule
                    yield order, key.site, Finding(rule, tuple(shape), offset, value, count), key.settings
