"""What a loop, and whoever started it, learn of dropped steps."""

import gc

import pytest
import torch

import safeops
from safeops._core.runtime.state import state
from tests.backends.torch.skip.training import Net, adam, batch, step
from tests.process import run_script


def answers(faults):
    model = Net()
    optimizer = adam(model)
    for fault in faults:
        step(model, optimizer, batch(0, fault))
        yield safeops.step_was_dropped()


def test_a_loop_can_ask_whether_its_step_was_dropped():
    safeops.enable(mode="skip")
    assert not safeops.step_was_dropped()
    assert list(answers([None, "id", None, "nan"])) == [False, True, False, True]
    safeops.enable()
    assert list(answers([None])) == [False]


@pytest.mark.parametrize(("share", "fails"), [(None, False), ("25%", False), (0.24, True), ("5 %", True), (0, True)])
def test_a_run_may_drop_its_share_of_steps_and_no_more(share, fails):
    safeops.enable(mode="skip", max_skipped=share)
    assert sum(answers(["id", None, None, None])) == 1
    assert (state.decisions.complaint() is not None) == fails


@pytest.mark.portable  # steps are counted in Python on either path
def test_a_run_that_dropped_most_of_its_steps_fails(tmp_path):
    source = """
        import safeops.auto, torch
        table = torch.nn.Embedding(3, 2)
        optimizer = torch.optim.SGD(table.parameters(), lr=1)
        for row in (3, 1, 3):
            table(torch.tensor([row])).sum().backward()
            optimizer.step()
        print("finished")
    """
    done = run_script(tmp_path, source, cold=True, SAFEOPS_MODE="skip")
    assert (done.returncode, done.stdout) == (1, "finished\n")
    assert "2 of 3 steps were dropped, and SAFEOPS_MAX_SKIPPED allows 50%" in done.stderr


def test_a_new_model_does_not_take_over_the_bad_steps_of_one_that_had_its_address():
    safeops.enable(mode="skip", max_skips=2, max_skipped=1)
    addresses = []
    for _ in range(50):
        table = torch.nn.Embedding(5, 2)
        optimizer = torch.optim.SGD(table.parameters(), 0.1)
        table(torch.tensor([9])).sum().backward()
        optimizer.step()
        assert safeops.step_was_dropped()
        addresses.append(id(table.weight))
        gc.collect()
    assert len(set(addresses)) < len(addresses)
