"""The results of a dropped step reach no later one."""

import pytest
import torch
from torch import nn

import safeops
from tests.backends.torch.skip.training import Net, adam, assert_drops_exactly, batch, state_of


def learn(optimizer, result):
    optimizer.zero_grad()
    result.square().sum().backward()
    optimizer.step()


def test_a_probe_does_not_train_on_a_dropped_batch_s_features(place):
    def train(plan):
        encoder, probe = Net().to(place), nn.Linear(3, 1).to(place)
        first, second = adam(encoder), adam(probe)
        for seed, fault in plan:
            features = encoder(*batch(seed, fault, place)[:2])
            learn(first, features)
            learn(second, probe(features.detach()))
        return state_of(encoder, probe, first, second)

    assert_drops_exactly(train, {0: "id", 2: "id"})


def test_a_fault_of_the_last_optimizer_costs_the_next_batch_nothing():
    safeops.enable(mode="skip")
    models, dropped = [Net(), Net()], []
    optimizers = list(map(adam, models))
    for faults in ([None, "id"], [None, None]):
        for model, optimizer, fault in zip(models, optimizers, faults):
            learn(optimizer, model(*batch(0, fault)[:2]))
            dropped.append(safeops.step_was_dropped())
    assert dropped == [False, True, False, False]


def truncated_bptt(kind, plan, after_a_drop):
    torch.manual_seed(0)
    model, hidden = nn.ModuleList([nn.Embedding(10, 4), kind(4, 4)]), None
    optimizer = adam(model)
    for seed, fault in plan:
        result = model[1](model[0](batch(seed, fault)[0]), hidden)
        output, new = result if kind is nn.GRU else (result, result)
        learn(optimizer, output)
        hidden = after_a_drop(hidden, new.detach()) if safeops.step_was_dropped() else new.detach()
    return state_of(model, optimizer)


@pytest.mark.parametrize("kind", [nn.GRU, nn.GRUCell])
def test_a_dropped_step_s_recurrent_state_is_refused(kind):
    safeops.enable(mode="skip")
    with pytest.raises(safeops.BadIndexError, match=r"(?s)id 10.*carried into a later call of GRU.*step_was_dropped"):
        truncated_bptt(kind, enumerate([None, "id", None]), lambda old, new: new)


def test_a_loop_may_go_back_to_its_earlier_state_or_zero_it():
    assert_drops_exactly(lambda plan: truncated_bptt(nn.GRU, plan, lambda old, new: old), {1: "id", 3: "id"})
    zeroed, cleared = (
        truncated_bptt(nn.GRU, enumerate([None, "id", None]), reset)[0]
        for reset in (lambda old, new: new.zero_(), lambda old, new: None)
    )
    torch.testing.assert_close(zeroed, cleared)


def test_a_loop_that_makes_an_optimizer_for_each_step_goes_on_after_a_drop():
    def train(plan):
        model = Net()
        for seed, fault in plan:
            learn(adam(model), model(*batch(seed, fault)[:2]))
        return state_of(model)

    assert_drops_exactly(train, {1: "id"})
