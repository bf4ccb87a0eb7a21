"""Capture and replay, on the simulated device behind the stand-in driver."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F

import safeops
from tests.backends.torch.calls import at, data
from tests.backends.torch.graphs import capture
from tests.backends.torch.skip.training import skips

pytestmark = pytest.mark.usefixtures("gpu")
NO_REMEDY = {"disable": "ascend-index-put"}


class Lookup:
    """A graph of a lookup and its gradient."""

    def __init__(self):
        self.table, self.ids = data("npu", 3, 2), at("npu", 1)
        self.graph, (self.rows, self.gradient) = capture(self.work)

    def work(self):
        rows = F.embedding(self.ids, self.table)
        return rows, torch.autograd.grad(rows.sum(), self.table)[0]

    def __call__(self, value):
        self.ids.copy_(at("cpu", value))
        self.graph.replay()
        return self.rows


def test_without_safeops_a_bad_replay_kills_the_device():
    with pytest.raises(RuntimeError, match="507018"):
        Lookup()(3).cpu()


@pytest.mark.parametrize("mode", ["raise", "async", "debug"])
def test_a_replay_adds_no_wait_and_its_fault_raises_at_the_next_read(simulate, mode):
    simulator = simulate()
    safeops.enable(mode="raise" if mode == "debug" else mode, **NO_REMEDY)
    lookup = Lookup()
    safeops.enable(mode=mode, **NO_REMEDY)
    for bad in (3, -1):
        syncs = simulator.syncs
        rows = lookup(bad)
        assert simulator.syncs == syncs
        with pytest.raises(safeops.BadIndexError, match=rf"id {bad} at input\[1\] is outside \[0, 3\)") as caught:
            rows.cpu()
        assert caught.value.where.endswith(f"test_graphs.py:{Lookup.work.__code__.co_firstlineno + 1}")
        assert torch.equal(lookup(2).cpu(), lookup.table.cpu()[at("cpu", 2)])
        assert lookup.gradient.cpu()[:, 0].tolist() == [1, 0, 1]


def launch_through_the_driver(lookup, value):
    lookup.ids.copy_(at("cpu", value))
    type(lookup.graph).replay.__wrapped__(lookup.graph)


@pytest.mark.parametrize("still_on", [True, False])
@pytest.mark.parametrize("read", [torch.Tensor.cpu, repr, lambda _: torch.npu.synchronize(), lambda _: safeops.check()])
def test_a_graph_that_is_launched_without_replay_raises_at_the_next_read(read, still_on):
    safeops.enable(**NO_REMEDY)
    lookup = Lookup()
    if not still_on:
        safeops.disable()
    launch_through_the_driver(lookup, 99)
    with pytest.raises(safeops.BadIndexError, match="id 99"):
        read(lookup.rows)
    launch_through_the_driver(lookup, 1)
    read(lookup.rows)
    read(lookup(2))


def test_so_does_one_that_is_launched_both_ways_and_no_later_replay_is_blamed():
    safeops.enable(**NO_REMEDY)
    lookup = Lookup()
    lookup(1).cpu()
    launch_through_the_driver(lookup, 99)
    with pytest.raises(safeops.BadIndexError, match="id 99"):
        lookup.rows.cpu()
    lookup(1).cpu()


def test_a_sync_point_does_not_wait_for_the_stream_on_account_of_a_graph_that_is_replayed(gpu):
    safeops.enable(**NO_REMEDY)
    lookup = Lookup()
    lookup(1).cpu()
    gpu.queue_other_work()
    safeops.check()
    assert gpu.has_work()


def test_in_defer_it_waits_for_a_sync_point():
    safeops.enable(mode="defer", **NO_REMEDY)
    lookup = Lookup()
    lookup(3).cpu()
    lookup(1)
    with pytest.raises(safeops.BadIndexError, match="id 3"):
        safeops.check()
    safeops.check()


def test_in_raise_a_step_is_a_sync_point_for_it():
    safeops.enable(**NO_REMEDY)
    lookup = Lookup()
    optimizer, before = torch.optim.SGD([lookup.table], 1), lookup.table.detach().cpu()
    lookup(3)
    lookup.table.grad = lookup.gradient
    with pytest.raises(safeops.BadIndexError):
        optimizer.step()
    assert torch.equal(lookup.table.cpu(), before)


def test_a_fault_that_came_before_the_replay_wins_although_the_capture_is_older():
    safeops.enable(mode="defer", **NO_REMEDY)
    lookup = Lookup()
    lookup.table.take(at("npu", 99))
    lookup(3)
    with pytest.raises(safeops.BadIndexError, match="index 99"):
        safeops.check()


def test_a_replays_fault_belongs_to_whoever_replayed_it():
    safeops.enable(**NO_REMEDY)
    lookup, answers = Lookup(), []
    bad = lookup(3)
    thread = threading.Thread(target=lambda: answers.append(lookup(2).cpu()))
    thread.start()
    thread.join()
    assert len(answers) == 1
    with pytest.raises(safeops.BadIndexError):
        bad.cpu()


def test_its_stand_ins_never_go_unreported_once_safeops_is_off():
    with safeops.guard(report="/dev/null", **NO_REMEDY):
        lookup = Lookup()
    safeops.disable()
    with pytest.raises(safeops.BadIndexError):
        lookup(3).cpu()


@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
def test_skip_drops_the_step_of_a_graphed_layer_and_raises_outside_a_step():
    class Model(torch.nn.Linear):
        def forward(self, value):
            return super().forward(lookup(value).detach())

    safeops.enable(mode="skip", **NO_REMEDY)
    lookup, model = Lookup(), Model(2, 1).to("npu")
    optimizer, biases = torch.optim.SGD(model.parameters(), 1), []
    for value in (1, 3, 1):
        optimizer.zero_grad()
        model(value).sum().backward()
        optimizer.step()
        biases.append(model.bias.item())
    assert biases[0] == biases[1] != biases[2] and skips() == 1
    with pytest.raises(safeops.BadIndexError):
        lookup(3).cpu()


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda x: torch.multinomial(x, 1), r"multinomial: value NaN at input\[1\]"),
        (lambda x: F.binary_cross_entropy(x, x.round().nan_to_num()), r"binary_cross_entropy: value NaN at input\[1\]"),
        (lambda x: safeops.safe_loss(lambda scores: scores.sum())(x), r"safe_loss: value NaN at scores\[1\]"),
    ],
)
def test_rules_that_python_works_out_are_captured_too(work, message):
    safeops.enable(**NO_REMEDY)
    values = torch.full([2], 0.5, device="npu")
    graph, result = capture(lambda: work(values))
    graph.replay()
    result.cpu()
    values[1] = float("nan")
    graph.replay()
    with pytest.raises(safeops.BadValueError, match=message):
        result.cpu()


@pytest.mark.parametrize(
    ("during", "said"),
    [({"native": "off"}, "captured unchecked"), ({"mode": "off"}, "while it was off"), ({"disable": "compiled"}, None)],
)
def test_a_graph_without_checks_is_said_once_unless_that_was_asked_for(caplog, during, said):
    safeops.enable(**during)
    lookup = Lookup()
    with safeops.guard(mode="raise") if said else contextlib.nullcontext():
        lookup(1), lookup(2)
    assert [said in message for message in caplog.messages if "graph" in message] == [True] * bool(said)
    with pytest.raises(RuntimeError, match="507018"):
        lookup(3).cpu()


def test_a_replay_s_refused_write_changes_nothing():
    safeops.enable(**NO_REMEDY)
    cache, ids, new = torch.zeros(4, device="npu"), at("npu", 1), torch.ones(2, device="npu")
    graph, _ = capture(lambda: cache.index_copy_(0, ids, new))
    graph.replay()
    ids.copy_(at("cpu", 99))
    new.fill_(7)
    graph.replay()
    with pytest.raises(safeops.BadIndexError, match="99"):
        cache.cpu()
    assert cache.tolist() == [1, 1, 0, 0]
