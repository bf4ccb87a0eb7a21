"""Show other programs' words safely."""

from __future__ import annotations

import re
import textwrap

# Colours, cursor moves and window titles.
TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,300}\x07|\(B)")


def printable(text: str, limit: int = 2000) -> str:
    """`text` on one line of at most `limit` characters, without anything that a terminal would act on."""
    words = " ".join(TERMINAL_CODES.sub("", text).split())
    shown = "".join(character for character in words[: limit + 1] if character.isprintable())
    return shown if len(words) <= limit else shown[: limit - 3] + "..."


def paragraph(label: str, text: str) -> str:
    """`text` wrapped to the right of `label`. Paths and commands are never broken inside a word."""
    return textwrap.fill(
        printable(text),
        width=110,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )
