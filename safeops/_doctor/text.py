"""Lay out the paragraphs that the commands print."""

from __future__ import annotations

import textwrap

from safeops._core.terminal import excerpt


def paragraph(label: str, text: str) -> str:
    """`text` wrapped to the right of `label`. Paths and commands are never broken inside a word."""
    return textwrap.fill(
        excerpt(text),
        width=110,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )
