"""Norm layers inside compiled code forget a bad batch, as they do in eager code."""

import pytest
import torch
from torch import nn

import safeops
from tests.backends.torch.compiled.models import graphs_and_breaks
from tests.backends.torch.skip.training import Net, assert_same, batch, state_of


def forward(model, ids, noise, labels):
    return model(ids, noise).sum()


@pytest.mark.parametrize("mode", ["async", "defer", "raise"])
def test_a_fault_that_waited_puts_the_statistics_back_and_a_clean_step_does_not_wait(request, simulate, mode):
    safeops.enable(mode=mode, disable="ascend-index-put")
    simulator, compiled = simulate(), torch.compile(forward, fullgraph=True)
    waits = mode != "raise" or request.config.getoption("native")
    for model in (Net().to("npu"), Net(1).to("npu")):  # the second reuses the graph of the first
        compiled(model, *batch(0, device="npu"))
        safeops.check()
        good, bad, syncs = batch(1, device="npu"), batch(2, "id", "npu"), simulator.syncs
        compiled(model, *good)
        assert simulator.syncs - syncs == (not waits)
        safeops.check()
        before = state_of(model)
        assert before[0]["norm.num_batches_tracked"] == 2
        with pytest.raises(safeops.BadIndexError):
            compiled(model, *bad)
            compiled(model, *good)
            model(*good[:2])
            assert waits
            safeops.check()
        assert_same(state_of(model), before)
    assert graphs_and_breaks() == (1, 0)


def test_a_fault_of_eager_code_is_undone_in_the_compiled_norms_that_follow():
    safeops.enable(mode="defer")
    table, norms = nn.Embedding(10, 4), nn.Sequential(nn.InstanceNorm1d(2, track_running_stats=True), nn.BatchNorm1d(2))
    before, loaded = state_of(norms), nn.BatchNorm1d(2)
    loaded.running_mean += 5
    torch.compile(norms, backend="aot_eager")(table(torch.tensor([[0, 10], [1, 2]])))
    assert norms[0].running_mean.any()
    norms[1].load_state_dict(loaded.state_dict())
    with pytest.raises(safeops.BadIndexError):
        safeops.check()
    assert_same(state_of(norms[1]), state_of(loaded))
    assert_same(norms[0].running_mean, before[0]["0.running_mean"])


@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_fault_that_raises_at_a_read_inside_the_graph_is_undone(simulate, calls_before):
    def reading(model, ids, noise, labels):
        return model(ids, noise).sum().cpu()

    safeops.enable(mode="async")
    model, bad = Net().to("npu"), batch(0, "id", "npu")
    before, compiled = state_of(model), torch.compile(reading, backend="eager", fullgraph=True)
    compiled(Net().to("npu"), *batch(0, device="npu"))
    with pytest.raises(safeops.BadIndexError):
        for _ in range(calls_before):
            forward(model, *bad)
        compiled(model, *bad)
    assert_same(state_of(model), before)


def test_a_model_in_eval_mode_is_not_copied(monkeypatch):
    copied = []
    monkeypatch.setattr("safeops._backends.torch.training.statistics._copy", copied.append)
    safeops.enable(mode="async")
    model, compiled = Net(), torch.compile(forward, backend="eager")
    for training in (False, True):
        compiled(model.train(training), *batch(0))
        assert list(map(len, copied)) == [3] * training
