"""A vote along a binary tree of ranks. Each sends its parent the gravest fault below it, and the root's answer returns.

No rank handles more than six messages in a clean vote, and the answer takes twice the depth of the tree.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

ABSENCE, INPUT, GRADIENT = range(3)
"""Gravest first. One rank's bad input spoils the gradients of all, and is the better answer."""


class Ballot(NamedTuple):
    kind: int
    rank: int
    text: str


class Link(Protocol):
    """To a neighbour in the tree. An empty text is one message."""

    def send(self, text: str) -> None: ...

    def receive(self) -> str: ...


def neighbours(rank: int, ranks: Sequence[int]) -> list[int]:
    """Among sorted ranks. The parent comes first, and is the only one that is lower."""
    place = ranks.index(rank)
    return [*([ranks[(place - 1) // 2]] if place else []), *ranks[2 * place + 1 : 2 * place + 3]]


def agree(rank: int, own: Ballot | None, links: Mapping[int, Link]) -> Ballot | None:
    """The gravest ballot of all the ranks. `links` are by the neighbour's rank."""
    children = [link for peer, link in links.items() if peer > rank]
    gravest = min(filter(None, [own, *(_read(link.receive()) for link in children)]), default=None)
    for parent in (link for peer, link in links.items() if peer < rank):
        parent.send(_written(gravest))
        gravest = _read(parent.receive())
    for link in children:
        link.send(_written(gravest))
    return gravest


def _written(ballot: Ballot | None) -> str:
    return json.dumps(ballot) if ballot else ""


def _read(text: str) -> Ballot | None:
    return Ballot(*json.loads(text)) if text else None
