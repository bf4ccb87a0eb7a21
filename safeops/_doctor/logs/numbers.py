"""The offending value and its bound in an error's words, and what they say of the cause."""

from __future__ import annotations

import re
from dataclasses import dataclass

# `value` is the offender, and the valid ones run from `low` to just below `end`, or to `last`. The first pattern
# that gives each of these counts, so that a new wording needs no pattern of its own.
_PATTERNS = [
    re.compile(source.replace("#", r"-?\d{1,20}"))
    for source in (
        r"index out of bounds: (?:(?P<low>0) <= )?[^<`]{1,200} < (?P<end>#)L?(?![\w*]| [-+*/])",
        r"but received \S{1,100}:(?P<value>#) >= \S{1,100}:(?P<end>#)",
        r"label\[index\] = (?P<value>#) and class_num = (?P<end>#)",
        r"(?:[Ii]ndex|[Vv]alue) (?P<value>#) (?:is )?out of (?:range|bounds)",
        r"out of bounds: #, range (?P<low>0) to (?P<end>#)",
        r"out of bounds for (?:dimension|dim|axis) # with size (?P<end>#)",
        r"interval \[(?P<low>0), (?P<last>#)\] \(got interval \[(?:0|[1-9]\d{0,19}), (?P<value>#)\]",
        r"(?:range|in|of|within) ?\[(?P<low>#),? ?(?:(?P<end>#)\)|(?P<last>#)\])",
        r"(?<!no )(?<!not )(?:less|smaller) than(?: [a-z_]{3,20})? \[?(?P<end>#)(?!\.?\d)",
        r"(?:expected >= # and|should be) < (?P<end>#)(?!\.?\d)",
        r"less than or equal to \[?(?P<last>#)(?!\.?\d)",
        r"(?:greater (?:than )?or equal to|not? less than|expected >=) \[?(?P<low>#)(?!\.?\d)",
        r"(?:[Bb]ut (?:got|received)[a-z_ ]{0,40}?[:=]?|Target) \[?(?P<value>#)(?!\.?\d)",
    )
]
_HUGE = 10**8  # no vocabulary comes near this


@dataclass(frozen=True)
class Numbers:
    value: int | None
    low: int | None
    end: int | None

    @property
    def is_garbage(self) -> bool:
        return self.value is not None and abs(self.value) >= max(_HUGE, 100 * (self.end or 0))

    def __str__(self) -> str:
        value = "The value is not printed." if self.value is None else f"The value was {self.value}."
        if self.end is None:
            return value + ("" if self.low is None else f" It must be at least {self.low}.")
        low = self.low or 0
        if self.end <= low:
            return f"{value} The range is printed as [{low}, {self.end}): the tensor is empty, or it is a misprint."
        fits = self.value is not None and low <= self.value < self.end
        doubt = " The value is within it, so it was misprinted or the kernel is at fault." if fits else ""
        edge = " That is one past the end." if self.value == self.end else ""
        return f"{value} The valid range is [{low}, {self.end}).{doubt}{edge}"


def read(quote: str) -> Numbers | None:
    found: dict[str, int] = {}
    for match in filter(None, (pattern.search(quote) for pattern in _PATTERNS)):
        found = {name: int(number) for name, number in match.groupdict().items() if number} | found
    end = found["last"] + 1 if "last" in found else found.get("end")
    if end is None and "value" not in found:
        return None
    return Numbers(found.get("value"), found.get("low"), end)
