"""The devices that the gate serves, and Python's side of their fault records."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.native import cuda
from safeops._backends.torch.native.library import (
    REPLAYS,
    CFacts,
    CFault,
    CRange,
    CView,
    GateLibrary,
    NativeError,
    first_line,
)
from safeops._core import catalog
from safeops._core.checks.rules import KINDS, Number
from safeops._core.errors import ConfigError, DeviceFaultError
from safeops._core.evidence import console
from safeops._core.runtime import replacing, sync_points
from safeops._core.runtime.ledger import Ledger
from safeops._core.runtime.records import Waiting
from safeops._core.runtime.sites import MOST_DIMS, Fault
from safeops._core.runtime.state import state

LETTERS = {
    torch.int64: "q",
    torch.int32: "i",
    torch.uint8: "B",
    torch.float64: "d",
    torch.float32: "f",
    torch.float16: "e",
    torch.bfloat16: "g",
}


class GateRecords:
    def __init__(self) -> None:
        self.library: GateLibrary | None = None
        self.vendors = {} if torch.version.hip else {"cuda": cuda.NVIDIA}  # ROCm's torch calls its devices cuda too
        """The types of device that run our kernel. On any other, the gate launches torch's own ops."""
        self.failure: str | None = None
        """Why the library, or its checks on some device, is not in use although it was wanted."""
        self._devices: dict[str, int | None] = {}  # None if the trial failed there
        self._lock = threading.RLock()
        self._captures: list[str] = []  # the device of each that is under way
        self._replayers: dict[str, tuple[Ledger, int]] = {}  # by device: the owner of its graphs' record, and its order
        self._replaying = threading.RLock()

    def insist(self) -> None:
        """With `SAFEOPS_NATIVE=on`, a failure is an error."""
        if self.failure is not None:
            raise ConfigError(f"native (SAFEOPS_NATIVE) is on, but {self.failure}. Set it to auto to go on without.")

    def give_up(self, what: str, reason: str) -> None:
        self.failure = reason
        console.notice(("native", what), f"safeops: {what} uses the slower, portable checks, because {reason}.")

    def is_settled(self, device: str) -> bool:
        """Whether `address` has its final answer. No trial can run while a graph is captured."""
        return device == "cpu" or device in self._devices or BACKEND.may_sync(catalog.device_type(device))

    def address(self, device: str) -> int | None:
        """That of the library's object for a device such as `cuda:1`, or None if the gate cannot check there."""
        if device not in self._devices:
            if self.library is None or not self.is_settled(device):
                return None
            with self._lock:
                if device not in self._devices:
                    self._devices[device] = self._load(self.library, device)
        return self._devices[device]

    def gpu(self, device: str) -> int | None:
        """The same, for a device that runs our kernel."""
        return self.address(device) if catalog.device_type(device) in self.vendors else None

    def _load(self, library: GateLibrary, device: str) -> int | None:
        kind, _, index = device.partition(":")
        try:
            if kind in self.vendors:
                return cuda.load(library, self.vendors[kind], int(index))
            return library.tried(library.new_aten_device, "its own ops", device.encode())
        except NativeError as error:
            self.give_up(device, str(error))
            return None

    def begin_capture(self, device: str) -> bool:
        """Call it before the capture itself begins. False if the graph cannot carry checks."""
        address = self.gpu(device)
        if address is not None and self.library is not None:
            _raise_for(self.library.count_capture(address, 1), device)
            self._captures.append(device)
        return address is not None

    def end_capture(self, device: str) -> None:
        assert self.library is not None
        self._captures.remove(device)
        self.library.count_capture(self._devices[device], -1)

    def captures(self, device: str) -> bool:
        return any(device in (name, catalog.device_type(name)) for name in self._captures)

    def capture(self, checks: Sequence[Waiting], tensors: Sequence[Any]) -> bool:
        return self.captures(checks[0].site.device) and self._launch(REPLAYS, checks, tensors)

    def replayer(self, device: str) -> Ledger | None:
        return self._replayers.get(device, (None,))[0]

    @contextmanager
    def replaying(self, device: str, ledger: Ledger) -> Iterator[None]:
        """Around a graph's launch. Its record is shared, so an earlier owner's replays are read first."""
        assert self.library is not None
        with self._replaying:
            earlier = self.replayer(device)
            if earlier is not None and earlier is not ledger:
                sync_points.settle(earlier)
            with ledger.lock:
                yield
                _raise_for(self.library.note_replay(self._devices[device]), device)
                self._replayers.setdefault(device, (ledger, next(state.clock)))
                state.busy.add(ledger)

    def add(self, ledger: Ledger, checks: Sequence[Waiting], tensors: Sequence[Any]) -> bool:
        return self._launch(ledger.number, checks, tensors)

    def _launch(self, owner: int, checks: Sequence[Waiting], tensors: Sequence[Any]) -> bool:
        device = checks[0].site.device
        address = None if checks[0].settings.native == "off" else self.address(device)
        if address is None or self.library is None or not all(map(_fits_the_library, checks, tensors)):
            return False
        for warns in {KINDS[check.rule.kind].warns for check in checks}:
            chosen = [pair for pair in zip(checks, tensors) if KINDS[pair[0].rule.kind].warns == warns]
            count, taken = len(chosen), ctypes.c_bool(True)
            record = (address, owner, warns, count)
            ranges = (CRange * count)(*(CRange.of(check.rule) for check, _ in chosen))
            facts = (CFacts * count)(*(CFacts(*check.facts(state.sites)) for check, _ in chosen))
            if self.gpu(device):
                views = (CView * count)(*(_view(tensor) for _, tensor in chosen))
                _raise_for(self.library.check_later(*record, views, ranges, facts), device)
            else:
                addresses = (ctypes.c_void_p * count)(*(internals.address_of(tensor) for _, tensor in chosen))
                _raise_for(self.library.copy_for_later(*record, addresses, ranges, facts, ctypes.byref(taken)), device)
            if not taken:  # a check that both records hold does no harm
                return False
        return True

    def devices(self, ledger: Ledger) -> list[str]:
        library, loaded = self.library, list(self._devices.items())
        return [
            name
            for name, address in loaded
            if library and address and (library.has_record(address, ledger.number) or self.replayer(name) is ledger)
        ]

    def shows_fault(self, ledger: Ledger, device: str) -> bool | None:
        if self.library is None or not self.gpu(device):
            return None
        own = bool(self.library.shows_fault(self._devices[device], ledger.number))
        return own or (self.replayer(device) is ledger and self.graphs_show_fault(device))

    def graphs_show_fault(self, device: str) -> bool:
        assert self.library is not None
        return bool(self.library.shows_fault(self._devices[device], REPLAYS))

    def gpus(self) -> list[str]:
        """Those on which the kernel has been loaded."""
        return [device for device in list(self._devices) if self.gpu(device)]

    def faults(self, ledger: Ledger, device: str) -> list[Fault]:
        found = self._collect(ledger.number, device)
        if self.replayer(device) is ledger:
            order = self._replayers[device][1]  # the record has that of the capture
            try:
                found += [fault._replace(order=order) for fault in self._collect(REPLAYS, device)]
            finally:
                del self._replayers[device]
        return found

    def _collect(self, owner: int, device: str) -> list[Fault]:
        assert self.library is not None
        address, record, found = self._devices[device], ctypes.c_void_p(), (CFault * 2)()
        _raise_for(self.library.collect(address, owner, ctypes.byref(record), found), device)
        if found[0].ready:
            state.tainted = True  # before the record goes, so that a gradient on another thread sees one or the other
        if record:
            _raise_for(self.library.recycle(address, record), device)
        return [_fault(fault) for fault in found if fault.ready]


def _fits_the_library(check: Waiting, tensor: Any) -> bool:
    rule = check.rule
    if tensor.dtype not in LETTERS or tensor.dim() > MOST_DIMS or tensor.is_neg() or KINDS[rule.kind].whole:
        return False
    if tensor.is_floating_point():
        return not rule.ignore
    least, most = replacing.whole_limits(rule, -(2**63), 2**63 - 1)
    return least <= most and list(map(type, rule.ignore)) in ([], [int])


def _view(tensor: Any) -> CView:
    return CView(tensor.data_ptr(), ord(LETTERS[tensor.dtype]), tensor.dim(), tuple(tensor.shape), tensor.stride())


def _number(letter: str, bits: int) -> Number:
    if letter in "qiB":
        return bits
    data = struct.pack("<q", bits << 16 if letter == "g" else bits)  # a bfloat16 is the upper half of a float32
    value: float = struct.unpack_from("<f" if letter == "g" else f"<{letter}", data)[0]
    return value


def _fault(found: CFault) -> Fault:
    letter = chr(found.type)
    value, largest = _number(letter, found.value), _number(letter, found.largest)
    consecutive = bool(found.consecutive) and isinstance(value, int)
    return state.sites.fault(list(found.facts), found.count, found.offset, value, largest, consecutive)


def _raise_for(problem: bytes | None, device: str) -> None:
    if problem is not None:
        BACKEND.synchronize(catalog.device_type(device))  # a device that has died raises torch's own error here
        raise DeviceFaultError(f"the native checks on {device} failed ({first_line(problem)}); set SAFEOPS_NATIVE=off")


RECORDS = GateRecords()
