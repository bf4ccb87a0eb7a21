"""The vote among the ranks that share a step's gradients.

Which ranks those are is observed, not declared: a process group counts its collectives, and the groups whose
count moved during a backward pass, or right after it, have carried gradients. That covers DDP, FSDP, tensor
parallelism and hand-written all-reduces alike, and leaves an optimizer that shares nothing to itself.

The vote goes along a tree of connections of our own. A collective on one of the user's groups could overtake one that
another thread issues there.
"""

from __future__ import annotations

import hashlib
import os
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from safeops._backends.torch import internals
from safeops._backends.torch.training.passes import Pass
from safeops._backends.torch.training.skip import links, tree
from safeops._backends.torch.training.weights import weights_of
from safeops._core.errors import ConfigError, SafeOpsError
from safeops._core.evidence import console
from safeops._core.identity import ByIdentity
from safeops._core.runtime import nesting
from safeops._training import gradients, steps

ROLL_CALL_SECONDS = 30.0
_ADVICE = "Use SAFEOPS_MODE=async for this job."


class _Team:
    """The ranks of one or more of the process groups that this rank is in."""

    def __init__(self, ranks: frozenset[int], store: Any) -> None:
        self.ranks, self.store = ranks, store
        name = hashlib.sha256(repr(sorted(ranks)).encode()).hexdigest()[:16]
        self.key = f"safeops/{name}"
        # torchrun's store outlives a restart. These counts only say why a rank is missing.
        self.counts = f"{self.key}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self.idle = False  # this rank has told the team that it has no optimizer
        self.links: dict[int, tree.Link] = {}  # after a successful roll call
        self.voters: ByIdentity[Optimizer, bool] = ByIdentity()  # False for one that no other rank turned out to have
        self.lone_calls = 0  # this rank's roll calls for such an optimizer


class _Job:
    def __init__(self) -> None:
        self.store = internals.default_store()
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
            team.store.add(f"{team.counts}/idle", 1 if idle else -1)


def _team(optimizer: Optimizer, ranks: set[int]) -> _Team:
    """The smallest that holds these ranks. An optimizer keeps its team, whatever other threads exchange meanwhile."""
    job = _job()
    if optimizer not in job.last_teams or not job.last_teams[optimizer].ranks <= ranks:
        teams = (team for team in job.teams.values() if ranks <= team.ranks)
        job.last_teams[optimizer] = min(teams, key=lambda team: len(team.ranks))
    return job.last_teams[optimizer]


@contextmanager
def _talking(team: _Team) -> Iterator[None]:
    try:
        with nesting.unguarded():
            yield
    except ConfigError:
        raise
    except RuntimeError as error:
        team.links = {}
        raise ConfigError(
            f"skip mode's vote among {len(team.ranks)} ranks failed on rank {dist.get_rank()}. Another rank has "
            f"died, or did not reach this optimizer step within {team.store.timeout.total_seconds():g} s, or gloo "
            f"cannot connect to it, which GLOO_SOCKET_IFNAME may mend. {_ADVICE}"
        ) from error


def _roll_call(team: _Team, *, surely_shared: bool) -> bool:
    """Connect the team, and make sure that all of it votes. False if this optimizer turns out to be this rank's alone.

    A collective that follows a backward pass may have carried its gradients, or only a loss for the log. It was the
    latter if no other rank comes to vote, now or later.
    """
    store, rank, deadline = team.store, dist.get_rank(), time.monotonic() + ROLL_CALL_SECONDS
    idle, waiting, peers = f"{team.counts}/idle", f"{team.counts}/waiting", tree.neighbours(rank, sorted(team.ranks))
    store.add(waiting, 1)
    met = links.meet(store, team.key, rank, peers, lambda: time.monotonic() > deadline or bool(store.add(idle, 0)))
    if not (surely_shared or met or store.add(idle, 0)) and store.add(waiting, 0) == team.lone_calls + 1:
        team.lone_calls += 1  # it stays in the count, so that a latecomer is refused
        console.notice(
            ("lone optimizer", team.lone_calls),
            f"safeops: no other rank reached this optimizer's step within {ROLL_CALL_SECONDS:g} s, so rank {rank} "
            "decides its steps alone from now on.",
        )
        return False
    connected: dict[int, tree.Link] = {peer: links.GlooLink(store, met[peer], rank, peer) for peer in sorted(met)}
    missing = next((tree.Ballot(tree.ABSENCE, peer, "") for peer in peers if peer not in met), None)
    absent = tree.agree(rank, missing, connected)
    if absent is not None:
        why = (
            "some of them have no optimizer"
            if store.add(idle, 0)
            else f"rank {absent.rank} had not reached an optimizer step in skip mode after {ROLL_CALL_SECONDS:g} s"
        )
        raise ConfigError(
            f"skip mode cannot drop steps safely here: {len(team.ranks)} ranks share these gradients and must vote at "
            f"every step, but {why}. {_ADVICE}"
        )
    store.add(waiting, -1)
    team.links = connected
    return True


def vote(
    fault: SafeOpsError | None, optimizer: Optimizer, decided: Sequence[Pass], everyone: bool
) -> SafeOpsError | None:
    """The fault of the lowest rank that has one, on every rank that shares the gradients of these passes."""
    ranks = set().union(*map(sharing, decided))
    if not has_peers() or not (ranks or everyone):
        return fault
    team, rank = _team(optimizer, set(range(dist.get_world_size())) if everyone else ranks), dist.get_rank()
    surely_shared = everyone or any(backward.has_exchanged for backward in decided)
    if not (surely_shared or team.voters.get(optimizer, True)):
        return fault
    needs_roll_call = not team.links or not (surely_shared or optimizer in team.voters)
    for device in {weight.device for weight in weights_of(optimizer)} if needs_roll_call else ():
        torch.zeros(1, device=device).item()  # when the gradients have arrived, no rank is far behind
    kind = tree.GRADIENT if getattr(fault, "op", None) == gradients.OP else tree.INPUT
    with _talking(team):
        team.voters[optimizer] = not needs_roll_call or _roll_call(team, surely_shared=surely_shared)
        if not team.voters[optimizer]:
            return fault
        verdict = tree.agree(rank, tree.Ballot(kind, rank, steps.encode(fault)) if fault else None, team.links)
    return steps.decode(verdict.text, verdict.rank) if verdict else None


def refuse_uneven_inputs(module: torch.nn.Module) -> None:
    join = internals.join_config(module)
    if join is not None and join.enable and not join.throw_on_early_termination:
        raise ConfigError(
            "skip mode cannot drop steps safely under Join: a rank that has run out of inputs no longer votes. "
            "Give every rank as many batches, pass throw_on_early_termination=True, or use SAFEOPS_MODE=async."
        )
