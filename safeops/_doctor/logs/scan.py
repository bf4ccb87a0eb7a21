"""Find phrases in a stream of text, keeping only the surroundings of each one's first occurrence."""

from __future__ import annotations

import functools
import itertools
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

Key = TypeVar("Key")

CONTEXT = 48 * 1024  # characters kept on each side of a hit; deep tracebacks from eight ranks fit
_OVERLAP = 2048

# Terminals and PowerShell wrap lines inside words, and pasting joins them, so white space never counts.
_SPACE = b" \t\n\r\f\v"
_LOWER = bytes(range(256)).lower()
_DIGITS_TO_SPACES = bytes.maketrans(b"0123456789", b" " * 10)
_PUNCTUATION = string.punctuation.encode()
_GAPS = {"{n}": r"[-\d\s]{1,24}", "{...}": r"(?s:.{0,300}?)"}
_CONSOLE_WIDTHS = range(79, 241)


@dataclass(frozen=True)
class Phrase:
    source: str  # a regular expression
    needles: tuple[bytes, ...]  # in lower case and without white space; quick to find, and needed for a match

    @functools.cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(self.source)


@dataclass(frozen=True)
class Hit:
    position: int  # in characters, from the start of the log
    before: str
    after: str  # from the phrase on

    @functools.cached_property
    def unwrapped(self) -> tuple[str, int]:
        """The surroundings and the hit's place in them, with the lines that a console broke joined again."""
        before, text = (re.sub(r"\r+\n?", "\n", part) for part in (self.before, self.before + self.after))
        widths = list(map(len, text.split("\n")))
        width = max(widths)
        if width in _CONSOLE_WIDTHS and widths.count(width) >= 3:
            before, text = (re.sub(f"(?m)^(.{{{width}}})\n", r"\1", part) for part in (before, text))
        return text, len(before)


def phrase(text: str, any_case: bool = False) -> Phrase:
    """`text`, with any white space."""
    source = _spaced(text)
    if any_case:
        source = "(?i)" + source
    elif text.lstrip()[:1].isupper():
        source = "(?<![A-Z])(?<![A-Z]-)" + source  # a D-Bus error is no Bus error
    return Phrase(source, (_squash("".join(text.split())),))


def template(text: str) -> Phrase:
    """As `phrase`, where `{n}` stands for a number and `{...}` for a few words."""
    parts = re.split(r"(\{n\}|\{\.\.\.\})", text)
    literals = {part: phrase(part) for part in parts[::2]}
    # What comes before a word matters only where the text begins.
    source = literals[parts[0]].source + "".join(_GAPS.get(part) or _spaced(part) for part in parts[1:])
    needles = sorted((item.needles[0] for item in literals.values()), key=len, reverse=True)
    return Phrase(source, tuple(needles))


def _spaced(text: str) -> str:
    return r"\s*".join(map(re.escape, "".join(text.split())))


def _squash(text: str) -> bytes:
    return text.encode().translate(_LOWER, _SPACE)


def _words(squashed: bytes) -> set[bytes]:
    """What stands between the numbers. A log repeats itself there, so this is far less to search."""
    return set(squashed.translate(_DIGITS_TO_SPACES, _PUNCTUATION).split())


def first_hits(blocks: Iterable[str], wanted: Mapping[Key, Sequence[Phrase]]) -> dict[Key, Hit]:
    """Where each key's phrases first occur, in the order of the log. Memory does not grow with the log."""
    candidates = [
        (key, item, max(_words(item.needles[0]), key=len, default=b""))
        for key, phrases in wanted.items()
        for item in phrases
    ]
    hits: dict[Key, Hit] = {}
    start, previous, current = 0, "", ""
    for following in itertools.chain(blocks, [""]):
        # A match must start in `current`, and may end in the next block.
        text = current + following[:_OVERLAP]
        squashed = _squash(text)
        words = b" ".join(_words(squashed))
        starts: dict[Key, int] = {}
        for key, item, word in candidates:
            if key not in hits and word in words and all(needle in squashed for needle in item.needles):
                match = item.pattern.search(text)
                if match and match.start() < starts.get(key, len(current)):
                    starts[key] = match.start()
        for key, at in sorted(starts.items(), key=lambda pair: pair[1]):
            before, after = previous + current[:at], current[at:] + following[:CONTEXT]
            hits[key] = Hit(start + at, before[-CONTEXT:], after[:CONTEXT])
        start, previous, current = start + len(current), (previous + current)[-CONTEXT:], following
    return hits
