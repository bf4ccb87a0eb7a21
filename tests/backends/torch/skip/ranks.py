"""What each rank runs under torchrun: every scenario for the job's size, as starting a job takes seconds."""

import datetime
import importlib
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import safeops
from safeops._core.evidence.history import History
from safeops._core.runtime.decisions import Decisions
from safeops._core.runtime.state import state
from tests.backends.torch.skip import generated, trainers
from tests.backends.torch.skip.training import (
    Net,
    adam,
    assert_drops_exactly,
    assert_same,
    batch,
    loss_of,
    skips,
    state_of,
    step,
)

SCENARIOS = {}
VOTING = "safeops._backends.torch.training.skip.ranks"
STORES = []  # one that is written in Python must be kept alive
FAULTS = {0: "id", 2: "nan", 3: "label"}


def on(ranks, native=False):
    """The vote is Python on either path. A scenario is `native` too if it reaches the gate in a way of its own."""
    if os.environ.get("SAFEOPS_NATIVE") == "on" and not native:
        return lambda scenario: scenario
    return lambda scenario: SCENARIOS.setdefault(ranks, {}).setdefault(scenario.__name__, scenario)


def own_batch(seed, fault=None, faulty=None):
    """This rank's batch. The ranks take turns to be the one with the fault."""
    rank = dist.get_rank()
    faulty = seed % dist.get_world_size() if faulty is None else faulty
    return batch(100 * rank + seed, fault if rank == faulty else None)


def training(wrap, make_optimizer=adam, faulty=None):
    def train(plan):
        model = wrap(Net())
        optimizer = make_optimizer(model)
        for seed, fault in plan:
            step(model, optimizer, own_batch(seed, fault, faulty))
        return state_of(model, getattr(optimizer, "optim", optimizer))

    return train


def sharded(mesh):
    from torch.distributed.fsdp import fully_shard

    def wrap(model):
        fully_shard(model.table, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    return wrap


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


@on(2, native=True)
def ddp_drops_together_and_restores_each_rank_s_buffers():
    assert_drops_exactly(training(DistributedDataParallel), {**FAULTS, 5: "nan"}, steps=6)


@on(2)
def accumulation_and_several_optimizers_add_no_collective_to_any_step():
    counts = []

    def train(plan):
        model = DistributedDataParallel(Net())
        optimizers = [adam(part) for part in model.module.children()]
        for seed, fault in plan:
            with model.no_sync():
                loss_of(model, own_batch(seed, fault)).backward()
            loss_of(model, own_batch(seed + 50)).backward()
            before = collectives()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            counts.append(collectives() - before)
        return state_of(model, *optimizers)

    assert_drops_exactly(train, FAULTS)
    assert counts == [0] * 7


@on(2, native=True)
def fsdp2_drops_together():
    assert_drops_exactly(training(sharded(dist.init_device_mesh("cpu", (2,)))), FAULTS)


@on(2)
def a_sharded_optimizer_drops_together():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def zero(model):
        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)

    assert_drops_exactly(training(DistributedDataParallel, zero), FAULTS)


@on(2)
def a_scaler_that_overflows_on_one_rank_still_votes():
    def train(plan):
        model, scaler = DistributedDataParallel(Net()), torch.amp.GradScaler("cpu", init_scale=16)
        optimizer = adam(model)
        for seed, fault in plan:
            optimizer.zero_grad()
            scaler.scale(loss_of(model, own_batch(seed, fault))).backward()
            if (seed, dist.get_rank()) == (1, 0):
                model.module.head.bias.grad.fill_(float("inf"))
            scaler.step(optimizer)
            scaler.update()
        return state_of(model, optimizer, scaler)

    assert_drops_exactly(train, FAULTS)


@on(2)
def an_all_reduce_in_the_loop_counts_as_sharing_gradients():
    def train(plan):
        model = Net()
        optimizer = adam(model)
        for seed, fault in plan:
            optimizer.zero_grad()
            loss_of(model, own_batch(seed, fault)).backward()
            for weight in model.parameters():
                dist.all_reduce(weight.grad)
            optimizer.step()
        return state_of(model, optimizer)

    assert_drops_exactly(train, FAULTS)


@on(2)
def an_optimizer_on_one_rank_alone_decides_alone():
    safeops.enable(mode="skip")
    shared, probe = DistributedDataParallel(Net()), Net()
    optimizer = adam(shared)
    for seed in range(3):
        step(shared, optimizer, own_batch(seed))
        if dist.get_rank() == 0:
            step(probe, adam(probe), batch(seed, "id"))
        dist.barrier()
    assert skips() == (3 if dist.get_rank() == 0 else 0)
    assert shared.module.norm.num_batches_tracked == 3


@on(2)
def an_optimizer_on_one_rank_alone_waits_for_nobody_while_both_accumulate():
    def train(plan):
        shared, probe = DistributedDataParallel(Net()), Net()
        optimizer, own = adam(shared), adam(probe)
        for seed, fault in plan:
            for part in range(2):
                if dist.get_rank() == 0:
                    loss_of(probe, batch(part)).backward()
                loss_of(shared, own_batch(2 * seed + part, fault if part == 0 else None, faulty=1)).backward()
            for each in [own, optimizer][:: 1 if seed % 2 else -1] if dist.get_rank() == 0 else [optimizer]:
                each.step()
                each.zero_grad()
        return state_of(shared, optimizer)

    assert_drops_exactly(train, {1: "id", 2: "nan", 3: "nan"})


@on(2)
def a_collective_for_the_log_does_not_tie_a_lone_optimizer_to_the_others():
    safeops.enable(mode="skip")
    shared, probe = DistributedDataParallel(Net()), Net()
    optimizer, own, first = adam(shared), adam(probe), dist.get_rank() == 0
    for seed, fault in enumerate([None, "id", None]):
        step(shared, optimizer, own_batch(seed))
        if first:
            own.zero_grad()
            loss_of(probe, batch(seed, fault)).backward()
        dist.all_reduce(torch.ones(1))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(f"{VOTING}.ROLL_CALL_SECONDS", 0.1)
            if first:
                own.step()
    assert (shared.module.norm.num_batches_tracked, skips()) == (3, first)


@on(2, native=True)
def a_communication_hook_forgets_a_dropped_step():
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    def wrap(model):
        wrapped = DistributedDataParallel(model)
        memory = power.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
        wrapped.register_comm_hook(memory, power.powerSGD_hook)
        return wrapped

    assert_drops_exactly(training(wrap), {3: "nan", 5: "id"}, steps=7)


@on(2, native=True)
def a_save_on_another_thread_and_group_does_not_meet_the_vote():
    import torch.distributed.checkpoint as checkpoint

    safeops.enable(mode="skip")
    model = DistributedDataParallel(Net(), process_group=dist.new_group())
    optimizer = adam(model)
    for save in range(4):
        saving = checkpoint.async_save(model.state_dict(), checkpoint_id=f"save-{save}")
        for seed in range(15):
            step(model, optimizer, own_batch(seed))
        saving.result()
    assert (model.module.norm.num_batches_tracked, skips()) == (60, 0)


@on(2, native=True)
def a_rank_with_a_fault_raises_before_it_shares_its_gradient():
    for mode in ("defer", "async"):
        safeops.enable(mode=mode)
        model = DistributedDataParallel(Net())
        with pytest.raises(safeops.BadValueError):
            before = None
            logits = model(*batch(0, "nan")[:2])
            before = collectives()
            safeops.safe_loss(torch.sum)(logits).backward()
        assert collectives() == before and model.module.head.bias.grad is None


@on(2)
def every_rank_names_the_input_and_not_the_gradients_that_it_spoilt():
    safeops.enable(mode="skip")
    model = DistributedDataParallel(Net())
    step(model, adam(model), own_batch(1, "nan"))
    assert [event.op for event in safeops.events() if event.kind == "skip"] == ["safe_loss"]


@on(2)
def every_rank_raises_the_original_error():
    safeops.enable(mode="skip", max_skips=3)
    model = DistributedDataParallel(Net())
    optimizer, before = adam(model), state_of(model)
    step(model, optimizer, own_batch(1, "id"))
    step(model, optimizer, own_batch(2, "nan"))
    with pytest.raises(safeops.BadIndexError, match=r"(?s)on rank 1.*SAFEOPS_MAX_SKIPS") as caught:
        step(model, optimizer, own_batch(3, "label"))
    error = caught.value
    assert (error.op, error.value, error.position, error.module) == ("embedding", 10, (2,), "module.table")
    assert_same(state_of(model), before)


@on(2, native=True)
def a_decorated_loss_is_enough():
    model = DistributedDataParallel(Net())
    optimizer, before = adam(model), state_of(model)
    criterion = safeops.safe_loss(torch.nn.CrossEntropyLoss(), mode="skip")
    ids, noise, labels = own_batch(1, "nan")
    criterion(model(ids, noise), labels).backward()
    optimizer.step()
    assert_same(state_of(model), before)


@on(2)
def uneven_inputs_are_refused_unless_they_throw():
    safeops.enable(mode="skip")
    model = DistributedDataParallel(Net())
    optimizer = adam(model)
    with pytest.raises(safeops.ConfigError, match="under Join"), model.join():
        step(model, optimizer, own_batch(0))
    with pytest.raises(RuntimeError, match="exhausted"), model.join(throw_on_early_termination=True):
        for seed in range(1 + dist.get_rank()):
            step(model, optimizer, own_batch(seed, "id"))
    assert skips() == 1


@on(2, native=True)
def a_pipeline_s_stages_drop_together():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    def train(plan):
        torch.manual_seed(0)
        first = dist.get_rank() == 0
        part = torch.nn.Embedding(10, 4) if first else torch.nn.Linear(4, 3)
        stage = PipelineStage(part, dist.get_rank(), 2, torch.device("cpu"))
        optimizer, schedule = adam(part), ScheduleGPipe(stage, 2, torch.nn.CrossEntropyLoss())
        for seed, fault in plan:
            ids, _, labels = batch(seed, fault)
            optimizer.zero_grad()
            schedule.step(ids) if first else schedule.step(target=labels)
            optimizer.step()
        return state_of(part, optimizer)

    assert_drops_exactly(train, {1: "id", 3: "label"})


@on(2)
def lightning_drops_together():
    assert_drops_exactly(lambda plan: trainers.with_lightning(plan, dist.get_rank(), 2), FAULTS)


@on(2)
def hugging_face_s_trainer_drops_together():
    assert_drops_exactly(lambda plan: trainers.with_hugging_face(plan, dist.get_rank(), 2), FAULTS)


def pairs(*members):
    """The one of these subgroups that holds this rank."""
    groups = [dist.new_group(ranks) for ranks in members]
    return next(group for group, ranks in zip(groups, members) if dist.get_rank() in ranks)


@on(4)
def a_rank_without_an_optimizer_is_refused_at_the_first_step():
    # This comes first, as the odd ranks must never have made an optimizer.
    safeops.enable(mode="skip")
    model = DistributedDataParallel(Net(), process_group=pairs([0, 3], [1, 2]))
    optimizer = adam(model) if dist.get_rank() % 2 == 0 else None
    loss_of(model, own_batch(0)).backward()
    if optimizer is not None:
        with pytest.raises(safeops.ConfigError, match="some of them have no optimizer"):
            optimizer.step()


@on(4)
def a_rank_that_never_steps_is_refused_after_a_wait():

    safeops.enable(mode="skip")
    model = DistributedDataParallel(Net())
    optimizer = adam(model)
    loss_of(model, own_batch(0)).backward()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"{VOTING}.ROLL_CALL_SECONDS", 0.5)
        if dist.get_rank() != 3:
            with pytest.raises(safeops.ConfigError, match="reached an optimizer step"):
                optimizer.step()


@on(4)
def four_ranks_drop_together():
    # Not the first step, after which DDP reorders its sums, and so changes their rounding.
    assert_drops_exactly(training(DistributedDataParallel), {1: "id", 2: "nan", 3: "label", 4: "nan"}, steps=6)


@on(4)
def subgroups_decide_apart_and_may_take_different_numbers_of_steps():
    group = pairs([0, 1], [2, 3])
    train = training(lambda model: DistributedDataParallel(model, process_group=group), faulty=1)
    assert_drops_exactly(train, *((FAULTS, 5) if dist.get_rank() < 2 else ({}, 2)))


@on(2, native=True)
def generated_loops_end_as_if_without_their_bad_steps():
    for seed in range(int(os.environ["GENERATED_LOOPS"])):
        if seed % 3 == 2:
            restart()
        loop, place = generated.draw(seed, "skip", ["cpu"], generated.IN_A_STEP), (dist.get_rank(), seed % 2)
        safeops.disable()
        model = generated.Run(loop, True, DistributedDataParallel, *place)()
        safeops.enable(mode="skip")
        generated.Run(loop, False, DistributedDataParallel, *place)().assert_right(model, "skip")


@on(4)
def hybrid_sharding_drops_on_the_whole_mesh():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    assert_drops_exactly(training(sharded(mesh)), FAULTS)


class Lasting(dist.Store):
    """It keeps safeops' keys across restarts, as torchrun's does, and cannot `check`, like Ascend's `parallel://`."""

    def __init__(self, attempt):
        super().__init__()
        self.attempt, self.file, self.calls = attempt, dist.FileStore("store"), 0

    def kept(self, key):
        self.calls += 1
        return key if "safeops/" in key else f"{self.attempt}/{key}"

    def set(self, key, value):
        self.file.set(self.kept(key), value)

    def get(self, key):
        return self.file.get(self.kept(key))

    def add(self, key, amount):
        return self.file.add(self.kept(key), amount)

    def wait(self, keys, *timeout):
        self.file.wait(list(map(self.kept, keys)), *timeout)

    def check(self, keys):
        raise RuntimeError("unsupported check operation.")


def restart():
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    STORES.append(Lasting(len(STORES)))
    dist.init_process_group("gloo", store=STORES[-1], rank=rank, world_size=2, timeout=datetime.timedelta(seconds=120))


@on(2)
def a_restarted_job_reads_none_of_the_old_votes():
    for faults in ({}, FAULTS, {1: "id"}):
        restart()
        assert_drops_exactly(training(DistributedDataParallel), faults)


@on(2)
def only_the_first_vote_uses_the_store():
    safeops.enable(mode="skip")
    model = DistributedDataParallel(Net())
    optimizer, calls = adam(model), []
    for seed, fault in enumerate([None, None, "id", None]):
        step(model, optimizer, own_batch(seed, fault))
        calls.append(STORES[-1].calls)
    assert len(set(calls)) == 1 and skips() == 1


@on(2)
def a_vote_that_a_rank_stays_away_from_has_a_deadline():
    safeops.enable(mode="skip")
    model = DistributedDataParallel(Net())
    optimizer = adam(model)
    step(model, optimizer, own_batch(0))
    loss_of(model, own_batch(1)).backward()
    if dist.get_rank() == 0:
        (team,) = importlib.import_module(VOTING)._job().teams.values()
        team.links[1]._timeout = datetime.timedelta(seconds=0.1)
        with pytest.raises(safeops.ConfigError, match="did not reach this optimizer step within"):
            optimizer.step()


def main(folder):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    outcomes = {}
    for name, scenario in SCENARIOS[dist.get_world_size()].items():
        try:
            scenario()
            dist.barrier()
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
            raise  # the ranks are out of step now
        finally:
            Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
        safeops.disable()
        state.history, state.decisions = History(), Decisions()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
