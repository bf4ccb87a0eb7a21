"""Bad rows, grouped by their cause, as a scan's summary and `safeops explain` show them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

_MOST_CAUSES = 10
_MOST_SHOWN = 8
# What differs between two rows with the same fault: the offender's place, and the count of offenders.
_PARTICULARS = re.compile(
    r"(?<=\S) at \S+(?= (is|makes|leaves) )| \(\d+ of \d+ \w+(, the largest \S+)?\)$| and is not .*"
)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def in_order(keys: Iterable[Any]) -> list[Any]:
    return sorted(keys, key=lambda key: (0, key) if isinstance(key, int) else (1, repr(key)))


def listed(keys: Iterable[Any]) -> str:
    ordered = in_order(keys)
    return ", ".join(map(repr, ordered[:_MOST_SHOWN])) + (", ..." if ordered[_MOST_SHOWN:] else "")


def _cause(message: str) -> str:
    op, _, text = message.removeprefix("dropped a step: ").partition("\n")[0].partition(": ")
    born = re.search(r"(was born|began as an infinity) (at \S+?:\d+)", message)
    return f"{_PARTICULARS.sub('', text)} ({op}{f', born {born[2]}' if born else ''})"


def by_cause(rows: Iterable[tuple[Any, str]]) -> list[str]:
    """One line for each cause, the commonest first. Each row comes with its error's message."""
    groups: dict[str, set[Any]] = {}
    for key, message in rows:
        groups.setdefault(_cause(message), set()).add(key)
    ranked = sorted(groups.items(), key=lambda group: -len(group[1]))
    lines = [f"  {counted(len(keys), 'row')}: {cause}; see {listed(keys)}" for cause, keys in ranked[:_MOST_CAUSES]]
    if rest := set().union(*(keys for _, keys in ranked[_MOST_CAUSES:])):
        lines.append(f"  {counted(len(rest), 'row')} with {counted(len(ranked) - _MOST_CAUSES, 'other cause')}")
    return lines
