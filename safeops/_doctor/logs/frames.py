"""Python's tracebacks in a log, however they were printed, and the user's own line in them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from safeops._doctor.logs import libraries
from safeops._doctor.logs.scan import Hit, Phrase

_START = re.compile(
    r"Traceback\s*\(most\s*recent\s*call\s*last\)|(?P<reversed>\(most recent call first\)|The function call stack)"
)
# In a saved program's error, Paddle prints the traceback of the export, which ran elsewhere and perhaps years ago.
EXPORTERS = re.compile(r"(?s)In\s?user\s?code:.{0,30000}?(?=[A-Z]\w{0,40}Error:|In\s?user\s?code:)")
_FUNCTION = r"(?P<function><[\w :]{1,100}>|\w{1,100})"
_LINE = r"(?P<line>\d{1,9})"
# What marks the current line where several are shown: IPython's arrow, and Rich's.
_MARKED = r"(?:\n[^\n]{0,300}){0,12}?\n(?: {0,9}-{1,9}>|[^\n]{0,60}\u2771) {0,9}"
# Rich breaks a long path at the edge of its box.
_EDGE = r" {1,300}\u2502\n[^\n\u2502]{0,60}\u2502 "
_SOURCE = r"(?P<source>[^\n]{0,300})"
_PATH = r"(?<![^\s\u2502])(?P<file>[^\s\"\u2502]{1,500}\.py)"
# Python's own. Its source is on the next line, behind whatever prefix a launcher gives every line.
_PLAIN = re.compile(rf'File\s*"(?P<file>[^"]{{1,500}})",\s*line\s*{_LINE}(?:,?\s*in\s+{_FUNCTION})?')
_OTHERS = [
    re.compile(source)
    for source in (
        # IPython 8, and IPython before it
        rf"File {_PATH}:{_LINE}(?:, in (?:[\w.<>]{{1,200}}\.)?{_FUNCTION})?(?:[^\n]{{0,999}}{_MARKED}\d+ {_SOURCE})?",
        rf"(?P<file>Cell In ?\[\d{{1,9}}\]), line {_LINE}(?:[^\n]{{0,999}}{_MARKED}\d+ {_SOURCE})?",
        rf"(?m)^(?P<file>\S{{1,500}}\.py|<ipython-input-[\w-]{{1,50}}>|Input In \[\d{{1,9}}\]),? in {_FUNCTION}"
        rf"[^\n]{{0,999}}{_MARKED}{_LINE} {_SOURCE}",
        # Rich, pytest and MindSpore's compiler
        rf"\u2502 (?P<file>[^\s\u2502]{{1,300}}?(?:{_EDGE}[^\s\u2502]{{1,300}}?){{0,2}}?):{_LINE}(?:{_EDGE}| )"
        rf"in(?:{_EDGE}| ){_FUNCTION}(?:[^\n]{{0,300}}{_MARKED}\d+ {_SOURCE})?",
        rf"(?m)^{_PATH}:{_LINE}: in {_FUNCTION}(?:\n    {_SOURCE})?",
        rf"In file {_PATH}[:(]{_LINE}\)?(?:[,:] ?[\d~]{{1,20}})?(?:/(?P<source>[^\n]{{0,300}})/)?",
    )
]
_OUR_PLACE = re.compile(r"\n(?:\S{1,40}:)? +at ([^\n]{1,500}?):(\d{1,9})\b")
_EXCEPTION = re.compile(r"(?:Error|Exception):\s{0,30000}[^\n]{0,600}")


@dataclass(frozen=True)
class Frame:
    file: str
    line: str
    function: str = ""
    source: str = ""
    library: str | None = None  # None for the user's own code

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" + (f", in {self.function}" if self.function else "")


@dataclass(frozen=True)
class _Traceback:
    start: int
    end: int
    frames: list[Frame]  # from the outermost
    message: str


def tracebacks(hits: Sequence[Hit], phrases: Sequence[Phrase]) -> list[list[Frame]]:
    """The tracebacks around `hits`: first those that end in one of `phrases`, and then the others by their distance.

    A crash or a pasted fragment has none of the first sort.
    """
    ranked = []
    for order, (text, at) in enumerate(hit.unwrapped for hit in hits):
        for found in _tracebacks(EXPORTERS.sub(lambda match: " " * len(match[0]), text)):
            if any(item.pattern.search(found.message) for item in phrases):
                ranked.append(((0, order, found.start), found.frames))
            elif not (found.message and found.end < at):  # that is an earlier error, which the job survived
                ranked.append(((1, order, max(found.start - at, at - found.end)), found.frames))
    return [frames for _, frames in sorted(ranked, key=lambda pair: pair[0])]


def users_line(found: Sequence[Sequence[Frame]]) -> Frame | None:
    """The user's innermost line. A worker's traceback may have none, and its parent's then gives it."""
    own = (frame for frames in found for frame in reversed(frames) if not frame.library)
    others = [frame for frames in found[:1] for frame in frames]
    # Failing that, the model's code in a library says more than the framework's does.
    outside = [frame for frame in others if frame.library not in libraries.PLUMBING] or others
    return next(own, outside[-1] if outside else None)


def stated_line(hit: Hit) -> Frame | None:
    """The line that an error of safeops' gives. A deferred check raises later, so its traceback shows another."""
    text, at = hit.unwrapped
    place = _OUR_PLACE.search(text, at, at + 2000)
    return Frame(place[1], place[2]) if place else None


def _tracebacks(text: str) -> Iterator[_Traceback]:
    starts = [(0, False), *((match.start(), bool(match["reversed"])) for match in _START.finditer(text))]
    matches = sorted((match for form in (_PLAIN, *_OTHERS) for match in form.finditer(text)), key=re.Match.start)
    for (start, is_reversed), (end, _) in zip(starts, [*starts[1:], (len(text), False)]):
        if inside := [match for match in matches if start <= match.start() < end]:
            frames = [_frame(match) for match in (inside[::-1] if is_reversed else inside)]
            if frames[0].function == "<module>" and not libraries.is_installed(frames[0].file):
                frames[0] = replace(frames[0], library=None)  # a script is the user's, in whichever checkout
            last = inside[-1].end()
            near = _EXCEPTION.search(text, last, min(end, last + 2000))
            message = _EXCEPTION.match(text, near.start(), end) if near else None
            yield _Traceback(
                inside[0].start(), message.end() if message else last, frames, message[0] if message else ""
            )


def _frame(match: re.Match[str]) -> Frame:
    parts = match.groupdict("")
    file = re.sub(f"{_EDGE}|\n", "", parts["file"])
    source = _next_line(match) if match.re is _PLAIN else parts["source"]
    return Frame(file, parts["line"], parts.get("function", ""), source.strip(" \u2502"), libraries.of_python(file))


def _next_line(frame: re.Match[str]) -> str:
    text = frame.string
    indent = frame.start() - text.rfind("\n", 0, frame.start()) - 1
    rest, _, following = text[frame.end() : frame.end() + 1000].partition("\n")
    if rest.strip():  # the lines were joined
        return re.split(r'File\s*"|\b[\w.]{0,80}Error:', rest)[0] if "(" in rest[:200] else ""
    line = following.partition("\n")[0]
    if line[indent:].startswith("  "):
        return line[indent:]
    # Pasting into a web page takes the indentation away.
    return line if indent == 0 and not re.match(r'File\s*"|[\w.]*(Error|Exception)\b', line) and "(" in line else ""
