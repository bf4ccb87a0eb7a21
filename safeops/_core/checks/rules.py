"""What valid input is.

Every rule says that each element of some tensor lies in a range. A condition of another shape becomes a
range on a derived tensor: offsets never fall if their differences are at least 0. So one mechanism checks,
explains, defers and replays them all. An op's description in `safeops._ops` picks the tensors.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import inf
from typing import Any, Callable, NamedTuple

from safeops._core.terminal import excerpt

Number = float  # ints too

# How much of an argument one bad value spoils: itself, its row along the last dimension, or everything.
ELEMENT, ROW, WHOLE = "element", "row", "whole"


class Kind(NamedTuple):
    noun: str
    brackets: str  # which ends of the range are allowed, as in "[)"
    is_index: bool  # a BadIndexError rather than a BadValueError
    harmless: Number | None  # replaces what is bad so that the kernel can run; None if it can run anyway
    problem: str = "is outside {range}"
    warns: bool = False  # legal but suspect
    whole: bool = False  # a float must be a whole number


# Dumps store these names.
KINDS = {
    "index": Kind("index", "[)", True, 0),
    "id": Kind("id", "[)", True, 0),
    "label": Kind("label", "[)", True, 0),
    "float_label": Kind("label", "[)", True, 0, "is not a whole number in {range}", whole=True),
    "batch_index": Kind("batch index", "[)", True, 0),
    "offset": Kind("offset", "[)", True, 0),
    "first_offset": Kind("offset", "[)", True, 0, "is not 0"),
    "offset_step": Kind("step", "[)", False, 0, "makes the offsets fall"),
    "mask_count": Kind("count", "[]", False, 0, "the mask selects {value} elements, but the source holds {high}"),
    "probability": Kind("value", "[]", False, 0.5),
    "within": Kind("value", "[]", False, 0),
    "weight": Kind("value", "[)", False, 1, "is not finite and >= 0"),
    "row_total": Kind("total", "(]", False, 1, "leaves nothing to draw"),
    "loss_input": Kind("value", "[]", False, None, "is not a number"),
    "loss": Kind("value", "()", False, None, "is not finite"),
    "gradient": Kind("value", "()", False, None, "is not finite"),
    "soft_target": Kind("value", "[]", False, None, warns=True),
    "box": Kind("value", "[]", False, None, "is not a number", warns=True),
    "magnitude": Kind("value", "[]", False, 1, "is not a number >= 0"),
    "count": Kind("count", "[)", False, 0),
    "length": Kind("length", "[)", False, 0),
    "part": Kind("length", "[)", False, 0),
    "total": Kind("sum", "[)", False, 0, "the sum of {place} is {value}, but the size to fill is {most}"),
    "boundary": Kind("offset", "[)", True, 0),
    "boundary_step": Kind("step", "[)", False, 0, "makes the offsets fall"),
    "first_pointer": Kind("offset", "[)", True, 0, "is not 0"),
    "last_pointer": Kind("offset", "[)", True, 0, "{place} ends at {value}, but there are {most} values"),
    "index_step": Kind("step", "[)", False, 0, "leaves the indices unsorted or repeated"),
    "group_size": Kind("group size", "[)", False, 0, "is not a multiple of {text}"),
    "point": Kind("value", "[]", False, 0, "is not a number"),
    "finite_point": Kind("value", "()", False, 0, "is not finite"),
    "window": Kind("size", "[)", False, 1, "is not 1 or more"),
    "assertion": Kind("condition", "[)", False, 1, "the condition is {value}: {text}"),
    "peer": Kind("rank", "[)", False, None, "the bad input was on rank {value}"),
}
_LONGEST_TEXT = 500


class Rule(NamedTuple):
    """A range for one argument. It holds no tensor, so it can be kept and stored."""

    kind: str
    argument: str
    low: Number
    high: Number
    ignore: tuple[Number, ...] = ()
    dim: int | None = None  # the dimension that an index selects along
    column: int | None = None  # the values are `argument[..., column]`
    text: str = ""  # for the kind's `problem`
    at_once: bool = False  # no replacement for a bad value would be sound, so no mode may wait

    def admits(self, least: Number, most: Number) -> bool:
        """Whether values with these extremes are in range. False for NaN. Takes no account of `ignore`."""
        brackets = KINDS[self.kind].brackets
        above = least >= self.low if brackets[0] == "[" else least > self.low
        return above and (most <= self.high if brackets[1] == "]" else most < self.high)

    def tested(self, values: Any) -> Any:
        """What the range applies to. Deriving it this late lets the host do so, with no kernel on the device."""
        if self.kind == "offset_step":
            values = signed(values)
            return values[1:] - values[:-1]
        return values[:1] if self.kind == "first_offset" else values

    def offenders(self, values: Any) -> Any:
        """A mask of the bad values. It uses only operators, which NumPy and every framework share."""
        kind = KINDS[self.kind]
        good = values >= self.low if kind.brackets[0] == "[" else values > self.low
        good = good & (values <= self.high if kind.brackets[1] == "]" else values < self.high)
        if kind.whole:
            good = good & (values % 1 == 0)
        for ignored in self.ignore:
            good = good | (values == ignored)
        return ~good


def signed(values: Any) -> Any:
    """In an unsigned type, a fall from one value to the next would look like a rise."""
    if "uint" not in str(values.dtype).lower():
        return values
    return values.long() if hasattr(values, "long") else values.astype("int64")


class Bound(NamedTuple):
    """A rule applied to a call's tensor."""

    rule: Rule
    values: Any
    source: Any  # the argument that `values` is, or was derived from
    blames: str = ELEMENT

    def culprits(self, source: Any, comparable: Callable[[Any], Any]) -> Any:
        """A mask, which broadcasts to `source`, of the values to replace."""
        if self.blames == ELEMENT:
            return self.rule.offenders(comparable(source))
        bad = self.rule.offenders(self.rule.tested(comparable(self.values)))
        return bad[..., None] if self.blames == ROW else bad.any()


def index(values: Any, argument: str, size: Number, *, negative: bool, dim: int | None = None) -> Bound:
    """Positions along a dimension; `negative` if the op lets them count from the end."""
    return Bound(Rule("index", argument, -size if negative else 0, size, (), dim), values, values)


def coordinates(values: Any, argument: str, sizes: tuple[int, ...], *, negative: bool) -> list[Bound]:
    """Rows of coordinates, as `gather_nd` takes them: column `k` selects along dimension `k`."""
    return [
        Bound(Rule("index", argument, -size if negative else 0, size, (), k, k), values[..., k], values, ROW)
        for k, size in enumerate(sizes[: values.shape[-1]])
    ]


def label(
    values: Any,
    argument: str,
    classes: Number,
    ignore: tuple[Number, ...] = (),
    *,
    floating: bool = False,
    source: Any = None,
) -> Bound:
    rule = Rule("float_label" if floating else "label", argument, 0, classes, ignore)
    return Bound(rule, values, values if source is None else source)


def offsets(values: Any, argument: str, ids: int) -> list[Bound]:
    """Where each bag starts: at 0 first, never falling, and at most at the end of the ids."""
    ends = {"offset": ids + 1, "first_offset": 1, "offset_step": ids + 1}
    return [Bound(Rule(kind, argument, 0, end), values, values, WHOLE) for kind, end in ends.items()]


def counts(values: Any, argument: str, size: int | None, *, kind: str = "count", exact: bool = True) -> list[Bound]:
    """Parts that fill `size` along their last dimension, or unless `exact` fit into it.

    With no size they decide the shape of the result, so no mode may replace them.
    """
    if size is None:
        return [Bound(Rule(kind, argument, 0, inf, at_once=True), values, values)]
    parts = Bound(Rule(kind, argument, 0, size + 1), values, values)
    return [parts, total(values.sum(-1), values, argument, size, exact=exact)]


def total(sums: Any, source: Any, argument: str, size: int, *, exact: bool = True) -> Bound:
    return Bound(Rule("total", argument, size if exact else 0, size + 1), sums, source, ROW)


def boundaries(values: Any, steps: Any, argument: str, size: Number) -> list[Bound]:
    """Where parts begin or end: within `size`, and never falling. `steps` has each one's rise from the one before."""
    return [
        Bound(Rule("boundary", argument, 0, size + 1), values, values, WHOLE),
        Bound(Rule("boundary_step", argument, 0, inf), steps, values, WHOLE),
    ]


def pointers(values: Any, steps: Any, argument: str, count: int) -> list[Bound]:
    """Where each row or column of a compressed sparse tensor starts: from 0 up to the count of its values."""
    return [
        Bound(Rule("first_pointer", argument, 0, 1), values[..., :1], values),
        *boundaries(values, steps, argument, count),
        Bound(Rule("last_pointer", argument, count, count + 1), values[..., -1], values),
    ]


def assertion(holds: Any, source: Any, argument: str, message: str) -> Bound:
    """`holds` is 1 or 0. The message is the program's, and ends up on terminals and in logs."""
    text = excerpt(message, _LONGEST_TEXT)
    return Bound(Rule("assertion", argument, 1, 2, text=text or "no message was given"), holds, source, WHOLE)


def at_once(bounds: Iterable[Bound]) -> list[Bound]:
    return [bound._replace(rule=bound.rule._replace(at_once=True)) for bound in bounds]


def derived_from(source: Any, bounds: Iterable[Bound]) -> list[Bound]:
    """For bounds that were made on a copy of the argument `source`."""
    return [bound if bound.source is source else bound._replace(source=source) for bound in bounds]


def weights(values: Any, argument: str) -> list[Bound]:
    """What `multinomial` draws from: finite, not negative, and not all zero in any row."""
    return [
        Bound(Rule("weight", argument, 0, inf), values, values),
        Bound(Rule("row_total", argument, 0, inf), values.sum(-1), values, ROW),
    ]


def box(values: Any, argument: str) -> Bound:
    """The boxes or scores of NMS, where NaN is legal but suspect."""
    return Bound(Rule("box", argument, -inf, inf), values, values)


def loss_input(values: Any, argument: str) -> Bound:
    """Infinity is allowed: it is how logits are masked."""
    return Bound(Rule("loss_input", argument, -inf, inf), values, values)


def loss(values: Any, argument: str) -> Bound:
    return Bound(Rule("loss", argument, -inf, inf), values, values)


def gradient(values: Any, argument: str) -> Bound:
    return Bound(Rule("gradient", argument, -inf, inf), values, values)
