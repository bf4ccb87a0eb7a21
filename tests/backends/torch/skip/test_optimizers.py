"""Closures, gradient scalers, and optimizers that are built on others."""

import copy

import pytest
import torch
from torch import optim

import safeops
from safeops._core.runtime.state import state
from tests.backends.torch.skip.training import Net, adam, assert_drops_exactly, assert_same, batch, loss_of, state_of
from tests.process import output_of, run_script


class Counting(optim.SGD):
    """A subclass whose step changes state even where there are no gradients."""

    def step(self, closure=None):
        loss = super().step(closure)
        self.param_groups[0]["steps"] = self.param_groups[0].get("steps", 0) + 1
        return loss


class Decaying(optim.Optimizer):
    """A wrapper that moves the weights itself."""

    def __init__(self, weights, lr):
        super().__init__(weights, {})
        self.inner = optim.Adam(self.param_groups[0]["params"], lr)

    def step(self, closure=None):
        loss = self.inner.step(closure)
        for weight in self.param_groups[0]["params"]:
            weight.data.mul_(0.9)
        return loss


class Sharpness(optim.SGD):
    """Like SAM, it moves the weights before it calls its closure."""

    def step(self, closure):
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                weight.add_(0.01)
        return super().step(closure)


OPTIMIZERS = {
    "fused": lambda weights: optim.Adam(weights, 0.1, fused=True),
    "subclass": lambda weights: Counting(weights, 0.1, momentum=0.9),
    "wrapper": lambda weights: Decaying(weights, 0.1),
    "lbfgs": lambda weights: optim.LBFGS(weights, 0.1, max_iter=3),
    "line search": lambda weights: optim.LBFGS(weights, max_iter=3, line_search_fn="strong_wolfe"),
    "sharpness": lambda weights: Sharpness(weights, 0.1, momentum=0.9),
}


def closure_for(model, optimizer, data):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, data)
        loss.backward()
        return loss

    return closure


@pytest.mark.parametrize(
    ("name", "style"),
    [
        *((name, style) for name in OPTIMIZERS for style in ("closure", "keyword")),
        *((name, "plain") for name in ("fused", "subclass", "wrapper")),
    ],
)
def test_no_part_of_a_bad_step_is_left(name, style):
    def train(plan):
        model, start = Net(), state.step
        optimizer = OPTIMIZERS[name](model.parameters())
        for seed, fault in plan:
            closure = closure_for(model, optimizer, batch(seed, fault))
            if style == "plain":
                closure()
                optimizer.step()
            else:
                loss = optimizer.step(closure) if style == "closure" else optimizer.step(closure=closure)
                assert isinstance(loss, torch.Tensor)
        assert state.step - start == len(plan)
        return state_of(model, optimizer)

    assert_drops_exactly(train, {1 if name == "sharpness" else 0: "id", 3: "nan"})


def test_lbfgs_is_rolled_back_when_a_later_pass_is_bad():
    safeops.enable(mode="skip")
    model = Net()
    optimizer = OPTIMIZERS["lbfgs"](model.parameters())
    optimizer.step(closure_for(model, optimizer, batch(0)))
    before, batches = state_of(model, optimizer), iter([batch(1), batch(1), batch(1, "id")])
    optimizer.step(lambda: closure_for(model, optimizer, next(batches))())
    assert_same(state_of(model, optimizer), before)


def test_a_first_step_that_cannot_be_undone_raises():
    class Unknown(Sharpness):
        pass

    safeops.enable(mode="skip")
    model = Net()
    optimizer = Unknown(model.parameters(), 0.1)
    with pytest.raises(safeops.ConfigError, match="changed the weights before"):
        optimizer.step(closure_for(model, optimizer, batch(0, "id")))


def test_a_copied_optimizer_drops_steps_too():
    safeops.enable(mode="skip")
    model = Net()
    model, optimizer = copy.deepcopy((model, adam(model)))
    optimizer.step(closure_for(model, optimizer, batch(0, "id")))
    assert not optimizer.state


def test_defer_adds_one_sync_to_a_step_with_a_closure_and_accumulation(simulate):
    simulator, model, data = simulate(), Net().to("npu"), batch(0, device="npu")
    optimizer = optim.SGD(model.parameters(), 0.1)
    safeops.enable(mode="defer")
    simulator.reset()
    model(*data[:2]).sum().backward()
    optimizer.step(lambda: model(*data[:2]).sum().backward())
    assert simulator.syncs == 1


def scaled_step(model, optimizers, scaler, data, factor=1):
    model.zero_grad()
    scaler.scale(loss_of(model, data) * factor).backward()
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()


class VendorScaler(torch.amp.GradScaler):
    def update(self, new_scale=None):
        super().update(new_scale)


@pytest.mark.parametrize(("fused", "kind"), [(False, torch.amp.GradScaler), (True, VendorScaler)])
def test_a_scaler_backs_off_for_an_overflow_but_not_for_a_bad_batch(fused, kind):
    def train(plan):
        model, scaler = Net(), kind("cpu", init_scale=16, growth_interval=3)
        optimizers = [optim.Adam(part.parameters(), fused=fused) for part in model.children()]
        for seed, fault in plan:
            scaled_step(model, optimizers, scaler, batch(seed, fault), float("inf") if seed == 2 else 1)
        assert scaler.get_scale() == 8
        return state_of(model, scaler, *optimizers)

    assert_drops_exactly(train, {1: "nan", 3: "id", 4: "nan"}, steps=6)


@pytest.mark.parametrize("fault", ["id", "nan"])
def test_defer_raises_at_a_scaler_s_step_and_leaves_it_usable(place, fault):
    safeops.enable(mode="defer")
    model, scaler = Net().to(place), torch.amp.GradScaler(place.type, init_scale=16)
    optimizer, data = adam(model), batch(0, fault, place)
    with pytest.raises(safeops.BadInputError):
        scaled_step(model, [optimizer], scaler, data)
    assert not optimizer.state
    scaled_step(model, [optimizer], scaler, batch(1, device=place))
    assert optimizer.state


def test_a_script_that_turns_skip_on_late_is_covered(tmp_path):
    source = """
        import torch, safeops
        table = torch.nn.Embedding(3, 2)
        optimizer = torch.optim.Adam(table.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        with safeops.guard(mode="skip"):
            table(torch.tensor([3])).sum().backward()
        optimizer.step()
        print(len(optimizer.state), [event.kind for event in safeops.events()])
    """
    assert output_of(run_script(tmp_path, source, SAFEOPS_MAX_SKIPPED="100%")).strip() == "0 ['fault', 'skip']"


@pytest.mark.parametrize("mode", ["skip", "defer"])
def test_a_step_whose_closure_is_the_first_to_use_safeops_is_counted_and_kept_clean(tmp_path, mode):
    source = f"""
        import torch, safeops
        from safeops._core.runtime.state import state

        def closure():
            safeops.enable(mode="{mode}")
            table(torch.tensor([3])).sum().backward()

        table = torch.nn.Embedding(3, 1, _weight=torch.zeros(3, 1))
        try:
            torch.optim.Adam(table.parameters(), fused=True).step(closure)
        except safeops.BadIndexError:
            print(state.step, table.weight.any().item())
    """
    assert output_of(run_script(tmp_path, source)) == "1 False\n"
