"""Training loops, unchanged, end as if their bad steps had never been there."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safeops
from safeops._core.runtime.state import state
from tests.backends.torch.skip.training import (
    FAULTS,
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


@pytest.mark.parametrize("fault", FAULTS)
def test_a_plain_loop_drops_its_bad_steps_and_even_its_first(place, fault):
    def train(plan):
        model = Net().to(place)
        optimizer = adam(model)
        for seed, fault in plan:
            step(model, optimizer, batch(seed, fault, place))
        return state_of(model, optimizer)

    assert_drops_exactly(train, {0: fault, 2: fault, 4: fault})


@pytest.mark.parametrize("position", [0, 1, 2])
def test_accumulation_goes_back_to_before_the_first_batch(place, position):
    def train(plan):
        model = Net().to(place)
        optimizer = adam(model)
        for seed, fault in plan:
            for part in range(3):
                loss_of(model, batch(3 * seed + part, fault if part == position else None, place)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return state_of(model, optimizer)

    assert_drops_exactly(train, {1: "nan", 3: "id"})


def test_all_optimizers_of_a_step_drop_together_and_count_once(place):
    def train(plan):
        model, start = Net().to(place), state.step
        optimizers = [adam(part) for part in model.children()]
        for seed, fault in plan:
            model.zero_grad()
            loss_of(model, batch(seed, fault, place)).backward()
            for optimizer in optimizers:
                optimizer.step()
        assert state.step - start == len(plan)
        return state_of(model, *optimizers)

    assert_drops_exactly(train, {1: "label", 2: "nan"}, max_skips=3)


def test_an_optimizer_that_steps_less_often_loses_the_bad_gradients_too():
    safeops.enable(mode="skip")
    model = Net()
    often, seldom = adam(model.head), adam(model.table)
    step(model, often, batch(0, "nan"))
    step(model, often, batch(1))
    seldom.step()
    assert model.table.weight.isfinite().all()
    assert seldom.state


def test_an_optimizer_drops_a_bad_pass_even_if_good_steps_come_between():
    safeops.enable(mode="skip")
    model, other = Net(), Net()
    early, late = adam(model.head), adam(model.table)
    step(model, early, batch(0, "id"))
    step(other, adam(other), batch(1))
    late.step()
    assert not late.state
    step(model, late, batch(2))
    assert late.state


def test_an_infinite_loss_drops_its_step(place):
    weight = nn.Parameter(torch.zeros(1, device=place))
    optimizer = torch.optim.Adam([weight])
    safeops.safe_loss(lambda value: value.log().sum(), mode="skip")(weight).backward()
    optimizer.step()
    assert (weight.item(), weight.grad.item(), skips()) == (0, 0, 1)


@pytest.mark.parametrize("reuses_forward", [True, False])
def test_a_gan_s_second_optimizer_drops_with_the_first(reuses_forward):
    safeops.enable(mode="skip")
    generator, critic = Net(), nn.Linear(3, 1)
    for_generator, for_critic = adam(generator), adam(critic)

    def moved(fault):
        before = [generator.head.weight.clone(), critic.weight.clone()]
        fake = generator(*batch(0, fault)[:2])
        for_critic.zero_grad()
        critic(fake.detach()).sum().backward()
        for_critic.step()
        for_generator.zero_grad()
        critic(fake if reuses_forward else generator(*batch(1)[:2])).square().sum().backward()
        for_generator.step()
        return [not torch.equal(*pair) for pair in zip(before, [generator.head.weight, critic.weight])]

    assert [moved(None), moved("id"), moved(None)] == [[True] * 2, [False] * 2, [True] * 2]


def test_good_steps_of_another_model_do_not_hide_a_broken_data_set():
    safeops.enable(mode="skip", max_skips=3)
    broken, healthy = Net(), Net()
    optimizer = adam(healthy)
    with pytest.raises(safeops.BadIndexError, match="3 steps in a row"):
        for seed in range(3):
            step(healthy, optimizer, batch(seed))
            step(broken, adam(broken), batch(seed, "id"))


def test_the_step_that_gives_up_is_undone_and_raises_the_first_fault(place):
    safeops.enable(mode="skip", max_skips=3)
    model = Net().to(place)
    optimizer = adam(model)
    before = state_of(model, optimizer)
    step(model, optimizer, batch(0, "label", place))
    step(model, optimizer, batch(1, "id", place))
    with pytest.raises(safeops.BadIndexError, match="SAFEOPS_MAX_SKIPS") as caught:
        step(model, optimizer, batch(2, "nan", place))
    assert (caught.value.op, caught.value.value, skips()) == ("cross_entropy", 3, 3)
    assert_same(state_of(model, optimizer), before)


def test_the_scheduler_and_random_streams_advance_over_a_dropped_step(recwarn):
    def train(fault):
        model = Net()
        optimizer = adam(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step(lambda ids, noise: F.dropout(model(ids, noise)), optimizer, batch(0, fault))
        scheduler.step()
        return [scheduler.get_last_lr(), torch.get_rng_state()]

    expected = train(None)
    safeops.enable(mode="skip")
    assert_same(train("id"), expected)
    assert [warning.category for warning in recwarn] == [safeops.SafeOpsWarning]


@pytest.mark.parametrize("decorate", [safeops.guard, safeops.safe_loss])
def test_a_scope_alone_is_enough_with_the_optimizer_outside_it(place, decorate):
    model = Net().to(place)
    optimizer = adam(model)
    before = state_of(model, optimizer)
    criterion = decorate(lambda logits, labels: F.cross_entropy(logits, labels), mode="skip")
    ids, noise, labels = batch(0, "label", place)
    criterion(model(ids, noise), labels).backward()
    optimizer.step()
    assert_same(state_of(model, optimizer), before)
    assert skips() == 1


def test_a_fault_left_when_skip_is_switched_off_raises_at_the_step():
    safeops.enable(mode="skip")
    model = Net()
    optimizer = adam(model)
    loss_of(model, batch(0, "id")).backward()
    safeops.disable()
    with pytest.raises(safeops.BadIndexError):
        optimizer.step()
    assert not optimizer.state


def test_modules_are_hooked_only_while_skip_is_in_force():
    def hooks_after(switch, **options):
        switch(**options)
        return len(nn.modules.module._global_forward_pre_hooks)

    assert [hooks_after(safeops.enable, mode=mode) for mode in ("raise", "skip", "skip", "defer")] == [0, 1, 1, 0]
    assert [hooks_after(safeops.enable, mode="skip"), hooks_after(safeops.disable)] == [1, 0]


def test_a_clean_step_adds_one_host_sync(simulate):
    simulator, model, data = simulate(), Net().to("npu"), batch(0, device="npu")
    optimizers = [adam(model.table), adam(model.head)]

    def syncs():
        simulator.reset()
        for _ in range(3):
            F.cross_entropy(model(*data[:2]), data[2]).backward()
        for optimizer in optimizers:
            optimizer.step()
        return simulator.syncs

    stock = syncs()
    safeops.enable(mode="skip")
    assert syncs() == stock + 1


def test_a_step_captured_in_a_graph_is_refused(simulate):
    simulator, optimizer = simulate(), adam(Net().to("npu"))
    safeops.enable(mode="skip")
    with simulator._capturing(), pytest.raises(safeops.ConfigError, match="captured in a graph"):
        optimizer.step()


@pytest.mark.parametrize("sync_point", ["step", "check", "scope"])
def test_defer_discards_every_optimizer_s_gradients_when_it_raises(sync_point):
    model = Net()
    optimizers = [adam(model.table), adam(model.head)]
    with pytest.raises(safeops.BadIndexError), safeops.guard(mode="defer"):
        loss_of(model, batch(0, "id")).backward()
        {"step": optimizers[0].step, "check": safeops.check, "scope": lambda: None}[sync_point]()
    for optimizer in optimizers:
        optimizer.step()
        assert not optimizer.state
