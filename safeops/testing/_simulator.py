"""The state of a simulated device: its defects, its counters, and a fault on its way to the host."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_FAULT = """\
ACL stream synchronize failed, error code:507018
E39999: Inner Error!
E39999  Aicpu kernel execute failed, device_id=0, errorCode=0x2a, fault op_name={}"""


class Work(NamedTuple):
    """One launch as a real device would see it: a kernel that computes, or a copy in any direction."""

    kernel: str
    reads: object  # the type of its first tensor, if it takes one
    writes: object  # the type of its largest result, or None if the host gets a number
    size: int  # the elements of that result


@dataclass
class Recording:
    work: list[Work] = field(default_factory=list)
    """It leaves out allocations, views, and ops that only call others, all of which `_launches` may count."""
    seconds: float = 0.0
    """The time spent standing in for the device, which a real one would not take from the host."""


class Simulator:
    """What `simulate` returns."""

    syncs: int
    """How many times the host has waited for the device."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._defects: dict[str, str] = {}  # kernel -> "missing", "faulting" or "wrong"
        self._launches: Counter[str] = Counter()
        self._in_capture = False
        self._recording: Recording | None = None
        self.reset()

    def __repr__(self) -> str:
        return f"<simulated {self._name} device, {'faulted' if self._dead else 'usable'}, {self.syncs} syncs>"

    def reset(self) -> None:
        """Revive the device and zero its counters. Declared defects stay."""
        self.syncs = 0
        self._launches.clear()
        self._faulted_kernel: str | None = None
        self._dead = False

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[None]:
        """Act as CUDA does while it captures a graph: launches are fine and syncs are errors."""
        outer, self._in_capture = self._in_capture, True
        try:
            yield
        finally:
            self._in_capture = outer

    @contextlib.contextmanager
    def _record(self) -> Iterator[Recording]:
        """What the device does inside the block."""
        outer, self._recording = self._recording, Recording()
        try:
            yield self._recording
        finally:
            self._recording = outer

    def _launch(self, kernel: str) -> str | None:
        """Count a launch and return the kernel's defect, if it has one."""
        defect = self._defects.get(kernel)
        if defect == "missing":
            raise NotImplementedError(
                f"Could not run '{kernel}' with arguments from the '{self._name}' backend. This could be "
                "because the operator doesn't exist for this backend."
            )
        if self._dead:
            raise self._error()
        self._launches[kernel] += 1
        return defect

    def _fault(self, kernel: str) -> None:
        """Note a fault that the host will learn of at its next sync."""
        self._faulted_kernel = self._faulted_kernel or kernel

    def _sync(self) -> None:
        if self._in_capture:
            raise RuntimeError(f"{self._name} error: operation not permitted when stream is capturing")
        self.syncs += 1
        if self._faulted_kernel:
            self._dead = True
            raise self._error()

    def _error(self) -> RuntimeError:
        words = str(self._faulted_kernel).partition("::")[2].split("_")
        return RuntimeError(_FAULT.format("".join(word.capitalize() for word in words if word != "impl")))
