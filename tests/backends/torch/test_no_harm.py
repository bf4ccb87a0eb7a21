"""A valid program cannot tell that safeops is there, and neither can whoever loads what it saved."""

import collections.abc
import functools
import json
import logging
import unittest.mock

import pytest
import torch
from torch.utils.data import DataLoader

import safeops
from safeops._backends.torch import internals
from safeops._backends.torch.training import optimizer
from safeops._causes.rows import draws, loading
from tests.process import output_of, run_python, run_script


@functools.cache
def observed(mode, seeds):
    command = ["-m", "tests.backends.torch.hostile", *seeds]
    if mode is None:
        return json.loads(output_of(run_python(*command)))
    process = run_python(
        "-c",
        f"import safeops.auto, runpy; runpy.run_module({command[1]!r}, run_name='__main__')",
        *seeds,
        SAFEOPS_MODE=mode,
    )
    assert "safeops" not in process.stderr
    return json.loads(output_of(process))


@pytest.mark.parametrize("seeds", [(0, 120), pytest.param((120, 3000), marks=pytest.mark.slow)], ids=["quick", "long"])
@pytest.mark.parametrize("mode", ["raise", "skip"])
def test_hostile_but_valid_programs_observe_the_same(mode, seeds):
    """A mode that waits must read an optimizer's weights, so only the default is held to the very same calls."""
    stock, guarded = observed(None, seeds), observed(mode, seeds)
    assert len(stock) == len(range(*seeds))
    for seed, expected in stock.items():
        for subject in expected.keys() - ({"calls"} if mode == "skip" else set()):
            assert guarded[seed][subject] == expected[subject], (seed, subject)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (internals, "loader_parts"),
        (internals, "open_tasks"),
        (draws, "keep"),
        (loading, "_is_plain_loop"),
        (optimizer, "_intercept"),
        (optimizer, "_stepped"),
    ],
)
def test_a_failure_in_a_hook_is_logged_once_and_the_program_goes_on(owner, name, monkeypatch, caplog):
    safeops.enable()
    monkeypatch.setattr(owner, name, None)
    weight = torch.zeros(1, requires_grad=True)
    for _ in range(2):
        sgd = torch.optim.SGD([weight], lr=1)
        for batch in DataLoader(torch.ones(4, 1), 2):
            weight.grad = batch.sum(0)
            sgd.step()
    assert weight.item() == -8
    assert ["hook failed" in record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == [
        True
    ]


def test_a_step_that_a_program_has_replaced_stays_as_it_is():
    class Replaced(torch.optim.SGD):
        step = unittest.mock.MagicMock()

    safeops.enable()
    Replaced([torch.ones(1)], lr=1).step(1)
    assert Replaced.step.call_args_list == [unittest.mock.call(1)]


def test_safe_loss_does_not_evaluate_a_lazy_batch():
    class Views(collections.abc.Mapping):
        __len__, __iter__ = lambda _: 1, lambda _: iter(["noisy"])

        def __getitem__(self, key):
            made.append(key)
            return torch.rand(2)

    made = []
    safeops.safe_loss(lambda batch: batch["noisy"].sum())(Views())
    assert made == ["noisy"]


SAVES = """
import sys, cloudpickle, torch, safeops
safeops.enable(mode=sys.argv[1])

class Halving(torch.optim.SGD):
    def step(self, closure=None):
        self.param_groups[0]["lr"] /= 2
        return super().step(closure)

class Scaler(torch.amp.GradScaler):
    def update(self, new_scale=None):
        return super().update(new_scale)

model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.BatchNorm1d(2))
optimizer, ids = Halving(model.parameters(), lr=1), torch.tensor([0, 1])
schedule = torch.optim.lr_scheduler.OneCycleLR(torch.optim.Adam(model.parameters()), 0.1, total_steps=9)
loader = torch.utils.data.DataLoader(ids, 2)
for batch in loader:
    model(batch).sum().backward()
    optimizer.step()
with open("job.pickle", "wb") as file:
    cloudpickle.dump((model, optimizer, schedule.state_dict(), loader, Scaler("cpu")), file)
torch.jit.save(torch.jit.trace(model, ids), "traced.pt")
torch.export.save(torch.export.export(model, (ids,)), "exported.pt2")
"""
LOADS = """
import pickle, sys, torch
sys.modules["safeops"] = None  # as if it were not installed
with open("job.pickle", "rb") as file:
    model, optimizer, _, loader, _ = pickle.load(file)
ids = next(iter(loader))
optimizer.step()
print(optimizer.param_groups[0]["lr"])
for loaded in (model, torch.jit.load("traced.pt"), torch.export.load("exported.pt2").module()):
    print(len(loaded(ids)))
"""


@pytest.mark.current
@pytest.mark.portable
@pytest.mark.parametrize("mode", ["raise", pytest.param("skip", marks=pytest.mark.thorough)])
def test_what_a_guarded_process_saves_loads_where_safeops_is_missing(mode, tmp_path):
    pytest.importorskip("cloudpickle")
    output_of(run_script(tmp_path, SAVES, mode))
    assert output_of(run_script(tmp_path, LOADS)).split() == ["0.25", "2", "2", "2"]
