"""A long run with 1% bad batches."""

import gc
import logging
import random
import sys

import pytest
import torch

import safeops
from tests.backends.torch.skip.training import FAULTS, Net, batch, skips, step


def memory():
    """How many tensors are alive, and how many blocks Python has allocated."""
    gc.collect()
    return sum(type(value) is torch.Tensor for value in gc.get_objects()), sys.getallocatedblocks()


@pytest.mark.parametrize(
    ("place", "steps"),
    [("host", 1_000), *(pytest.param(place, 20_000, marks=pytest.mark.slow) for place in ("host", "device"))],
    indirect=["place"],
)
def test_a_soak_skips_exactly_the_bad_steps_in_flat_memory(place, steps, caplog):
    caplog.set_level(logging.CRITICAL, "safeops")  # pytest would keep each record
    safeops.enable(mode="skip")
    model = Net().to(place)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
    numbers = sorted(random.Random(0).sample(range(steps), steps // 100))
    bad = {number: FAULTS[order % 3] for order, number in enumerate(numbers)}
    warm = numbers[2] + 5  # each kind of fault has been met once
    for number in range(steps):
        before = model.head.bias.detach().clone()
        step(model, optimizer, batch(number, bad.get(number), place))
        assert torch.equal(model.head.bias, before) == (number in bad)
        if number == warm:
            tensors_before, blocks_before = memory()
    tensors, blocks = memory()
    assert tensors <= tensors_before
    assert blocks - blocks_before < 500 < steps - warm
    assert (skips(), model.norm.num_batches_tracked.item()) == (len(bad), steps - len(bad))
    assert all(value.isfinite().all() for value in model.state_dict().values())
