"""Keep text that safeops did not write, such as a file's name or a line of a log, from acting on a terminal."""

from __future__ import annotations

import re
import unicodedata

# Colours, cursor moves and window titles.
TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,300}\x07|\(B)")


def inert(text: str) -> str:
    """`text` on one line. A character that does not print is escaped as in Python, so a name can still be found."""
    return text if text.isprintable() else "".join(map(_shown, text))


def _shown(character: str) -> str:
    is_space = character == "\t" or unicodedata.category(character) == "Zs"
    return character if character.isprintable() or is_space else ascii(character)[1:-1]


def inert_lines(text: str) -> str:
    return "\n".join(map(inert, text.split("\n")))


def excerpt(text: str, limit: int = 2000) -> str:
    """Another program's words, inert and without their colours or layout, in at most `limit` characters."""
    shown = inert(" ".join(TERMINAL_CODES.sub("", text).split())[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."
