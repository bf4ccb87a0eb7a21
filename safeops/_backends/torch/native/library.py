"""The built library, through ctypes. Each structure here mirrors the one of its name in the C++."""

from __future__ import annotations

import ctypes
import enum
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_longlong, c_void_p, py_object
from pathlib import Path
from typing import Any

from safeops._core.checks.rules import KINDS, Rule
from safeops._core.runtime.sites import MOST_DIMS

NONE = -1
MOST_CHECKS = 6
REPLAYS = -1
"""The owner of the record that every graph on a device writes to."""
PARTS = ("offset", "first_offset", "offset_step")
"""The kind of rule for each `Part` of a check on offsets."""
CFacts = c_longlong * (6 + MOST_DIMS)


class NativeError(Exception):
    """The native checks cannot be used. The message completes "because ..."."""


def first_line(problem: bytes) -> str:
    return problem.decode(errors="replace").partition("\n")[0][:200]


class Action(enum.IntEnum):
    TO_PYTHON = 0
    PASS = 1  # launch the op unchecked
    TRY = 2  # the CPU's kernel refuses bad input by itself, and Python then explains
    CHECK = 3  # wait for the answer
    DEFER = 4  # replace bad values, and leave the fault for a sync point
    VOTE = 5  # the same, if an optimizer step surely follows that `skip` can drop
    DISARM = 6  # only replace bad values: this is a gradient, whose forward op has reported them


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class CView(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_fields(c_longlong, "type dims"), *_fields(c_longlong * MOST_DIMS, "size stride"))


class CRange(ctypes.Structure):
    _fields_ = (
        *_fields(c_double, "low high replacement"),
        *_fields(c_longlong, "low_is_open high_is_closed ignores ignore part first_column from_zero"),
    )

    @classmethod
    def of(cls, rule: Rule) -> CRange:
        kind = KINDS[rule.kind]
        ends = (kind.brackets[0] == "(", kind.brackets[1] == "]")
        ignore = (True, int(rule.ignore[0])) if rule.ignore else (False, 0)
        part = PARTS.index(rule.kind) if rule.kind in PARTS else 0
        return cls(rule.low, rule.high, kind.harmless or 0, *ends, *ignore, part)


class CCheck(ctypes.Structure):
    _fields_ = (
        *_fields(c_longlong, "argument measure of dim dim_at ignore_at rows_at negative offsets replaces"),
        *_fields(c_longlong, "is_declared at_once unless ndim"),
        ("range", CRange),
    )


class CRoute(ctypes.Structure):
    _fields_ = (
        *_fields(c_longlong, "action provisional hides_inner_ops sign warns spares_weights cancels reads"),
        *_fields(c_void_p, "gpu other"),
        ("count", c_longlong),
        ("checks", CCheck * MOST_CHECKS),
    )


class CFault(ctypes.Structure):
    _fields_ = (*_fields(c_longlong, "ready count offset value largest consecutive type"), ("facts", CFacts))


_WITH_GIL: dict[str, tuple[Any, ...]] = {
    "link": (None, py_object, c_void_p, POINTER(c_longlong), c_longlong, c_char_p),
    "next_order": (c_longlong,),
    "deliver_news": (None, py_object),
    "note_new_caller": (None,),
    "level": (c_longlong, py_object),
    "set_level": (None, py_object, c_longlong),
    "learning": (c_bool, py_object),
    "set_learning": (None, py_object, c_bool),
    "read_thread": (None, POINTER(c_longlong)),
    "add_gate": (c_char_p, c_char_p, c_char_p, c_char_p, py_object),
    "add_declared_gate": (c_char_p, c_char_p, c_char_p, c_char_p, py_object, py_object),
    "define_screened": (c_char_p,),
    "device_type": (c_char_p, c_int),
}
_RECORD = (c_void_p, c_longlong, c_bool, c_longlong)  # a device, an owner, whether they only warn, how many checks
_WITHOUT_GIL: dict[str, tuple[Any, ...]] = {
    "new_gpu": (c_char_p, c_void_p, c_int, c_void_p, c_void_p, POINTER(c_void_p), POINTER(c_char_p)),
    "new_aten_device": (c_char_p, c_char_p, POINTER(c_void_p), POINTER(c_char_p)),
    "check_later": (c_char_p, *_RECORD, POINTER(CView), POINTER(CRange), POINTER(CFacts)),
    "copy_for_later": (c_char_p, *_RECORD, POINTER(c_void_p), POINTER(CRange), POINTER(CFacts), POINTER(c_bool)),
    "count_capture": (c_char_p, c_void_p, c_int),
    "note_replay": (c_char_p, c_void_p),
    "shows_fault": (c_bool, c_void_p, c_longlong),
    "has_record": (c_bool, c_void_p, c_longlong),
    "collect": (c_char_p, c_void_p, c_longlong, POINTER(c_void_p), POINTER(CFault)),
    "recycle": (c_char_p, c_void_p, c_void_p),
}


class GateLibrary:
    """`library.collect` is the entry point `safeops_collect`, and so on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            for loader, entries in ((ctypes.PyDLL, _WITH_GIL), (ctypes.CDLL, _WITHOUT_GIL)):
                loaded = loader(str(path))
                for name, (result, *parameters) in entries.items():
                    vars(self)[name] = entry = loaded[f"safeops_{name}"]
                    entry.restype, entry.argtypes = result, parameters
        except (OSError, AttributeError) as error:
            raise NativeError(f"the library does not load ({error})") from None

    def tried(self, new_device: Any, what: str, *arguments: Any) -> int:
        """The address of a new device, once `what` has given the known answers there."""
        device, wrong = c_void_p(), c_char_p()
        problem = new_device(*arguments, ctypes.byref(device), ctypes.byref(wrong))
        if problem is not None:
            raise NativeError(f"{what} failed in the trial ({first_line(problem)!r})")
        if wrong.value:
            raise NativeError(f"{what} gave a wrong answer for {wrong.value.decode()}")
        return int(device.value or 0)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)  # tells a type checker that there are attributes which it cannot see
