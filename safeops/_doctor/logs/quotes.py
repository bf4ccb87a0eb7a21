"""What a fault said: its words, and the file and function of an assert."""

from __future__ import annotations

import re
from dataclasses import dataclass

from safeops._doctor.logs.faults import Symptom, input_checks
from safeops._doctor.logs.scan import Hit

_REACH = 1500  # characters; old releases of torch print a kernel's whole signature

_WORD = re.compile(r"(?:Device-side |failed )?[Aa]ssertion")
_PLACE = re.compile(
    r"(?<![\w.+/\\-])([\w.+/\\-]{0,400}[/\\])?([\w.+-]{1,100}\.(?:cuh?|h|hpp|cpp|cc|hip|mm?|py)):(\d{1,9})"
)
_BREAK = re.compile(r" *\n(?!Error:)")
_THREAD = re.compile(r":? *(?:block|global id): *\[.*")
_FUNCTION = re.compile(r"(\w{1,100})(?:<[^()]{0,500}>)?(?:\(|:?\s*$)")
_NAMELESS = {"operator", "unknown", "auto"}  # a lambda, and a kernel that Triton compiled
# Where lines were run together, the next one starts at one of these.
_NEXT_LINE = re.compile(
    r"\n|Traceback \(most|={9}|\[FUNC:|(?<=failed\.) ?(?=\S{0,400}[/\\])"
    r"|(?:Error: ?)?(?:\.\.|[A-Z]:)?[/\\]?[\w+-]{1,100}[/\\][\w.+/\\-]{1,400}:\d{1,9}:? (?:Assertion|.{0,200}block:)"
)

# CANN gives its reason on a later line, behind a code such as EZ1001 and perhaps a process and a time.
_CANN_REASON = re.compile(
    r"\b(E[A-Z0-9]\d{4})\)?(?:\[PID: ?\d+\])?:? +(?:\[PID: ?\d+\] +)?"
    r"(?:\d{4}-[\d:.-]{10,30} +)?(?![\s\d]|Inner Error|\[PID)"
)
# What loggers and the sanitizer put before a message.
_PREAMBLE = re.compile(r".*(?:\.(?:cc|cpp|h|py):\d{1,9}\](?: \w{1,100}\])?|={5})")
# Paddle gives a failed comparison's numbers on the next line.
_PADDLE_HINT = re.compile(r"\s{1,9}(\[Hint: Expected [^\n]{1,300}?\.\])")
# Where a vendor says why, or what to do.
_STATED = re.compile(r"Possible Cause: |Solution: ")


@dataclass(frozen=True)
class Assertion:
    text: str
    file: str = ""
    line: str = ""
    function: str = ""
    folder: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" + (f", in {self.function}" if self.function else "")
        return f"{place}: {self.text}" if self.file else self.text

    @property
    def names(self) -> list[str]:
        """What may name its op, the most exact first."""
        return [name for name in (self.function, self.file.partition(".")[0]) if name]

    @property
    def known_as(self) -> Symptom | None:
        """Its row in the table. The text comes first, since one kernel can carry the checks of many ops."""
        rows = input_checks()
        by_text = (row for row in rows if any(item.pattern.search(self.text) for item in row.phrases))
        by_place = (row for row in rows for name in (self.function, self.file) if name.startswith(tuple(row.places)))
        return next(by_text, None) or next(by_place, None)


def assertion(hit: Hit) -> Assertion:
    """The assert at `hit`. Each vendor prints a file, perhaps a function and a thread, and then the text."""
    text, at = hit.unwrapped
    word = _WORD.search(text, at, at + _REACH)
    start = word.start() if word else at
    head = text[max(0, start - _REACH) : start].rstrip().rpartition("\n")[2]
    words = _rest_of_line(text, start)
    # A paste may break the line after each of Paddle's parts.
    if "paddle" in head.lower() and words.endswith("failed.") and (gap := _BREAK.match(text, start + len(words))):
        words += " " + _rest_of_line(text, gap.end())
    places = list(_PLACE.finditer(head))
    if not places:
        return Assertion(words)
    place = places[-1]
    function = _FUNCTION.search(_THREAD.sub("", head[place.end() :]))
    name = function[1] if function and function[1] not in _NAMELESS else ""
    return Assertion(words, place[2], place[3], name, place[1] or "")


def message(hit: Hit, is_cann: bool = False) -> str:
    """The line that holds `hit`, or the one from there on in which CANN gives its reason."""
    text, at = hit.unwrapped
    head = text[max(0, at - 200) : at].rpartition("\n")[2]
    if is_cann and (reason := _CANN_REASON.search(text, at - len(head), at + _REACH)):
        return f"{reason[1]}: {_rest_of_line(text, reason.end())}"
    words = _rest_of_line(text, at)
    hint = _PADDLE_HINT.match(text, at + len(words))
    return (_PREAMBLE.sub("", head) + words + (f" {hint[1]}" if hint else "")).strip()


def stated_cause(hit: Hit) -> str | None:
    """What the vendor's own message gives as the cause and the cure."""
    text, at = hit.unwrapped
    said = [
        _rest_of_line(text, match.start()) for match in _STATED.finditer(text, max(0, at - _REACH), at + 2 * _REACH)
    ]
    return " ".join(list(dict.fromkeys(line for line in said if "N/A" not in line))[:2]) or None


def _rest_of_line(text: str, start: int) -> str:
    end = _NEXT_LINE.search(text, start + 1, start + _REACH)
    return text[start : end.start() if end else start + _REACH].rstrip()
