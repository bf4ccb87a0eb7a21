"""The tables in faults.toml, asserts.toml and libraries.toml."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safeops._core.toml import loads
from safeops._doctor.logs.scan import Phrase, template

# From the most telling to the least. The most telling fault in a log decides the advice.
# A kernel that ran shows that an earlier complaint about the installation was survived.
KINDS = (
    "hardware",
    "refused",
    "input",
    "stated",
    "access",
    "kernel",
    "installation",
    "resource",
    "call",
    "waiting",
    "crash",
    "vague",
    "unknown",
)

# Digits alone are a step count or a loss, so a code counts only behind words that announce one.
_CUDA_CODE = r"(?i)cuda\s?error[\s:=(]{0,4}(?:code[\s:=]{0,4})?%d(?!\.?\d|e[-+]\d)"
_ASCEND_CODE = (
    r"(?i)(?:(?:err|error|ret|return)[\s_]?(?:code|number)(?:\sis)?|runtime\sresult|(?<![a-z])ret"
    r"|(?:acl|npu|ascend)\s?error|错误码)[\s:=\uff1a(\[]{0,4}(?:%d(?!\.?\d)|0x%x(?![0-9a-f]))"
)
_XID = r"(?i)\bXid(?:\s?\([^)]{0,40}\))?(?: error)?[\s:=]{1,3}%d(?!\.?\d)"


@dataclass(frozen=True, eq=False)
class Symptom:
    name: str
    kind: str
    meaning: str
    texts: Sequence[str] = ()
    device: str | None = None
    code: int | None = None
    xids: Sequence[int] = ()  # the numbers under which NVIDIA's driver logs it
    ops: Sequence[str] = ()  # the ops whose kernel prints this
    verdict: str | None = None  # in place of that of its kind
    steps: Sequence[str] = ()  # likewise
    places: Sequence[str] = ()  # how the names of its function or its file begin
    kernels: Sequence[str] = ()  # torch ops that make the same check on the CPU
    subject: str | None = None  # what to say in place of the ops

    @functools.cached_property
    def phrases(self) -> list[Phrase]:
        found = [template(text) for text in self.texts]
        found += [Phrase(_XID % xid, (b"xid", b"%d" % xid)) for xid in self.xids]
        if self.code and self.device == "cuda":
            found.append(Phrase(_CUDA_CODE % self.code, (b"cudaerror", b"%d" % self.code)))
        elif self.code:
            source = _ASCEND_CODE % (self.code, self.code)
            found += [Phrase(source, (spelling % self.code,)) for spelling in (b"%d", b"0x%x")]
        return found


@dataclass(frozen=True)
class Cause:
    """A failure that is known by more than its error code."""

    faults: Sequence[str]  # names or kinds, one of which must be in the log
    clues: Sequence[Sequence[str]]  # near it: one text of each list
    verdict: str
    steps: Sequence[str]
    ops: Sequence[str] = ()


@dataclass(frozen=True)
class Compiled:
    """A way of running many ops as one, and how to switch it off."""

    code: str
    framework: str
    clues: Sequence[str]
    action: str


@dataclass(frozen=True)
class KnownLibrary:
    name: str
    folders: Sequence[str]
    hint: str | None = None


@functools.cache
def _tables() -> dict[str, Any]:
    files = (Path(__file__).with_name(name) for name in ("faults.toml", "asserts.toml", "libraries.toml"))
    return {name: table for file in files for name, table in loads(file.read_text(encoding="utf-8")).items()}


@functools.cache
def assert_forms() -> list[Symptom]:
    return [Symptom(kind="input", **row) for row in _tables()["form"]]


@functools.cache
def input_checks() -> list[Symptom]:
    return [Symptom(kind="input", **row) for row in _tables()["check"]]


@functools.cache
def faults() -> list[Symptom]:
    return [*assert_forms(), *input_checks(), *(Symptom(**row) for row in _tables()["fault"])]


def compiled_code() -> list[Compiled]:
    return [Compiled(**row) for row in _tables()["compiled"]]


@functools.cache
def known_libraries() -> list[KnownLibrary]:
    return [KnownLibrary(**row) for row in _tables()["library"]]


def causes() -> list[Cause]:
    return [Cause(**row) for row in _tables()["cause"]]


def kernel_ops() -> dict[str, str]:
    return _tables()["kernel_ops"]
