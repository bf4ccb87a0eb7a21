"""The likely cause of a bad value, told from the value itself."""

from __future__ import annotations

import math
import re

from safeops._core import catalog
from safeops._core.checks.violations import Violation

_POSITION_TABLE = re.compile(r"(^|[._])(wpe|pos|positions?|positional)($|[._])")
_TYPE_TABLE = re.compile(r"token_type")
_DIVERGED = "NaN usually comes from an earlier overflow or a diverged model; look at what produced it."
_BY_KIND = {
    "batch_index": "Column 0 of each box is the number of its image within this batch.",
    "offset": "An offset is a position in the list of ids, not the length of a bag.",
    "first_offset": "The first bag starts at 0. Offsets are where bags start, not where they end.",
    "offset_step": "Offsets are where bags start, so they never fall. Lengths need a cumulative sum first.",
    "mask_count": "There are more placeholders than features to put in them.",
    "row_total": "Every entry of this row is zero, as when a mask or a filter removes all choices.",
    "soft_target": "Targets are 0 or 1, or between. Class ids need one_hot first.",
    "box": "NMS runs, but a NaN can keep duplicates or drop good boxes. The model may have diverged.",
    "gradient": "Check the loss first. If that is finite, look for sqrt, norm or log at 0, or for an overflow.",
    "loss": "The inputs held no NaN, so look in the loss for an overflow, log(0) or a division by zero.",
    "first_pointer": "Pointers start at 0. After slicing, subtract the first pointer from them all.",
    "last_pointer": "The last pointer is the number of stored values. After slicing, subtract the first from them all.",
    "index_step": "With invariants checked, the indices of each row or column must rise. Sort them, and sum repeats.",
    "group_size": "In this layout the kernel needs each group to start on 16 bytes. Pad the groups.",
    "point": "The gradient cannot place this point. A division by a depth of 0, or a diverged model, makes NaN.",
    "finite_point": "The gradient cannot reflect this point. Look for a division by 0, or a diverged model.",
    "assertion": "The code at this line made the check itself, so look at how it computes the condition.",
}
_DECLARED_OFFSETS = {
    "offset": "An offset is a position in the packed data. Were these made for another batch, or before truncation?",
    "first_offset": "Offsets start at 0. Put a 0 in front of the cumulative lengths, or subtract the first offset.",
    "offset_step": "Offsets never fall. Lengths need a cumulative sum first, and padding must repeat the last offset.",
}


def hint(op: str, violation: Violation, module: str | None) -> str:
    kind, value = violation.rule.kind, violation.value
    if (op, kind) == ("scan", "loss"):
        return ""  # nothing is known of its inputs
    if kind in _DECLARED_OFFSETS and op not in catalog.OPS:
        return _DECLARED_OFFSETS[kind]
    if kind in _BY_KIND:
        return _BY_KIND[kind]
    if kind == "weight":
        if value < 0:
            return "These look like logits. Apply softmax first."
        return "Logits overflow easily in half precision; scale them and take the softmax in float32."
    if math.isnan(value):
        return _DIVERGED
    if kind == "within":
        return f"This is the range that was declared for {violation.rule.argument}. Look at what produced the value."
    own = catalog.description(op).hint
    text = own(violation) if callable(own) else own
    if text:
        return text
    if kind == "probability":
        return _probability_hint(violation)
    if kind in ("id", "index") and (too_long := _too_long(violation, module)):
        return too_long
    if kind == "id":
        return _id_hint(violation, module)
    if kind == "index":
        return _index_hint(violation)
    return label_hint(violation, "ignore=({},)" if op == "safe_loss" else None)


def is_nearly_a_probability(value: float) -> bool:
    return -1e-2 < value < 1 + 1e-2


def _probability_hint(violation: Violation) -> str:
    if is_nearly_a_probability(violation.value):
        return "This looks like rounding in an earlier step. Clamp it to [0, 1], or use the loss that takes logits."
    if violation.rule.argument in ("target", "label", "labels"):
        return "Targets are 0 or 1, or between. Scale a 0/255 mask, and give class ids one_hot first."
    return "These look like logits. Apply sigmoid first, or use the loss that takes logits."


def _too_long(violation: Violation, module: str | None) -> str | None:
    """Positions count up along a sequence, from 0 or, as in BART and RoBERTa, from 2."""
    size, shape = violation.rule.high, violation.shape
    fitting = violation.position[-1] if shape else 0
    counts_up = bool(shape) and violation.value == size and fitting > 0 and 0 <= size - fitting <= 2
    ends_each_row = len(shape) > 1 and fitting == shape[-1] - 1 >= 8 and violation.offenders == math.prod(shape[:-1])
    is_named = violation.value >= size and _POSITION_TABLE.search(module or "")
    if counts_up and (violation.consecutive or ends_each_row or is_named):
        limit = f"table's {size} positions" if fitting == size else f"{fitting} positions that fit"
        return f"The sequence is longer than the {limit}. Truncate it."
    return "The sequence is longer than this table of positions allows. Truncate it." if is_named else None


def _id_hint(violation: Violation, module: str | None) -> str:
    if violation.value < 0:
        return "A negative id is usually padding or an ignored label. Replace it with a real id first."
    if _TYPE_TABLE.search(module or ""):
        return "The model has fewer token types than the tokenizer gives. Leave token_type_ids out."
    if violation.value == violation.rule.high:
        return "The id equals the table's size. If tokens were added, resize the embedding."
    return "The table is too small for these ids. Check that the vocabulary matches the model."


def _index_hint(violation: Violation) -> str:
    rule, value = violation.rule, violation.value
    if rule.high == 0:
        return "This dimension is empty, so no index fits it."
    if value == rule.high:
        return "The index equals the size. Ids that count from 1, or a class count one too small, do this."
    if value < 0 and rule.low == 0:
        return "This op does not count from the end. A negative index is often padding."
    return "Check that the index was made for this tensor and this dimension."


def label_hint(violation: Violation, keyword: str | None) -> str:
    """`keyword` is how the op is told to ignore a label, with `{}` for that label."""
    rule, value = violation.rule, violation.value
    ignore = keyword and keyword.format(f"{value:g}")
    if value % 1:
        return "Class ids are whole numbers. Is this the right column?"
    if value < 0:
        return f"If this is padding, pass {ignore}." if ignore else "If this is padding, mask it out first."
    if value == 255:
        return "A mask saved as 0/255 needs mapping to 0/1." + (f" If 255 is void, pass {ignore}." if ignore else "")
    if value == rule.high:
        return "The label equals the class count. Labels count from 0, so shift them or add a class."
    return f"The data has more classes than the {rule.high} that the model was built for."
