"""What a fault said: its words, the kernel that it is in, and the numbers that it holds."""

from __future__ import annotations

import re
from dataclasses import dataclass

from safeops._doctor.logs.faults import Symptom, input_checks
from safeops._doctor.logs.scan import Hit

_REACH = 1500  # characters; old releases of torch print a kernel's whole signature

_WORD = re.compile(r"(?:Device-side |failed )?[Aa]ssertion")
_PLACE = re.compile(r"([\w.+-]{1,100}\.(?:cuh?|h|hpp|cpp|cc|hip|mm?|py)):(\d{1,9})")
_THREAD = re.compile(r":? *(?:block|global id): *\[.*")
_FUNCTION = re.compile(r"(\w{1,100})(?:<[^()]{0,500}>)?(?:\(|:?\s*$)")
_NAMELESS = {"operator", "unknown", "auto"}  # a lambda, and a kernel that Triton compiled
# Where lines were run together, the next one starts at one of these.
_NEXT_LINE = re.compile(r"\n|Traceback \(most|(?<=failed\.) ?(?=\S*[/\\])")

# CANN gives its reason on a later line, behind a code such as EZ1001. Those that end in 9999 give none.
_CANN_REASON = re.compile(r"\bE[A-Z0-9](?!9999)\d{4}\)?: ")

_NUMBER = r"-?\d{1,20}"
# `value` is the offender, and the valid ones run from `low` to just below `end`, or to `last`.
_NUMBERS = [
    re.compile(source.replace("#", _NUMBER))
    for source in (
        r"index out of bounds: (?:(?P<low>0) <= )?[^<`]{1,200} < (?P<end>#)L?(?![\w*]| [-+*/])",
        r"equal to \[(?P<low>#)\] and less than \[(?P<end>#)\], but received \[(?P<value>#)",
        r"less than \[(?P<end>#)\] and greater (?:than )?or equal to \[?(?P<low>#)\]?, but received \[(?P<value>#)",
        r"expected >= (?P<low>#) and < (?P<end>#),(?: or == #,)? but got (?P<value>#)",
        r"Index (?P<value>#) out of range ?\[(?P<low>#),? (?P<end>#)\)",
        r"index (?P<value>#) is out of bounds: #, range (?P<low>0) to (?P<end>#)",
        r"interval \[(?P<low>0), (?P<last>#)\] \(got interval \[(?:0|[1-9]\d{0,19}), (?P<value>#)\]",
        r"should be in the range \[(?P<low>#), (?P<end>#)\), but got (?P<value>#)",
        r"(?:but (?:got|received)(?: an id value)?:?|Target) \[?(?P<value>#)(?!\.?\d)",
    )
]


@dataclass(frozen=True)
class Assertion:
    text: str
    file: str = ""
    line: str = ""
    function: str = ""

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
    head = text[max(0, start - _REACH) : start].rpartition("\n")[2]
    words = _rest_of_line(text, start)
    places = list(_PLACE.finditer(head))
    if not places:
        return Assertion(words)
    place = places[-1]
    function = _FUNCTION.search(_THREAD.sub("", head[place.end() :]))
    return Assertion(words, place[1], place[2], function[1] if function and function[1] not in _NAMELESS else "")


def message(hit: Hit) -> str:
    """The line that holds `hit`, or the one after it in which CANN gives the reason."""
    text, at = hit.unwrapped
    if reason := _CANN_REASON.search(text, at, at + _REACH):
        return _rest_of_line(text, reason.start()).replace("): ", ": ", 1)
    return (text[max(0, at - 200) : at].rpartition("\n")[2] + _rest_of_line(text, at)).strip()


def _rest_of_line(text: str, start: int) -> str:
    return _NEXT_LINE.split(text[start : start + _REACH], maxsplit=1)[0].rstrip()


def numbers(quote: str) -> str | None:
    """The offending value and the valid range, as far as `quote` gives them."""
    match = next(filter(None, (pattern.search(quote) for pattern in _NUMBERS)), None)
    if match is None:
        return None
    found = {name: int(number) for name, number in match.groupdict().items() if number}
    end = found["last"] + 1 if "last" in found else found.get("end")
    value = f"The value was {found['value']}." if "value" in found else "The value is not printed."
    if end is None:
        return value
    low = found.get("low", 0)
    fits = low <= found.get("value", end) < end
    doubt = " The value is within it, so it was misprinted or the kernel is at fault." if fits else ""
    return f"{value} The valid range is [{low}, {end}).{doubt}"
