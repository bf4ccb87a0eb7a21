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


def phrase(text: str, any_case: bool = False) -> Phrase:
    """`text`, with any white space."""
    letters = "".join(text.split())
    source = r"\s*".join(map(re.escape, letters))
    if any_case:
        source = "(?i)" + source
    elif letters[:1].isupper():
        source = "(?<![A-Z])(?<![A-Z]-)" + source  # a D-Bus error is no Bus error
    return Phrase(source, (_squash(letters),))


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
