"""What a waiting mode leaves behind: in memory, in gradients and in a norm's statistics."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safeops
from tests.backends.torch.calls import at


@pytest.mark.parametrize(("mode", "most"), [("async", 0), ("skip", 0), ("defer", 32)])
def test_finished_backward_passes_keep_few_inputs_alive(device, mode, most):
    safeops.enable(mode=mode)
    model, inputs = nn.Linear(3, 5).to(device).eval(), []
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
