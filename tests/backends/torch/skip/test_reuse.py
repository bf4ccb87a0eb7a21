"""A forward pass that had a fault trains nothing, however long the loop keeps it. Other passes go on training."""

import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import safeops
from safeops._backends.torch import internals
from safeops._backends.torch.training import spoilt

BAD = 9
numbered = pytest.mark.skipif(internals.next_node_number is None, reason="this torch cannot tell a node's age")


class Table:
    def __init__(self, device="cpu"):
        self.layer = nn.Embedding(5, 2).to(device)
        self.optimizer = torch.optim.SGD(self.layer.parameters(), 0.1)

    def __call__(self, row):
        return self.layer(torch.tensor([row], device=self.layer.weight.device))

    def moves_by(self, result):
        before = self.layer.weight.detach().clone()
        self.optimizer.zero_grad()
        result.sum().backward(retain_graph=True)
        self.optimizer.step()
        return not torch.equal(before, self.layer.weight)


def on_a_pool(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def on_a_thread(function, *args):
    with ThreadPool(1) as pool:
        return pool.apply(function, args)


def here(function, *args):
    return function(*args)


def warm_table(device="cpu", mode="skip"):
    """After these steps, this thread's nodes have higher numbers than a new thread's."""
    safeops.enable(mode=mode)
    table = Table(device)
    assert all(table.moves_by(table(0)) for _ in range(5))
    return table


@pytest.mark.parametrize("step", [here, on_a_pool])
@pytest.mark.parametrize("forward", [here, on_a_pool, on_a_thread])
def test_a_kept_pass_never_trains(place, forward, step):
    table = warm_table(place)
    kept = forward(table, BAD)
    for _ in range(3):
        assert not step(table.moves_by, kept)
        assert not step(table.moves_by, kept + table(1))
        assert step(table.moves_by, forward(table, 1))


@numbered
@pytest.mark.parametrize("ahead", [1, 2, 3])
def test_a_loop_that_computes_ahead_loses_two_steps(place, ahead):
    """The first is the step that is under way when the bad pass is made."""
    table = warm_table(place)
    rows = [1, 1, 1, 1, BAD, *[1] * 6]
    ready, moved = [table(row) for row in rows[:ahead]], []
    for row in rows[ahead:]:
        ready.append(table(row))
        moved.append(table.moves_by(ready.pop(0)))
    assert [step for step, has_moved in enumerate(moved) if not has_moved] == [4 - ahead, 4]


def test_a_kept_pass_is_found_behind_a_reentrant_checkpoint():
    table = warm_table()
    kept = table(BAD)
    assert not table.moves_by(kept)
    assert not table.moves_by(checkpoint(lambda rows: rows + kept, table(1), use_reentrant=True))


def test_a_loop_that_never_lets_go_is_told_why():
    safeops.enable(mode="skip", max_skips=3)
    table = Table()
    kept = table(BAD)
    with pytest.raises(safeops.BadIndexError, match=r"(?s)id 9.*later backward pass.*Compute them again.*3 steps"):
        for _ in range(3):
            table.moves_by(kept)


@pytest.mark.parametrize("mode", ["async", "defer"])
def test_a_loop_that_catches_the_error_cannot_train_on_that_pass(device, mode):
    if mode == "async" and device.type == "cpu":
        pytest.skip("there the bad call itself raises")
    table = warm_table(device, mode)
    before, kept = table.layer.weight.detach().clone(), table(BAD)
    with pytest.raises(safeops.BadIndexError):
        safeops.check()
    for _ in range(2):
        kept.sum().backward(retain_graph=True)
        safeops.check()
        with pytest.raises(safeops.BadIndexError, match=r"(?s)id 9.*later backward pass"):
            table.optimizer.step()
    assert table.layer.weight.grad is None and torch.equal(before, table.layer.weight)
    assert table.moves_by(table(1))


@numbered
@pytest.mark.parametrize("mode", ["skip", "async", "defer"])
def test_a_pass_from_before_the_last_good_step_still_trains(device, mode):
    table = warm_table(device, mode)
    kept = table(2)
    assert table.moves_by(kept)
    with contextlib.nullcontext() if mode == "skip" else pytest.raises(safeops.BadIndexError):
        assert not table.moves_by(kept + table(BAD))
    assert table.moves_by(kept)


@pytest.mark.parametrize("forward", [here, on_a_pool])
def test_a_kept_view_of_a_weight_still_trains(forward):
    """Autograd makes its node anew after each step."""
    table = warm_table()
    view = table.layer.weight.t()[:, :2]
    assert table.moves_by(view)
    assert not table.moves_by(view + forward(table, BAD))
    assert table.moves_by(view)


def test_the_pass_that_another_trainer_is_making_still_trains():
    table, other, probe = warm_table(), Table(), nn.Linear(2, 2)
    with ThreadPool(1) as trainer:
        assert trainer.apply(lambda: other.moves_by(other(1)))
        under_way = trainer.apply(other, (1,))
        assert not table.moves_by(table(BAD))
        assert trainer.apply(lambda: other.moves_by(under_way + probe(under_way.detach())))


def test_a_step_on_a_pool_costs_no_later_step():
    table = warm_table()
    table(0).sum().backward()
    on_a_pool(table.optimizer.step)
    assert [table.moves_by(on_a_pool(table, row)) for row in (BAD, 1, 1)] == [False, True, True]


def test_a_mark_keeps_nothing_alive_and_goes_with_its_pass():
    table, scale = warm_table(), torch.ones(2, requires_grad=True)
    marks, reference, kept = set(spoilt._marks), weakref.ref(scale), table(BAD) * scale
    assert not table.moves_by(kept) and not table.moves_by(kept)
    assert set(spoilt._marks) - marks
    del kept, scale
    gc.collect()
    assert reference() is None and not set(spoilt._marks) - marks


def test_the_search_leaves_alone_what_autograd_cannot_use_and_what_subclasses_define():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError("it was touched")

    table, loud = warm_table(), torch.ones(1).as_subclass(Loud)
    base = table(1) * 2
    with torch.no_grad():
        stale = base[0]
    base.mul_(2)
    with pytest.raises(RuntimeError, match="view was created in no_grad"):
        stale.grad_fn  # noqa: B018
    assert not table.moves_by(table(BAD))
    assert type(loud) is Loud


def test_the_search_breaks_no_tuple_that_another_thread_is_building():
    table, stop = warm_table(), threading.Event()

    def build():
        while not stop.is_set():
            tuple(number for number in range(20_000))

    with ThreadPool(1) as pool:
        built = pool.apply_async(build)
        try:
            assert [table.moves_by(table(row)) for row in (BAD, 1) * 5] == [False, True] * 5
        finally:
            stop.set()
        built.get()


def test_a_recurrent_layer_trains_after_a_drop_on_every_release(caplog):
    """Up to torch 2.1, a weak reference to its state's memory would crash the process."""
    table, cell = warm_table(), nn.GRUCell(2, 2)
    assert [table.moves_by(cell(table(row))) for row in (1, BAD, 1)] == [True, False, True]
    assert "hook failed" not in caplog.text
