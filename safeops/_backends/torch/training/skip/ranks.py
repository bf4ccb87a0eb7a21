"""The vote among the ranks that share a step's gradients.

Which ranks those are is observed, not declared: a process group counts its collectives, and the groups whose
count moved between the backward pass and the step have carried gradients. That covers DDP, FSDP, tensor
parallelism and hand-written all-reduces alike, and leaves an optimizer that shares nothing to itself.
"""

from __future__ import annotations

import hashlib
import time
import weakref
from typing import Any

import torch
import torch.distributed as dist

from safeops._backends.torch import internals
from safeops._core.errors import ConfigError, SafeOpsError
from safeops._core.runtime import steps

ROLL_CALL_SECONDS = 30.0
_ADVICE = "Use SAFEOPS_MODE=defer for this job."


class _Group:
    """What is known of one process group that this rank is in."""

    def __init__(self, group: Any) -> None:
        self.backend, self.store, self.ranks = internals.describe_group(group)
        self.key = f"safeops/{hashlib.sha256(repr(sorted(self.ranks)).encode()).hexdigest()[:16]}"
        self.mark = 0  # the count of collectives when this step's gradients began
        self.votes = 0
        self.idle = False  # this rank has told the group that it has no optimizer
        self.ballot: torch.Tensor | None = None  # set by a successful roll call


_groups: weakref.WeakKeyDictionary[Any, _Group] = weakref.WeakKeyDictionary()


def _known_groups() -> list[tuple[Any, _Group]]:
    """This rank's groups that have other members, oldest first."""
    groups = internals.process_groups()
    if not groups:
        return []
    _groups.update({group: _Group(group) for group in groups if group not in _groups})
    return [(group, _groups[group]) for group in groups if len(_groups[group].ranks) > 1]


def mark() -> None:
    """From here to the vote, a collective counts as sharing gradients."""
    for group, known in _known_groups():
        known.mark = internals.collectives_of(group) or 0


def announce(idle: bool) -> None:
    """Say whether this rank computes gradients without an optimizer, so that a roll call need not wait for it."""
    for _, known in _known_groups():
        if known.idle != idle:
            known.idle = idle
            known.store.add(f"{known.key}/idle", 1 if idle else -1)


def _team(everyone: bool) -> tuple[Any, _Group] | None:
    """The smallest group that holds every rank that this one has shared gradients with."""
    groups = _known_groups()
    if not groups:
        return None
    world = dist.get_world_size()
    sharing = set(range(world)) if everyone else set()
    for group, known in groups:
        count = internals.collectives_of(group)
        if count is None and len(known.ranks) < world:
            raise ConfigError(
                f"skip mode cannot tell which ranks share gradients: the job has subgroups, and their backend, "
                f"{known.backend}, does not count its collectives. {_ADVICE}"
            )
        if count != known.mark:
            sharing |= known.ranks
    teams = [pair for pair in groups if sharing and sharing <= pair[1].ranks]
    # A group on the host, if there is one, spares the device a second sync.
    return min(teams, key=lambda pair: (len(pair[1].ranks), "gloo" not in pair[1].backend), default=None)


def _roll_call(known: _Group, device: torch.device) -> None:
    """Make sure, once, that the whole group votes. It uses the store, where a missing rank hangs nobody."""
    torch.zeros(1, device=device).item()  # when the gradients have arrived, no rank is far behind
    store, key, size = known.store, known.key, len(known.ranks)
    present, deadline = store.add(f"{key}/present", 1), time.monotonic() + ROLL_CALL_SECONDS
    while present < size and not store.add(f"{key}/idle", 0) and time.monotonic() < deadline:
        time.sleep(0.01 if size < 64 else 0.25)
        present = store.add(f"{key}/present", 0)
    if present < size:
        store.add(f"{key}/present", -1)  # so that a latecomer is refused too
        why = (
            "some of them have no optimizer"
            if store.add(f"{key}/idle", 0)
            else f"only {present} reached an optimizer step in skip mode within {ROLL_CALL_SECONDS:g} s"
        )
        raise ConfigError(
            f"skip mode cannot drop steps safely here: {size} ranks share these gradients and must vote at every "
            f"step, but {why}. {_ADVICE}"
        )
    known.ballot = torch.zeros(1, dtype=torch.int32, device=device)


def _device(group: Any, known: _Group, weights: torch.device) -> torch.device:
    if "gloo" in known.backend or "mpi" in known.backend:
        return torch.device("cpu")
    kinds = [device.type for device in internals.group_devices(group)] or ["cuda"]
    return torch.device("cpu") if "cpu" in kinds else weights if weights.type in kinds else torch.device(kinds[0])


def vote(fault: SafeOpsError | None, weights: torch.device, everyone: bool) -> SafeOpsError | None:
    """The fault of the lowest rank that has one, on every rank that shares the gradients. One collective at most."""
    team = _team(everyone)
    if team is None:
        return fault
    group, known = team
    if known.ballot is None:
        _roll_call(known, _device(group, known, weights))
    assert known.ballot is not None
    # The details travel through the store. Two slots are enough, as no rank gets more than one vote ahead.
    known.votes += 1
    slot, nobody = f"{known.key}/fault/{known.votes % 2}", dist.get_world_size()
    if fault is not None:
        known.store.set(f"{slot}/{dist.get_rank()}", steps.encode(fault))
    dist.all_reduce(known.ballot.fill_(nobody if fault is None else dist.get_rank()), dist.ReduceOp.MIN, group)
    rank = int(known.ballot.item())
    return None if rank == nobody else steps.decode(known.store.get(f"{slot}/{rank}").decode(), rank)


def refuse_uneven_inputs(module: torch.nn.Module) -> None:
    join = internals.join_config(module)
    if join is not None and join.enable and not join.throw_on_early_termination:
        raise ConfigError(
            "skip mode cannot drop steps safely under Join: a rank that has run out of inputs no longer votes. "
            "Give every rank as many batches, pass throw_on_early_termination=True, or use SAFEOPS_MODE=defer."
        )
