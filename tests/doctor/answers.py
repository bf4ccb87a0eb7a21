"""The parts of what `safeops explain` prints, once that is on one line."""

import re
from pathlib import Path

CRASHES = Path(__file__).with_name("crashes")


def first_step(output):
    return output.partition("Next 1.")[2].partition(" 2. ")[0]


def row(output, label):
    """The text beside `label`, or nothing if there is no such row."""
    match = re.search(rf"\b{label} (.*?) (?:Vendor|Numbers|Op|Kernel|Library|Line|Verdict|Patch|Next 1\.) ", output)
    return match[1] if match else ""
