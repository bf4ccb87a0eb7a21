"""Keep the names that users give to files, patches and devices from acting on a terminal."""

from __future__ import annotations

import re

# Control characters, and those that reorder or break a line.
_ACTIVE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """`text` on one line, with each such character as Python would escape it, so that a name can still be found."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def inert_lines(text: str) -> str:
    return "\n".join(map(inert, text.split("\n")))
