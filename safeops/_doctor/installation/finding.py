"""What a check reports. A hard limit is an error; a pairing that a vendor only recommends is a warning."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    level: str
    check: str
    found: str
    where: str | None = None
    expected: str | None = None
    fix: str | None = None


def note(check: str, found: str, where: object = None) -> Finding:
    return Finding("info", check, found, None if where is None else str(where))


def warning(check: str, found: str, *, where: object, expected: str, fix: str) -> Finding:
    return Finding("warning", check, found, str(where), expected, fix)


def error(check: str, found: str, *, where: object, expected: str, fix: str) -> Finding:
    return Finding("error", check, found, str(where), expected, fix)
