"""Turn a log of any size, however it was saved or pasted, into blocks of plain text."""

from __future__ import annotations

import codecs
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterator
from typing import IO, Any

from safeops._core.terminal import TERMINAL_CODES

BLOCK = 256 * 1024  # bytes
_LONGEST_WORD = 4096

_NOT_TEXT = {
    b"\x89PNG\r\n": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip archive or an Office document",
    b"7z\xbc\xaf": "a 7z archive",
    b"Rar!\x1a": "a RAR archive",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    **{b"BZh%d1AY" % level: "compressed with bzip2" for level in range(1, 10)},
    b"\x7fELF": "a program or a core dump",
}
# What mail, web pages, pagers and JSON (a notebook, a log collector's record) make of a log's characters.
_ESCAPES = {
    "\0": "",  # a crash's unwritten pages
    "&nbsp;": " ",
    "\xa0": " ",
    "&lt;": "<",
    "&gt;": ">",
    "&quot;": '"',
    "&amp;": "&",
    '\\"': '"',
    **dict.fromkeys(("^[[", "\\u001b[", "\\x1b[", "\\033["), "\x1b["),
}


class UnreadableError(Exception):
    """The input is not text. The message completes "the log ..."."""


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, as a pipe cannot seek."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def blocks(file: IO[bytes]) -> Iterator[str]:
    """Raises UnreadableError or OSError."""
    chunks = _chunks(file)
    # A log that was emptied while its job wrote to it starts with a hole of NULs.
    head = next(filter(None, (chunk.lstrip(b"\0") for chunk in chunks)), b"")
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise UnreadableError(f"is {kind}; give it as plain text or gzip")
    texts = codecs.iterdecode(itertools.chain([head], chunks), json.detect_encoding(head), errors="replace")
    for text in _cut_between_words(texts):
        for escape, plain in _ESCAPES.items():
            if escape[0] in text:  # a search for one character is far quicker than a replace
                text = text.replace(escape, plain)
        yield TERMINAL_CODES.sub("", text)


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    head = file.read(BLOCK)
    if not head.startswith(b"\x1f\x8b"):
        while head:
            yield head
            head = file.read(BLOCK) if len(head) == BLOCK else b""  # a terminal would ask for a second Ctrl-D
        return
    unpacked = gzip.GzipFile(fileobj=_Rewound(head, file))
    try:
        while chunk := unpacked.read1(BLOCK):
            yield chunk
    except EOFError:  # the job died while writing it, and what came before still counts
        return
    except (zlib.error, gzip.BadGzipFile) as error:
        raise UnreadableError(f"is a damaged gzip file: {error}") from None


def _cut_between_words(texts: Iterator[str]) -> Iterator[str]:
    """Blocks that end in white space, so that no escape or colour code is split between two."""
    pending = ""
    for text in texts:
        pending += text
        if len(pending) >= BLOCK // 2:
            cut = max(pending.rfind(space, -_LONGEST_WORD) for space in " \n\r") + 1 or len(pending)
            yield pending[:cut]
            pending = pending[cut:]
    yield pending
