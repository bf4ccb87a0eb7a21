"""`safeops replay`: show a saved bad input and reproduce its error, with NumPy alone."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from safeops._core.checks import messages, violations
from safeops._core.checks.rules import KINDS
from safeops._core.evidence import dump_reader
from safeops._core.evidence.dump_reader import Dump, Input
from safeops._core.terminal import inert

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SHOWN = 8  # values of each array


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a dump from the SAFEOPS_DUMP folder")


def run(arguments: argparse.Namespace) -> int:
    try:
        dump = dump_reader.read(arguments.file)
    except dump_reader.RefusedError as error:
        print(f"safeops: {inert(arguments.file)} {error}.", file=sys.stderr)
        return 2
    violation = dump.recheck()
    print(*_contents(dump, violation), sep="\n", end="\n\n")
    if violation is None:
        print("Not reproduced: the stored values keep the rule.")
        return 0
    reproduced = messages.describe(dump.site, violation)
    print(f"safeops.{type(reproduced).__name__}: {reproduced}")
    return 1


def _contents(dump: Dump, violation: violations.Violation | None) -> Iterator[str]:
    yield f"{dump.site.op} was refused on rank {dump.rank} at step {dump.step} ({dump.host}, {dump.time})."
    if dump.inputs:
        yield "Inputs:"
        width = max(len(item.name) for item in dump.inputs)
        yield from (f"  {item.name:<{width}}  {_input(item)}" for item in dump.inputs)
    rule, brackets = dump.rule, KINDS[dump.rule.kind].brackets
    column = "" if rule.column is None else f"[..., {rule.column}]"
    limits = f"{brackets[0]}{rule.low}, {rule.high}{brackets[1]}"
    yield f"Checked: {rule.argument}{column}, shape {list(dump.shape)}, by the rule {rule.kind} in {limits}"
    first = 0 if violation is None else violation.offset - (dump.start or 0)
    yield f"  {_preview(dump.values, 0 if dump.values.size <= _SHOWN else max(first - _SHOWN // 2, 0))}"
    if dump.start is not None:
        yield f"  Only {dump.values.size:,} of these values could be saved, from the first offender on."


def _input(item: Input) -> str:
    if item.shape is None:
        return item.text
    return f"{item.text}, shape {list(item.shape)}: {'not saved' if item.array is None else _preview(item.array)}"


def _preview(array: NDArray[Any], start: int = 0) -> str:
    shown = (
        f"{value:.6g}" if isinstance(value, float) else str(value)
        for value in array.flat[start : start + _SHOWN].tolist()
    )
    words = itertools.chain(["..."] * (start > 0), shown, ["..."] * (start + _SHOWN < array.size))
    return f"[{', '.join(words)}]"
