"""`defer`: no sync per op, the same error at the next sync point, and a device that never faults."""

import contextlib
import gc

import pytest
import torch
import torch.nn.functional as F

import safeops
from safeops._core.runtime import records
from tests.backends.torch.calls import CALLS, at, data, with_gradients
from tests.backends.torch.reach import each_checked_form
from tests.process import run_script

WRITE_WEIGHTS = ("embedding, max_norm",)  # so it is checked at once


@each_checked_form
def test_a_fault_waits_through_backward_and_raises_once(place, form):
    call = CALLS[form]
    with pytest.raises(safeops.BadInputError) as at_once, safeops.guard():
        call.run(place, 3)
    safeops.enable(mode="defer")
    went_on = []
    with pytest.raises(at_once.type) as deferred:
        went_on += with_gradients(call.run(place, 3))
        safeops.check()
    assert vars(deferred.value) == vars(at_once.value)
    assert bool(went_on) == (form not in WRITE_WEIGHTS)
    safeops.check()


@pytest.mark.parametrize(
    "run",
    [
        lambda d: data(d, 4).masked_scatter(torch.ones(4, dtype=torch.bool, device=d), data(d, 3)),
        lambda d: torch.multinomial(data(d, 2, 3).detach() * float("nan"), 2),
        lambda d: torch.multinomial(torch.zeros(2, 3, device=d), 1, replacement=True),
        lambda d: F.binary_cross_entropy(data(d, 2) * float("nan"), torch.ones(2, device=d)),
        lambda d: F.embedding_bag(at(d, 1), data(d, 3, 2), torch.tensor([0, 2, 1, 2]).to(d), include_last_offset=True),
    ],
)
def test_bad_values_are_made_harmless_too(place, run):
    safeops.enable(mode="defer")
    with_gradients(run(place))
    with pytest.raises(safeops.BadValueError):
        safeops.check()


def test_a_sparse_gradient_holds_no_bad_id():
    table = torch.nn.Embedding(3, 2, sparse=True)
    safeops.enable(mode="defer")
    table(at("cpu", 99)).sum().backward()
    assert table.weight.grad._indices().max() < 3


def test_a_whole_step_adds_one_sync_and_changes_nothing(simulate):
    def step():
        simulator.reset()
        return [with_gradients(call.run("npu", 1)) for form, call in CALLS.items() if form not in WRITE_WEIGHTS]

    simulator = simulate()
    expected, stock = step(), simulator.syncs
    safeops.enable(mode="defer")
    step()  # a rewrite's first use waits for its trial
    results = step()
    assert simulator.syncs <= stock
    before = simulator.syncs
    safeops.check()
    safeops.check()
    assert simulator.syncs == before + 1
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_the_first_fault_wins_even_among_folded_calls_of_changing_size(device, monkeypatch):
    monkeypatch.setattr(records, "_MOST_CHECKS", 64)
    safeops.enable(mode="defer")
    for step in range(250):
        size = 2 + step % 7
        ids = torch.arange(size)
        ids[-1] += {122: 40, 130: 50}.get(step, 0)
        torch.zeros(size, device=device).gather(0, ids.to(device))
    CALLS["embedding"].run("cpu", 3)
    with pytest.raises(safeops.BadIndexError, match=r"gather: index 44 at index\[4\] is outside \[0, 5\)"):
        safeops.check()


def test_the_value_is_the_one_at_the_call_even_if_the_buffer_is_reused(place):
    ids = at(place, 7)
    with pytest.raises(safeops.BadIndexError, match="index 7"), safeops.guard(mode="defer"):
        data(place, 3).take(ids)
        ids.zero_()


@pytest.mark.parametrize("calls", [1000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_memory_stays_flat_with_no_sync_point(simulate, calls, monkeypatch):
    monkeypatch.setattr(records, "_MOST_CHECKS", min(records._MOST_CHECKS, calls // 10))

    def held_after(count):
        for _ in range(count):
            table.gather(0, ids)
        gc.collect()
        return len(gc.get_objects())

    simulator, table, ids = simulate(), torch.zeros(3, device="npu"), at("npu", 1)
    safeops.enable(mode="defer")
    before = held_after(records._MOST_CHECKS + 1)
    assert held_after(calls) - before < 100
    assert simulator.syncs == 0


@pytest.mark.parametrize("mode", ["raise", "defer", "skip", "debug"])
def test_no_mode_syncs_during_graph_capture(simulate, mode):
    simulator, weight = simulate(), torch.nn.Parameter(torch.ones(3, device="npu"))
    optimizer, ids = torch.optim.SGD([weight], lr=0.5), at("npu", 2)
    safeops.enable(mode=mode)
    weight[ids]
    with simulator._capturing():
        safeops.safe_loss(lambda values: values[ids].sum())(weight).backward()
        # The host decides each step of `skip`, so that one is refused, and with no sync either.
        with pytest.raises(safeops.ConfigError, match="captured") if mode == "skip" else contextlib.nullcontext():
            optimizer.step()
        safeops.check()
    assert weight.tolist() == ([1, 1, 1] if mode == "skip" else [0.5, 1, 0.5])


def test_a_closure_is_checked_before_the_update(place):
    weight = torch.nn.Parameter(torch.ones(3, device=place))
    safeops.enable(mode="defer")
    with pytest.raises(safeops.BadIndexError):
        torch.optim.SGD([weight], lr=1).step(lambda: weight.take(at(place, 3)).sum().backward())
    assert (weight.tolist(), weight.grad) == ([1, 1, 1], None)


def test_an_index_into_an_empty_dimension_raises_at_once(place):
    safeops.enable(mode="defer")
    with pytest.raises(safeops.BadIndexError, match="is empty"):
        torch.zeros(0, device=place).gather(0, at(place, 0))


def test_a_fault_pending_at_exit_fails_the_process_after_its_own_clean_up(tmp_path):
    process = run_script(
        tmp_path,
        """
        import atexit
        atexit.register(print, "handler ran")
        import safeops.auto, torch
        log = open("log.txt", "w")
        log.write("kept")
        torch.zeros(3)[torch.tensor([5])] = 1
        """,
        cold=True,
        SAFEOPS_MODE="defer",
    )
    assert (process.returncode, process.stdout) == (1, "handler ran\n")
    assert "BadIndexError: index_put: index 5" in process.stderr
    assert "train.py:7" in process.stderr
    assert (tmp_path / "log.txt").read_text() == "kept"
