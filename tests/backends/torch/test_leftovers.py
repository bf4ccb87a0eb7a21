"""What a waiting mode leaves behind: in memory, in gradients and in a norm's statistics."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safeops
from tests.backends.torch.calls import at
from tests.backends.torch.skip.training import Net, assert_same, batch, state_of


@pytest.mark.parametrize(("mode", "most"), [("async", 0), ("skip", 1), ("defer", 1)])
@pytest.mark.parametrize("training", [False, True])
def test_finished_backward_passes_keep_few_inputs_alive(device, mode, most, training):
    safeops.enable(mode=mode)
    model, inputs = nn.Linear(3, 5).to(device).train(training), []
    _optimizer = torch.optim.SGD(model.parameters(), lr=1)  # so a step may yet follow
    for _ in range(40):
        image = torch.zeros(2, 3, device=device, requires_grad=True)
        inputs.append(weakref.ref(image))
        F.cross_entropy(model(image), at(device, 1)).backward()
        image.grad.tolist()
    del image
    gc.collect()
    assert sum(reference() is not None for reference in inputs) <= most


def test_a_pass_whose_graph_was_released_still_loses_its_gradients():
    safeops.enable(mode="defer")
    early, late = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    early.take(at("cpu", 7)).sum().backward()
    for _ in range(40):
        late.sum().backward()
    with pytest.raises(safeops.BadIndexError):
        safeops.check()
    assert early.grad is None


class Flat(torch.optim.Optimizer):
    """Like torch_npu's fused optimizers, it clears and applies one buffer, which the gradient is a view of."""

    def __init__(self, weight):
        super().__init__([weight], {})
        self.weight, self.buffer = weight, torch.zeros(weight.numel(), device=weight.device)
        weight.grad = self.buffer.view_as(weight)

    def zero_grad(self):
        self.buffer.zero_()

    def step(self):
        self.weight.data.sub_(self.buffer.view_as(self.weight))


def test_a_fused_optimizer_goes_on_training_after_a_fault(device):
    safeops.enable(mode="async")
    weight = torch.zeros(3, device=device, requires_grad=True)
    optimizer = Flat(weight)
    weight[torch.tensor([7]).to(device)].sum().backward()
    with pytest.raises(safeops.BadIndexError):
        optimizer.step()
    weight[torch.tensor([1]).to(device)].sum().backward()
    optimizer.step()
    assert weight.tolist() == [0, -1, 0]


@pytest.mark.parametrize("mode", ["async", "defer"])
def test_a_norm_keeps_good_batches_and_forgets_one_with_made_up_values(device, mode):
    expected, model = Net().to(device), Net().to(device)
    expected(*batch(0, device=device)[:2])
    safeops.enable(mode=mode)
    model(*batch(0, device=device)[:2])
    safeops.check()
    model(*batch(1, "id", device)[:2])
    with pytest.raises(safeops.BadIndexError):
        safeops.check()
    assert_same(state_of(model), state_of(expected))


def test_statistics_that_were_loaded_meanwhile_are_kept():
    model, saved = Net(), Net()
    saved.norm.running_mean += 5
    safeops.enable(mode="defer")
    model(*batch(1, "id")[:2])
    model.load_state_dict(saved.state_dict())
    with pytest.raises(safeops.BadIndexError):
        safeops.check()
    assert_same(state_of(model), state_of(saved))


def test_a_watched_norm_still_compiles_whole_and_scripts():
    safeops.enable(mode="async")
    model, values = nn.Sequential(nn.BatchNorm1d(4)), torch.randn(3, 4)
    for form in (torch.compile(model, backend="aot_eager", fullgraph=True), torch.jit.script(model)):
        torch.testing.assert_close(form(values), model(values))
    assert model[0].num_batches_tracked == 4
