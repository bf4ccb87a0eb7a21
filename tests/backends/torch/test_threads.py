"""A fault follows its result to the thread that reads it or trains on it."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
import torch

import safeops
from safeops._core.runtime import sync_points
from tests.backends.torch.calls import at, data
from tests.backends.torch.skip.training import Net, adam, assert_drops_exactly, batch, loss_of, state_of, step

pytestmark = pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")


@pytest.fixture
def elsewhere():
    """Calls a function on one other thread, which stays alive."""
    with ThreadPool(1) as pool:
        yield lambda function, *args: pool.apply(function, args)


def on_a_pool(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def split_step(part, elsewhere, model, optimizer, inputs):
    optimizer.zero_grad()
    (elsewhere(loss_of, model, inputs) if part == "forward" else loss_of(model, inputs)).backward()
    on_a_pool(optimizer.step) if part == "step" else optimizer.step()


@pytest.mark.parametrize("part", ["forward", "step"])
def test_skip_drops_a_step_that_is_spread_over_threads(place, elsewhere, part):
    def train(plan):
        model = Net().to(place)
        optimizer = adam(model)
        for seed, fault in plan:
            split_step(part, elsewhere, model, optimizer, batch(seed, fault, place))
        return state_of(model, optimizer)

    assert_drops_exactly(train, {0: "id", 2: "nan", 3: "label"})


@pytest.mark.parametrize("part", ["forward", "step"])
@pytest.mark.parametrize("mode", ["async", "defer"])
def test_such_a_step_raises_once_in_the_other_modes(device, elsewhere, mode, part):
    safeops.enable(mode=mode)
    model = Net().to(device)
    optimizer = adam(model)
    with pytest.raises(safeops.BadIndexError):
        split_step(part, elsewhere, model, optimizer, batch(0, "id", device))
    assert not optimizer.state and model.head.bias.grad is None
    split_step(part, elsewhere, model, optimizer, batch(1, device=device))
    assert optimizer.state


def test_a_step_answers_for_labels_that_another_thread_remapped_and_that_thread_is_told_too(device, elsewhere):
    safeops.enable(mode="async")
    weight = torch.ones(3, device=device, requires_grad=True)
    labels = elsewhere(lambda: torch.arange(3, device=device)[at(device, 7)])
    weight[labels].sum().backward()
    with pytest.raises(safeops.BadIndexError, match="index 7"):
        torch.optim.SGD([weight], lr=1).step()
    assert weight.tolist() == [1, 1, 1]
    with pytest.raises(safeops.BadIndexError, match="index 7"):
        elsewhere(labels.tolist)
    elsewhere(labels.tolist)


def test_a_workers_fault_stops_each_trainer_that_it_may_have_fed(place, elsewhere):
    safeops.enable(mode="defer")
    mine, theirs = Net().to(place), Net().to(place)
    optimizer, other = adam(mine), adam(theirs)
    with ThreadPool(1) as worker:
        step(mine, optimizer, batch(0, device=place))
        elsewhere(step, theirs, other, batch(0, device=place))
        worker.apply(loss_of, (mine, batch(1, "id", place))).backward()
        with contextlib.suppress(safeops.BadIndexError):
            elsewhere(other.step)
        with pytest.raises(safeops.BadIndexError):
            optimizer.step()


@pytest.mark.current
def test_an_output_thread_gets_each_fault_once_and_so_does_its_owner(device, elsewhere):
    safeops.enable(mode="async")
    table = data(device, 3).detach()
    for bad in (7, 8):
        with pytest.raises(safeops.BadIndexError, match=f"index {bad}"):
            elsewhere(table[at(device, bad)].tolist)
        assert len(elsewhere(table[at(device, 1)].tolist)) == 2
    with pytest.raises(safeops.BadIndexError, match="index 7"):
        safeops.check()


@pytest.mark.current
def test_a_request_that_computes_its_own_result_is_not_told_of_anothers_fault(device, elsewhere):
    safeops.enable(mode="async")
    table = data(device, 3).detach()
    bad = table[at(device, 7)]
    assert len(elsewhere(lambda: table[at(device, 1)].tolist())) == 2
    with pytest.raises(safeops.BadIndexError):
        bad.tolist()


@pytest.mark.current
def test_a_step_does_not_slip_past_checks_that_an_output_thread_is_reading(device, monkeypatch):
    def slowly(faults):
        reading.set()
        assert asked.wait(60)
        return firsts(faults)

    def noting(**options):
        found = pending(**options)
        if options.get("step"):
            asked.set()
        return found

    safeops.enable(mode="async")
    weight = torch.ones(3, device=device, requires_grad=True)
    loss = weight[at(device, 7)].sum()
    loss.backward()
    reading, asked, firsts, pending = threading.Event(), threading.Event(), sync_points._firsts, sync_points.pending
    monkeypatch.setattr(sync_points, "_firsts", slowly)
    monkeypatch.setattr(sync_points, "pending", noting)
    with ThreadPool(1) as pool:
        output = pool.apply_async(loss.item)
        assert reading.wait(60)
        with pytest.raises(safeops.BadIndexError):
            torch.optim.SGD([weight], lr=1).step()
        output.wait()
    assert weight.tolist() == [1, 1, 1]
