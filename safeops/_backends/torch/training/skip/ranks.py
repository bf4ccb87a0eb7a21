"""The vote among the ranks that share a step's gradients.

Which ranks those are is observed, not declared: a process group counts its collectives, and the groups whose
count moved during a backward pass, or right after it, have carried gradients. That covers DDP, FSDP, tensor
parallelism and hand-written all-reduces alike, and leaves an optimizer that shares nothing to itself.

The vote goes through the job's store. A collective of ours could overtake one that another thread of the user's
issues on the same group.
"""

from __future__ import annotations

import hashlib
import time
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from safeops._backends.torch import internals
from safeops._backends.torch.training.passes import Pass
from safeops._core.errors import ConfigError, SafeOpsError
from safeops._core.identity import ByIdentity
from safeops._training import gradients, steps

ROLL_CALL_SECONDS = 30.0
_ADVICE = "Use SAFEOPS_MODE=async for this job."
_FAULTY = 2**32  # what a rank with a fault adds to the tally, beside its 1


class _Team:
    """The ranks of one or more of the process groups that this rank is in."""

    def __init__(self, ranks: frozenset[int], store: Any) -> None:
        self.ranks, self.store = ranks, store
        self.key = f"safeops/{hashlib.sha256(repr(sorted(ranks)).encode()).hexdigest()[:16]}"
        self.votes = 0
        self.idle = False  # this rank has told the team that it has no optimizer
        self.present = False  # after a successful roll call


class _Job:
    def __init__(self) -> None:
        store = internals.default_store()
        self.store = store.clone() if hasattr(store, "clone") else store  # a wait blocks the others who use a client
        self.teams: dict[frozenset[int], _Team] = {}
        self.groups: weakref.WeakKeyDictionary[Any, tuple[str, _Team]] = weakref.WeakKeyDictionary()
        self.last_teams: ByIdentity[Optimizer, _Team] = ByIdentity()


_jobs: weakref.WeakKeyDictionary[Any, _Job] = weakref.WeakKeyDictionary()  # by the default group


def has_peers() -> bool:
    return bool(dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def _job() -> _Job:
    job = _jobs.get(dist.group.WORLD) or _jobs.setdefault(dist.group.WORLD, _Job())
    for group in internals.process_groups():
        if group not in job.groups:
            backend, ranks = internals.describe_group(group)
            job.groups[group] = (backend, job.teams.setdefault(ranks, _Team(ranks, job.store)))
    return job


def counts() -> dict[Any, int | None]:
    """The collectives so far of each group that has other members."""
    groups = _job().groups.items() if has_peers() else ()
    return {weakref.ref(group): internals.collectives_of(group) for group, (_, team) in groups if len(team.ranks) > 1}


def sharing(backward: Pass) -> set[int]:
    """The ranks that this one has exchanged anything with since the pass began."""
    found: set[int] = set()
    for reference, count in (backward.final_counts or {}).items():
        group = reference()
        if group is None or not has_peers() or (count is not None and count == backward.counts.get(reference, 0)):
            continue
        backend, team = _job().groups[group]
        if count is None and len(team.ranks) < dist.get_world_size():
            raise ConfigError(
                f"skip mode cannot tell which ranks share gradients: the job has subgroups, and their backend, "
                f"{backend}, does not count its collectives. {_ADVICE}"
            )
        found |= team.ranks
    return found


def announce(idle: bool) -> None:
    """Say whether this rank computes gradients without an optimizer, so that a roll call need not wait for it."""
    for team in _job().teams.values() if has_peers() else ():
        if team.idle != idle:
            team.idle = idle
            team.store.add(f"{team.key}/idle", 1 if idle else -1)


def _team(optimizer: Optimizer, ranks: set[int]) -> _Team:
    """The smallest that holds these ranks. An optimizer keeps its team, whatever other threads exchange meanwhile."""
    job = _job()
    if optimizer not in job.last_teams or not job.last_teams[optimizer].ranks <= ranks:
        teams = (team for team in job.teams.values() if ranks <= team.ranks)
        job.last_teams[optimizer] = min(teams, key=lambda team: len(team.ranks))
    return job.last_teams[optimizer]


def _roll_call(team: _Team) -> None:
    """Make sure, once, that the whole team votes. A missing rank hangs nobody."""
    store, key, size = team.store, team.key, len(team.ranks)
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
    team.present = True


def vote(fault: SafeOpsError | None, optimizer: Optimizer, ranks: set[int], everyone: bool) -> SafeOpsError | None:
    """The fault of the lowest rank that has one, on every rank that shares the gradients."""
    if not has_peers() or not (ranks or everyone):
        return fault
    team = _team(optimizer, set(range(dist.get_world_size())) if everyone else ranks)
    if not team.present:
        for device in {weight.device for group in optimizer.param_groups for weight in group["params"]}:
            torch.zeros(1, device=device).item()  # when the gradients have arrived, no rank is far behind
        _roll_call(team)
    team.votes += 1
    store, ballot, earlier = team.store, f"{team.key}/{team.votes}", f"{team.key}/{team.votes - 1}"
    if fault is not None:
        store.set(f"{ballot}/{dist.get_rank()}", steps.encode(fault))
    faulty, arrived = divmod(store.add(f"{ballot}/tally", 1 + _FAULTY * (fault is not None)), _FAULTY)
    if arrived == len(team.ranks):
        holders = [rank for rank in sorted(team.ranks) if faulty and store.check([f"{ballot}/{rank}"])]
        texts = {rank: store.get(f"{ballot}/{rank}").decode() for rank in holders}
        # One rank's bad input spoils the gradients of all, and is the better answer.
        cause = min(
            holders, key=lambda rank: getattr(steps.decode(texts[rank], rank), "op", "") == gradients.OP, default=None
        )
        outcome = "-" if cause is None else f"{cause} {texts[cause]}"
        store.set(f"{ballot}/outcome", outcome)
        # Every rank has read the last vote's outcome, or it would not be here.
        for key in (f"{earlier}/tally", f"{earlier}/outcome", *(f"{ballot}/{rank}" for rank in holders)):
            store.delete_key(key)
    else:
        outcome = store.get(f"{ballot}/outcome").decode()
    holder, _, text = outcome.partition(" ")
    return steps.decode(text, int(holder)) if text else None


def refuse_uneven_inputs(module: torch.nn.Module) -> None:
    join = internals.join_config(module)
    if join is not None and join.enable and not join.throw_on_early_termination:
        raise ConfigError(
            "skip mode cannot drop steps safely under Join: a rank that has run out of inputs no longer votes. "
            "Give every rank as many batches, pass throw_on_early_termination=True, or use SAFEOPS_MODE=async."
        )
