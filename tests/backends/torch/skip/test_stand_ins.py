"""A made-up value never outlives its fault, and a gradient that is not finite drops its step."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import safeops
from tests.backends.torch.calls import at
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


@pytest.fixture
def training(place):
    safeops.enable(mode="skip")
    model = Net().to(place)
    return model, adam(model)


@pytest.mark.parametrize("before", ["nothing", "a trial call", "steps"])
def test_labels_that_are_remapped_outside_a_step_raise(training, place, before):
    model, _ = training
    if before == "a trial call":
        model(*batch(0, device=place)[:2])
    for seed in range(2 * (before == "steps")):
        step(*training, batch(seed, device=place))
    with pytest.raises(safeops.BadIndexError, match="could outlive the step"):
        torch.arange(3, device=place)[at(place, 3)]


def test_a_batch_that_is_fetched_between_forward_and_backward_raises(training, place):
    model, _ = training
    step(*training, batch(0, device=place))
    loader = iter(torch.utils.data.DataLoader([3]))
    loss_of(model, batch(1, device=place))
    ids = next(loader).to(place)
    with pytest.raises(safeops.BadIndexError, match="could outlive the step"):
        torch.arange(3, device=place)[ids]


def test_targets_that_a_loss_builds_after_the_forward_pass_wait(training, place):
    model, optimizer = training
    for label in (1, 3):
        scores = model(*batch(0, device=place)[:2])
        wanted = torch.zeros_like(scores)
        wanted[at(place, 1), at(place, label)] = 1.0
        F.binary_cross_entropy_with_logits(scores, wanted).backward()
        optimizer.step()
    assert skips() == 1


def test_a_model_in_eval_mode_raises_before_its_first_step_too(training, place):
    with pytest.raises(safeops.BadIndexError, match="in eval mode"):
        training[0].eval()(*batch(0, "id", place)[:2])


def test_features_that_were_computed_before_training_are_not_trained_on(training, place):
    model, optimizer = training
    features = model(*batch(0, "id", place)[:2]).detach()
    head = nn.Linear(3, 3).to(place)
    head(features).sum().backward()
    with pytest.raises(safeops.BadIndexError, match="had no backward pass"):
        optimizer.step()


class Centres(Net):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.ones(10, 4))

    def forward(self, ids, noise):
        self.centres.data.index_add_(0, ids, noise)
        return super().forward(ids, noise)


class Rescaled(Net):
    def __init__(self):
        super().__init__()
        self.table.max_norm = 0.5


@pytest.mark.parametrize("kind", [Centres, Rescaled])
def test_a_dropped_step_undoes_its_writes_to_weights(place, kind):
    def train(plan):
        model = kind().to(place)
        optimizer = adam(model)
        for seed, fault in plan:
            step(model, optimizer, batch(seed, fault, place))
        return state_of(model, optimizer)

    assert_drops_exactly(train, {0: "id", 2: "nan", 3: "label"})


@pytest.mark.parametrize("kind", [Centres, Rescaled])
@pytest.mark.parametrize("mode", ["async", "defer", "skip"])
@pytest.mark.parametrize("earlier", [False, True], ids=["its own fault", "an earlier fault"])
def test_a_write_to_a_weight_that_could_not_be_undone_raises_first(place, monkeypatch, kind, mode, earlier):
    monkeypatch.setattr("safeops._backends.torch.training.skip.buffers._MOST_WEIGHT", 1)
    safeops.enable(mode=mode)
    model = kind().to(place)
    optimizer, before = adam(model), state_of(model)
    with pytest.raises(safeops.BadIndexError):
        if earlier:
            model.head.bias.take(at(place, 3))
        step(model, optimizer, batch(0, None if earlier else "id", place))
    assert_same(state_of(model), before)


@pytest.mark.parametrize("fault", ["nan", "id"])
def test_a_save_or_an_average_within_a_bad_window_gets_the_statistics_from_before_it(training, place, fault):
    model, optimizer = training
    step(model, optimizer, batch(0, device=place))
    before, average = state_of(model), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    for read in ("average", "save"):
        loss_of(model, batch(1, fault, place)).backward()
        if read == "average":
            average.update_parameters(model)
            assert_same(state_of(average.module), before)
        else:
            torch.save(model.state_dict(), file := io.BytesIO())
            assert_same([torch.load(io.BytesIO(file.getvalue()))], before)
    optimizer.step()
    assert skips() == 1


@pytest.mark.parametrize("where", ["host", "device", "sparse"])
def test_a_finite_loss_with_a_gradient_that_is_not_drops_its_step_and_names_the_weight(device, where):
    place, sparse = device if where == "device" else "cpu", where == "sparse"

    def train(plan):
        torch.manual_seed(0)
        model = nn.ModuleDict({"sound": nn.Linear(1, 1), "table": nn.Embedding(3, 2, sparse=sparse)}).to(place)
        model.forward = lambda scale: (model.table(at(place, 2)) * scale).square().sum().sqrt() + model.sound.bias
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _, fault in plan:
            optimizer.zero_grad()
            model(0 if fault else 1).backward()
            optimizer.step()
        return state_of(model)

    assert_drops_exactly(train, {1: "zero"}, steps=3)
    assert "step: value NaN at table.weight.grad[0, 0] is not finite" in safeops.events()[-1].message


@pytest.mark.parametrize("shape", [(), (3,), (5000,), (3, 3)])
def test_one_infinity_is_found_in_a_gradient_of_any_shape(place, shape):
    safeops.enable(mode="skip")
    weights = [nn.Parameter(torch.zeros(size, device=place)) for size in ((2,), shape, (2, 2))]
    optimizer, scale = torch.optim.SGD(weights, lr=1), torch.ones(shape)
    scale.view(-1)[-1] = float("inf")
    (weights[0].sum() + (weights[1] * scale.to(place)).sum() + weights[2].sum()).backward()
    optimizer.step()
    assert skips() == 1 and not any(weight.any() for weight in weights)


def test_a_layer_that_was_once_called_by_itself_is_named_within_its_model(training, place):
    model, optimizer = training
    model.head(torch.ones(1, 4, device=place))
    step(model, optimizer, batch(0, device=place))
    model.head.bias.register_hook(lambda gradient: gradient / 0)
    step(model, optimizer, batch(1, device=place))
    assert " at head.bias.grad[" in safeops.events()[-1].message


def test_such_a_layer_is_still_seen_to_evaluate_in_the_middle_of_a_step(training, place):
    model, optimizer = training
    model.table(at(place, 1))
    step(model, optimizer, batch(0, device=place))
    loss_of(model, batch(1, device=place)).backward()
    with pytest.raises(safeops.BadIndexError, match="eval mode"):
        model.table.eval()(at(place, 10))


def test_a_huge_gradient_that_is_finite_is_applied(place):
    safeops.enable(mode="skip")
    weight = nn.Parameter(torch.zeros(4, device=place))
    optimizer = torch.optim.SGD([weight], lr=1)
    (weight * 3e38).sum().backward()
    optimizer.step()
    assert weight.max() < -1e38 and safeops.events() == []


def test_a_backward_pass_after_a_skip_scope_recomputes_without_a_fault(place):
    model = Net().to(place)
    optimizer = adam(model)
    ids, noise, _ = batch(0, "id", place)
    with safeops.guard(mode="skip"):
        loss = torch.utils.checkpoint.checkpoint(model, ids, noise, use_reentrant=False).sum()
    loss.backward()
    optimizer.step()
    assert skips() == 1 and model.head.bias.isfinite().all()
