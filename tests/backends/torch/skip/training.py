"""A small model, its batches, and the comparison that most tests of `skip` end with."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import safeops

FAULTS = ("id", "label", "nan")


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.default_generator.manual_seed(seed)
        self.table, self.norm, self.head = nn.Embedding(10, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)

    def forward(self, ids, noise):
        return self.head(self.norm(self.table(ids) + noise))


def batch(seed, fault=None, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(10, (6,), generator=generator), torch.randint(3, (6,), generator=generator)
    noise = torch.randn(6, 4, generator=generator)
    if fault is not None:
        values, value = {"id": (ids, 10), "label": (labels, 3), "nan": (noise, float("nan"))}[fault]
        values[2] = value
    return ids.to(device), noise.to(device), labels.to(device)


def loss_of(model, data):
    ids, noise, labels = data
    return safeops.safe_loss(F.cross_entropy)(model(ids, noise), labels)


def step(model, optimizer, data):
    optimizer.zero_grad()
    loss_of(model, data).backward()
    optimizer.step()


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.1)


def state_of(*parts):
    """A copy of the state of models, optimizers and scalers."""
    return [copy.deepcopy(part.state_dict()) for part in parts]


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        actual, expected = (value.to_local() if hasattr(value, "to_local") else value for value in (actual, expected))
        assert torch.equal(actual.cpu(), expected.cpu()), (actual, expected)
    else:
        assert actual == expected


def skips():
    return sum(event.count for event in safeops.events() if event.kind == "skip")


def assert_drops_exactly(train, faults, steps=5, **options):
    """`train(plan)` runs (seed, fault) steps and returns its state: as if the bad ones had never been there."""
    safeops.disable()
    expected = train([(seed, None) for seed in range(steps) if seed not in faults])
    safeops.enable(mode="skip", **options)
    before = skips()
    assert_same(train([(seed, faults.get(seed)) for seed in range(steps)]), expected)
    assert skips() - before == len(faults)
