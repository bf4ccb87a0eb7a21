"""Which op and which line of the user's code a log blames."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from safeops._core import catalog
from safeops._doctor.logs.faults import kernel_ops
from safeops._doctor.logs.scan import Hit, Phrase

# Each pattern comes with whether the device itself wrote that name, or only the host that noticed the fault.
_OP_PATTERNS = (
    (re.compile(r"(?:Bad(?:Index|Value|Input)|DeviceFault)Error: (\w{1,100}(?:::\w{1,100})?): "), True),
    (re.compile(r"fault\s*op_name\s*= ?([A-Za-z][\w/.-]{0,500})"), True),
    (re.compile(r"Dump\s*node\s*\(([A-Za-z][\w/.-]{0,500})\)"), True),
    (re.compile(r"fault\s*kernel_name\s*= ?([A-Za-z][\w/.-]{0,500})"), True),
    (re.compile(r"\[operator\s*<\s*(\w{1,100})\s*>\s*error"), False),
    (re.compile(r"Launch\s*kernel\s*failed(?::|,\s*(?:kernel\s*full\s*)?name:)\s*([A-Za-z][\w/.-]{0,500})"), False),
    (re.compile(r"current\s*working\s*operator\s*name\s*is\s*(\w{1,100})"), False),
    (re.compile(r"call\s*(aclnn\w{1,100})\s*failed"), False),
    (re.compile(r"(aclnn\w{1,100})\s*call\s*failed"), False),
    (re.compile(r"SyncStream\s*failed\s*for\s*op\s*(\w{1,100})"), False),
    (re.compile(r"For\s*'(\w{1,100})',\s*the\s*'input_indices'"), False),
)
_DECORATION = re.compile(r"-op\d+.*|_[0-9a-f]{16,}.*|GetWorkspaceSize$|^(aclnn(Inplace)?|te_)")
_VARIANT = re.compile(r"(grad|backward|impl|forward|kernel|cuda|base|op|v?\dd?)+$")

_TRACEBACK = re.compile(r"Traceback\s*\(most\s*recent\s*call\s*last\)|\(most recent call first\)")
_FRAME = re.compile(
    r'File\s*"(?P<file>[^"]{1,500})",\s*line\s*(?P<line>\d{1,9})(?:,?\s*in\s+(?P<function><\w+>|\w{1,100}))?'
    r"|File (?P<notebook_file>[^\s\"]{1,500}\.py):(?P<notebook_line>\d{1,9})"
    r"|(?P<cell>Cell In ?\[\d{1,9}\]), line (?P<cell_line>\d{1,9})"
)
_OUR_PLACE = re.compile(r"\n(?:\S{1,40}:)? +at ([^\n]{1,500}?:\d{1,9})\b")
_EXCEPTION = re.compile(r"(?:Error|Exception):\s{0,9}[^\n]{0,600}")
_LIBRARY = re.compile(
    r"(site|dist)-packages/|/lib(64)?/python\d|/Lib/|^<(frozen|string|decorator)|/safeops/(_|testing/)"
)


@dataclass(frozen=True)
class Op:
    name: str  # as the log spells it
    from_device: bool

    @property
    def safeops_name(self) -> str | None:
        plain = _DECORATION.sub("", self.name).replace("_", "").lower()
        names = {op.replace("_", ""): op for op in catalog.OPS} | kernel_ops()
        return names.get(plain) or names.get(_VARIANT.sub("", plain))


@dataclass(frozen=True)
class SourceLine:
    place: str
    source: str
    in_library: bool


def op(hits: Sequence[Hit]) -> Op | None:
    """The op named nearest to the first of `hits` that has one, a name from the device before any other."""
    excerpts = [hit.unwrapped for hit in hits]
    for pattern, from_device in _OP_PATTERNS:
        for text, at in excerpts:
            nearest = min(pattern.finditer(text), key=lambda match: abs(match.start() - at), default=None)
            if nearest:
                node = nearest[1].rstrip("/.").rpartition("/")[2]
                return Op(re.sub(r"-op\d+.*", "", node), from_device)
    return None


def line(hits: Sequence[Hit], phrases: Sequence[Phrase]) -> SourceLine | None:
    """The innermost line of the user's, in the first traceback that ends in one of `phrases`.

    Crashes and pasted fragments have no such traceback, so the one nearest to the first hit stands in.
    """
    nearest: list[SourceLine] = []
    for text, at in (hit.unwrapped for hit in hits):
        distances = []
        for start, end, lines, message in _tracebacks(text):
            if any(item.pattern.search(message) for item in phrases):
                return _innermost(lines)
            if not (message and end < at):  # that is an earlier error, which the job survived
                distances.append((max(start - at, at - end), lines))
        nearest = nearest or min(distances, key=lambda pair: pair[0], default=(0, []))[1]
    return _innermost(nearest) if nearest else None


def stated_line(hit: Hit) -> SourceLine | None:
    """The line that an error of safeops' gives. A deferred check raises later, so its traceback shows another."""
    text, at = hit.unwrapped
    place = _OUR_PLACE.search(text, at, at + 2000)
    return SourceLine(place[1], "", in_library=False) if place else None


def _innermost(lines: Sequence[SourceLine]) -> SourceLine:
    return next((line for line in reversed(lines) if not line.in_library), lines[-1])


def _tracebacks(text: str) -> Iterator[tuple[int, int, list[SourceLine], str]]:
    """Each traceback's extent, its frames from the outermost, and its exception's message."""
    starts = [0, *(match.start() for match in _TRACEBACK.finditer(text))]
    for start, end in zip(starts, [*starts[1:], len(text)]):
        frames = list(_FRAME.finditer(text, start, end))
        if frames:
            lines = [_line(frame) for frame in frames]
            if text.startswith("(most recent call first)", start):  # faulthandler's order
                lines.reverse()
            last = frames[-1].end()
            message = _EXCEPTION.search(text, last, min(end, last + 2000))
            yield frames[0].start(), message.end() if message else last, lines, message[0] if message else ""


def _line(frame: re.Match[str]) -> SourceLine:
    file = (frame["file"] or frame["notebook_file"] or frame["cell"]).replace("\n", "")
    place = f"{file}:{frame['line'] or frame['notebook_line'] or frame['cell_line']}"
    place += f", in {frame['function']}" if frame["function"] else ""
    # The source is on the next line, behind whatever prefix the launcher gives every line, and further in.
    text = frame.string
    indent = frame.start() - text.rfind("\n", 0, frame.start()) - 1
    rest, _, following = text[frame.end() : frame.end() + 1000].partition("\n")
    source = following.partition("\n")[0][indent:]
    is_source = frame["file"] and not rest.strip() and source.startswith("  ")
    library = _LIBRARY.search(re.sub(r"\\+", "/", file))
    return SourceLine(place, source.strip() if is_source else "", bool(library))
