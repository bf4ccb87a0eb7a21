"""Connections of our own between two ranks. Each is a gloo group that torch.distributed does not know of.

So a vote takes no turn in the user's groups, and needs the job's store only to connect.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, Callable

import torch
import torch.distributed as dist


class GlooLink:
    def __init__(self, store: Any, key: str, rank: int, peer: int) -> None:
        self._other, self._timeout = int(peer > rank), store.timeout
        self._group = dist.ProcessGroupGloo(dist.PrefixStore(key, store), 1 - self._other, 2, self._timeout)

    def send(self, text: str) -> None:
        data = list(text.encode())
        self._move(self._group.send, torch.tensor([len(data)], device="cpu"))
        if data:
            self._move(self._group.send, torch.tensor(data, dtype=torch.uint8, device="cpu"))

    def receive(self) -> str:
        size = int(self._move(self._group.recv, torch.zeros(1, dtype=torch.int64, device="cpu")))
        if not size:
            return ""
        return bytes(self._move(self._group.recv, torch.zeros(size, dtype=torch.uint8, device="cpu")).tolist()).decode()

    def _move(self, transfer: Callable[..., Any], tensor: torch.Tensor) -> torch.Tensor:
        transfer([tensor], self._other, 0).wait(self._timeout)
        return tensor


def meet(store: Any, key: str, rank: int, peers: Sequence[int], gives_up: Callable[[], bool]) -> dict[int, str]:
    """For each peer that comes in time, a key that only the two of them have, and that was never used before.

    The store may hold the keys of a job that has died. So each side draws a new ticket, and trusts only an answer that
    quotes it. All this needs nothing but `add`, which every kind of store has.
    """
    tickets = {peer: store.add(f"{key}/{rank}>{peer}", 1) for peer in peers}
    met: dict[int, str] = {}
    pause = 0.001
    while True:
        for peer in (each for each in peers if each not in met):
            sides = sorted([(rank, tickets[peer]), (peer, store.add(f"{key}/{peer}>{rank}", 0))])
            pair = "/".join([key, *(f"{side}.{ticket}" for side, ticket in sides)])
            store.add(f"{pair}/{rank}", 1)
            if store.add(f"{pair}/{peer}", 0):
                met[peer] = pair
        if len(met) == len(peers) or gives_up():
            return met
        time.sleep(pause)
        pause = min(2 * pause, 0.25)
