"""The vendors' version tables, and their ways of spelling a version."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

from safeops._core.toml import loads

Numbers = tuple[int, ...]

_ASCEND = re.compile(r"(\d{1,4})\.(\d{1,4})(?:\.(rc|t)?(\d{1,4}))?(?![0-9a-z])", re.IGNORECASE | re.ASCII)
# Test builds come before release candidates, which come before the release x.y.0.
_STAGES = {"t": -20_000, "rc": -10_000, "": 0}


@functools.cache
def tables() -> dict[str, Any]:
    return loads(Path(__file__).with_name("versions.toml").read_text(encoding="utf-8"))


def numbers(text: str | None) -> Numbers:
    """The dotted numbers that `text` starts with: (2, 1, 0) for "2.1.0+cu118", and () if there are none."""
    match = re.match(r"\d{1,9}(?:\.\d{1,9})*", text or "", re.ASCII)
    return tuple(map(int, match[0].split("."))) if match else ()


def dotted(version: Numbers) -> str:
    return ".".join(map(str, version))


def ascend_release(text: str | None) -> Numbers:
    """A sortable form of the release in "8.0.RC1", "24.1.rc2.2" or "8.1.RC1.alpha001"; () if there is none.

    A patch or an alpha counts as the release that it belongs to.
    """
    match = _ASCEND.match(text or "")
    if not match:
        return ()
    major, minor, stage, number = match.groups("")
    return (int(major), int(minor), *([_STAGES[stage.lower()] + int(number)] if number else []))


def same_release(first: str, second: str) -> bool:
    """Whether two Ascend versions agree as far as both go: "8.2" is "8.2.RC1"; "8.0.0" is not "8.0.RC1"."""
    pairs = list(zip(ascend_release(first), ascend_release(second)))
    return bool(pairs) and all(left == right for left, right in pairs)


def cuda_row(runtime: Numbers) -> dict[str, Any] | None:
    """What the tables say of a CUDA version, if they know its major."""
    rows = [row for row in tables()["cuda"] if runtime[:1] <= numbers(row["since"]) <= runtime]
    return max(rows, key=lambda row: numbers(row["since"]), default=None)


def cuda_version(number: int) -> Numbers:
    """Decode a version as CUDA's functions return it: 11020 is 11.2, and 0 is unknown."""
    return (number // 1000, number % 1000 // 10) if number > 0 else ()
