"""The results of a dropped step reach no later one."""

import pytest
import torch
from torch import nn

import safeops
from tests.backends.torch.skip.training import Net, adam, assert_drops_exactly, assert_same, batch, state_of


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


def test_a_critic_does_not_train_again_on_a_dropped_batch_s_samples(place):
    def train(plan):
        generator, critic = Net().to(place), nn.Linear(3, 1).to(place)
        first, second = adam(generator), adam(critic)
        for seed, fault in plan:
            samples = generator(*batch(seed, fault, place)[:2])
            for penalized in (False, True, False):
                learn(second, critic(samples.detach().requires_grad_(penalized)))
            learn(first, critic(samples))
        return state_of(generator, critic, first, second)

    expected = train([(0, None), (2, None)])
    safeops.enable(mode="skip")
    assert_same(train([(0, None), (1, "id"), (2, None)]), expected)


class OwnCell(nn.Linear):
    def forward(self, rows, hidden):
        return super().forward(rows if hidden is None else rows + hidden).tanh()


def test_a_state_that_a_layer_of_the_users_own_carries_drops_each_step_until_it_is_reset():
    safeops.enable(mode="skip", max_skips=3)
    with pytest.raises(safeops.BadIndexError, match=r"(?s)id 10.*given a result.*step_was_dropped.*3 steps in a row"):
        truncated_bptt(OwnCell, enumerate([None, "id", None, None]), lambda old, new: new)
    assert_drops_exactly(lambda plan: truncated_bptt(OwnCell, plan, lambda old, new: old), {1: "id", 3: "id"})
    for reset in (lambda old, new: new.data.zero_(), lambda old, new: new.fill_(1)):
        truncated_bptt(OwnCell, enumerate([None, "id", None]), reset)
        assert not safeops.step_was_dropped()


def test_an_output_that_each_step_fills_anew_goes_on_training():
    """A graphed callable returns the same memory each time, and a replay changes no version."""
    safeops.enable(mode="skip")
    model, probe, dropped = Net(), nn.Linear(3, 1), []
    first, second, static = adam(model), adam(probe), model(*batch(0)[:2])

    class Replay(torch.autograd.Function):
        forward = staticmethod(lambda ctx, scores: static.data.copy_(scores).detach())
        backward = staticmethod(lambda ctx, gradient: gradient)

    for fault in (None, "id", None):
        output = Replay.apply(model(*batch(0, fault)[:2]))
        learn(first, output)
        learn(second, probe(static.data))
        dropped.append(safeops.step_was_dropped())
    assert dropped == [False, True, False]
