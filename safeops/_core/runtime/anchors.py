"""Name a line of the user's by its function and not by its number, so that the name survives when the line moves.

A compiled graph holds these names and is cached under them. So a comment, a blank line or an edit to another function
leaves the cache valid, and an error still shows the line's present number.
"""

from __future__ import annotations

import collections
import dis
import functools
import linecache
import warnings
import zlib
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from safeops._core.runtime.location import Line


class Anchor(NamedTuple):
    file: str
    function: str  # its dotted name
    outline: int  # a checksum of its names and its length, so that a rewritten function is not taken for it
    rank: int  # among the function's lines that hold code


_lines: dict[Anchor, Line] = {}
"""Where each was when this process last compiled it. The file may have been edited since."""


def anchored(line: Line) -> Anchor | Line:
    """The line itself, if its source cannot be read."""
    anchor = _index(line.file).anchors.get(line.number)
    if anchor is None:
        return line
    _lines[anchor] = line
    return anchor


def line_of(place: Anchor | Line | None) -> Line | None:
    """None if the code was compiled by another process, and its function has since changed or gone."""
    if not isinstance(place, Anchor):
        return place
    return _lines.get(place) or _index(place.file).lines.get(place)


def read_again() -> None:
    """Call it before a graph is anchored: a module may have been edited and reloaded."""
    _index.cache_clear()


class _Index(NamedTuple):
    anchors: dict[int, Anchor]  # by line number
    lines: dict[Anchor, Line]


@functools.cache
def _index(file: str) -> _Index:
    linecache.checkcache(file)
    return _index_of_source(file, "".join(linecache.getlines(file)))


@functools.lru_cache(64)
def _index_of_source(file: str, source: str) -> _Index:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gave them when it first compiled the file
            module = compile(source, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):  # a notebook's cell, or a file in the middle of an edit
        return _Index({}, {})
    anchors = dict(_walk(module, ""))  # an inner function comes later, and so wins a line that it shares
    return _Index(anchors, {anchor: Line(file, number) for number, anchor in anchors.items()})


def _walk(code: CodeType, function: str) -> Iterator[tuple[int, Anchor]]:
    numbers = sorted({number for _, number in dis.findlinestarts(code) if number})
    outline = zlib.crc32(repr((code.co_names, len(numbers))).encode())
    yield from ((number, Anchor(code.co_filename, function, outline, rank)) for rank, number in enumerate(numbers))
    seen: collections.Counter[str] = collections.Counter()
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            repeat = f"#{seen[inner.co_name]}" if seen[inner.co_name] else ""
            seen[inner.co_name] += 1
            yield from _walk(inner, f"{function}.{inner.co_name}{repeat}".lstrip("."))
