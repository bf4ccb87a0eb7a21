"""Which buffers a dropped step puts back, and to which moment."""

import sys
import weakref

import pytest
import torch
from torch import nn

import safeops
from tests.backends.torch.skip.training import (
    Net,
    adam,
    assert_drops_exactly,
    assert_same,
    batch,
    loss_of,
    state_of,
    step,
)


class Stateful(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("rebound", torch.zeros(4))
        self.register_buffer("through_data", torch.zeros(4, dtype=torch.float64))
        self.register_buffer("expanded", torch.arange(4).expand(2, 4))
        self.register_buffer("unset", None)

    def forward(self, ids, noise):
        self.rebound = self.rebound + noise.mean(0)
        self.through_data.data.add_(noise.mean(0))
        return super().forward(ids, noise)


def compiled_function(model):
    torch._dynamo.reset()  # a module is found while it is traced, so not if it reuses another's compiled code
    return torch.compile(lambda ids, noise: model.head(model.norm(noise)), backend="aot_eager", fullgraph=True)


def compiled_in_place(model):
    layers = nn.Sequential(model.norm, model.head)
    layers.eval()(torch.ones(1, 4))  # an eager call first, as a shape probe makes
    layers.train().compile(backend="aot_eager", fullgraph=True)
    return lambda ids, noise: layers(noise)


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (Stateful, lambda model: model),
        (Net, lambda model: model.forward),
        (Net, torch.jit.script),
        (Net, lambda model: torch.compile(model, backend="aot_eager", fullgraph=True)),
        (Net, compiled_function),
        (Net, compiled_in_place),
    ],
    ids=["custom buffers", "forward called directly", "scripted", "compiled model", "compiled function", "in place"],
)
def test_buffers_are_put_back(kind, call):
    def train(plan):
        model = kind()
        optimizer, forward = adam(model), call(model)
        for seed, fault in plan:
            step(forward, optimizer, batch(seed, fault))
        return state_of(model, optimizer)

    assert_drops_exactly(train, {0: "nan", 3: "nan"})


@pytest.mark.parametrize("count", [1, 2])
def test_buffers_and_gradients_may_have_another_type_than_autocast_s(count):
    def train(plan):
        model = Net()
        model.extra = nn.Parameter(torch.ones(3, dtype=torch.float16))
        for number in range(count):
            model.register_buffer(f"calls{number}", torch.zeros(3, dtype=torch.float16))
        model.head.register_forward_hook(lambda *call: call[2] + model.extra * model.calls0.add_(1).clone())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for seed, fault in plan:
            with torch.autocast("cpu", torch.bfloat16):
                step(model, optimizer, batch(seed, fault))
        return state_of(model)

    assert_drops_exactly(train, {1: "label"}, steps=3)


def test_a_teacher_without_gradients_or_an_optimizer_is_put_back():
    safeops.enable(mode="skip")
    student, teacher, data = Net(), Net(), batch(0, "nan")
    optimizer, before = adam(student), state_of(student, teacher)
    with torch.no_grad():
        teacher(*data[:2])
        student(*data[:2])
    step(student, optimizer, data)
    assert_same(state_of(student, teacher), before)


@pytest.mark.parametrize("change", ["recalibration", "checkpoint"])
def test_what_the_user_changed_between_steps_is_kept(change):
    safeops.enable(mode="skip")
    model, other = Net(), Net()
    optimizer = adam(model)
    other.norm.running_mean += 5
    with torch.set_grad_enabled(change == "checkpoint"):
        model(*batch(0)[:2])
    if change == "checkpoint":
        model.load_state_dict(other.state_dict())
    before = state_of(model)
    step(model, optimizer, batch(1, "nan"))
    assert_same(state_of(model), before)


def test_a_pass_with_fake_tensors_is_not_the_step_s_first():
    from torch._subclasses import FakeTensorMode

    safeops.enable(mode="skip")
    model = Net()
    optimizer, before = adam(model), state_of(model)
    with FakeTensorMode(allow_non_fake_inputs=True):
        model.eval().norm(torch.ones(2, 4))
    step(model.train(), optimizer, batch(0, "nan"))
    assert_same(state_of(model), before)


def test_a_cache_that_grew_in_a_dropped_step_keeps_its_size():
    class Growing(Net):
        def forward(self, ids, noise):
            self.cache = torch.ones(8)
            return super().forward(ids, noise)

    safeops.enable(mode="skip")
    model = Growing()
    model.register_buffer("cache", torch.ones(2))
    step(model, adam(model), batch(0, "id"))
    assert len(model.cache) == 8


def test_the_model_s_own_state_holds_nothing_of_ours():
    model = nn.BatchNorm1d(2)
    before = set(vars(model))
    safeops.enable(mode="skip")
    model(torch.randn(3, 2))
    assert set(vars(model)) == before
    assert not model._forward_pre_hooks


def test_a_module_that_is_entered_through_another_method_is_put_back(place):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.queue = Net(), nn.Module()
            self.register_buffer("centre", torch.zeros(3))
            self.queue.register_buffer("latest", torch.zeros(3))

        def training_step(self, ids, noise):
            scores = self.net(ids, noise)
            self.centre.lerp_(scores.detach()[0], 0.1)
            self.queue.latest += scores.detach()[1]
            return scores - self.centre

    def train(plan):
        model = Centred().to(place)
        optimizer = adam(model)
        for seed, fault in plan:
            step(model.training_step, optimizer, batch(seed, fault, place))
        return state_of(model, optimizer)

    assert_drops_exactly(train, {0: "nan", 2: "id"})


class Eager(nn.Module):
    """It writes to its buffers before it calls any layer."""

    def __init__(self):
        super().__init__()
        self.net, self.table = Net(), nn.Parameter(torch.arange(10.0)[:, None])
        self.register_buffer("seen", torch.zeros(()))

    def training_step(self, ids, noise):
        found = nn.functional.embedding(ids, self.table)
        self.seen += found.detach().sum() + noise.sum()
        return self.net(ids, noise) + found.mean()

    def optimizer_step(self, optimizer, closure):
        optimizer.step(closure)


def test_a_bad_value_that_is_written_before_any_layer_is_called_is_taken_back(place):
    def train(plan):
        model = Eager().to(place)
        optimizer = adam(model)
        for seed, fault in plan:
            step(model.training_step, optimizer, batch(seed, fault, place))
        return state_of(model, optimizer)

    assert_drops_exactly(train, {1: "nan", 3: "id"})


def test_inside_a_closure_any_such_write_is_taken_back_even_in_the_first_step(place):
    def train(plan):
        model = Eager().to(place)
        optimizer = adam(model)
        for seed, fault in plan:
            optimizer.zero_grad()
            data = batch(seed, fault, place)
            model.optimizer_step(optimizer, lambda data=data: loss_of(model.training_step, data).backward())
        return state_of(model, optimizer)

    assert_drops_exactly(train, {0: "nan", 2: "label"})


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a frame does not say which class its method is of")
def test_a_trainer_can_still_free_its_locals():
    safeops.enable(mode="skip")
    assert Trainer().frees_its_batch(Net())


class Trainer:
    def frees_its_batch(self, model):
        data = batch(0)
        reference = weakref.ref(data[0])
        step(model, adam(model), data)
        del data
        return reference() is None
