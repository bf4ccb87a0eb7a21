"""What a clean vote of `skip` costs, in counts. The vote's own code runs on one thread for each rank, over queues."""

from __future__ import annotations

import queue
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from safeops._backends.torch.training.skip import tree

SIZES = (8, 64, 1024)


class _Rank:
    def __init__(self) -> None:
        self.messages = 0  # that it sent or received
        self.hops = 0  # the longest chain of messages that has reached it


class _Link:
    def __init__(self, rank: _Rank, outgoing: queue.SimpleQueue[Any], incoming: queue.SimpleQueue[Any]) -> None:
        self.rank, self.outgoing, self.incoming = rank, outgoing, incoming

    def send(self, text: str) -> None:
        self.rank.messages += 1
        self.outgoing.put((self.rank.hops + 1, text))

    def receive(self) -> str:
        hops, text = self.incoming.get(timeout=60)
        self.rank.messages, self.rank.hops = self.rank.messages + 1, max(self.rank.hops, hops)
        return str(text)


def hold(size: int, ballots: dict[int, tree.Ballot]) -> tuple[list[tree.Ballot | None], list[_Rank]]:
    """Each rank's verdict, and its counts."""
    ranks, peers = [_Rank() for _ in range(size)], [tree.neighbours(rank, range(size)) for rank in range(size)]
    wires: dict[tuple[int, int], queue.SimpleQueue[Any]] = {
        (rank, peer): queue.SimpleQueue() for rank in range(size) for peer in peers[rank]
    }

    def vote(rank: int) -> tree.Ballot | None:
        links = {peer: _Link(ranks[rank], wires[rank, peer], wires[peer, rank]) for peer in peers[rank]}
        return tree.agree(rank, ballots.get(rank), links)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(vote, range(size))), ranks


def counts() -> list[dict[str, int]]:
    rows = []
    for size in SIZES:
        _, ranks = hold(size, {})
        busiest, hops = max(rank.messages for rank in ranks), max(rank.hops for rank in ranks)
        rows.append({"ranks": size, "busiest": busiest, "hops": hops})
    return rows
