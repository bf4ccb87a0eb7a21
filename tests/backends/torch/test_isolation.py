"""What has ended leaves nothing behind, and a guard never goes off without a word."""

import pickle

import pytest
import torch

import safeops
from safeops._ops import indexing
from tests.backends.torch.calls import CALLS
from tests.process import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")


def gradient_of_a_lookup():
    weight = torch.ones(3, device="npu", requires_grad=True)
    weight[torch.tensor([0, 2], device="npu")].sum().backward()
    return weight.grad.tolist()


def end_a_deferring_scope():
    with safeops.guard(mode="defer"):
        torch.ones(3, device="npu").take(torch.tensor([1], device="npu"))


def test_an_ended_scope_does_not_choose_a_later_gradients_remedy(simulate):
    simulate(faulting=["index_put"])
    end_a_deferring_scope()
    safeops.enable(fallback="index_put")
    assert gradient_of_a_lookup() == [1, 0, 1]
    assert [event.kind for event in safeops.events()] == ["fallback"]


def test_an_ended_scope_does_not_hide_a_later_gradient_from_debug_mode(simulate):
    simulate(faulting=["index_put"])
    safeops.enable()
    end_a_deferring_scope()
    safeops.enable(mode="debug", disable="ascend-index-put")
    with pytest.raises(safeops.DeviceFaultError, match="index_put: this op failed on valid input"):
        gradient_of_a_lookup()


def test_an_ended_scope_does_not_defer_a_later_hooks_fault(simulate):
    safeops.enable()
    end_a_deferring_scope()
    doubled = torch.ones(3, device="npu", requires_grad=True) * 2
    doubled.register_hook(lambda gradient: gradient.gather(0, torch.tensor([0, 1, 7], device="npu")))
    with pytest.raises(safeops.BadIndexError, match="index 7"):
        doubled.sum().backward()


@pytest.mark.parametrize("between", [safeops.enable, safeops.disable])
def test_an_ended_scope_adds_no_launch_to_a_later_backward_pass(simulate, between):
    def launches():
        loss = CALLS["gather"].run("npu", 1).sum()
        simulator.reset()
        loss.backward()
        return simulator._launches.copy()

    simulator = simulate()
    stock = launches()
    end_a_deferring_scope()
    between()
    with safeops.guard():
        assert launches() == stock


def test_a_bug_in_one_of_our_rules_is_said_once(monkeypatch, caplog):
    monkeypatch.setattr(indexing, "Rule", lambda *_: 1 / 0)
    safeops.enable()
    for _ in range(2):
        written = torch.zeros(3).masked_scatter(torch.tensor([True, False, False]), torch.ones(2))
    assert written.tolist() == [1, 0, 0]
    (said,) = caplog.messages
    assert "masked_scatter ran unchecked" in said and "ZeroDivisionError" in said


def test_a_malformed_call_is_not_taken_for_a_bug_of_ours(caplog):
    safeops.enable()
    with pytest.raises(IndexError, match="Dimension out of range"):
        torch.zeros(3).scatter(5, torch.tensor([0]), 1.0)
    assert caplog.messages == []


def test_layers_that_the_first_release_decorated_and_pickled_still_check():
    loss, layer = pickle.loads((ROOT / "tests/samples/decorated-layers.pickle").read_bytes())
    with pytest.raises(safeops.BadIndexError, match="safe_loss: label 3"):
        loss(torch.zeros(1, 3), torch.tensor([3]))
    with pytest.raises(safeops.BadIndexError, match="embedding: id 3"):
        layer(torch.tensor([3]))
