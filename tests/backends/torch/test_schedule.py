import pytest
import torch

import safeops


def rates(steps):
    """The rate in force after each step of a schedule planned for 10."""
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=10)
    seen = []
    for _ in range(steps):
        optimizer.step()
        schedule.step()
        seen.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]))
    assert schedule.state_dict()["last_epoch"] == steps
    return seen


def test_a_complete_run_is_unchanged():
    expected = rates(10)
    safeops.enable()
    assert (rates(10), safeops.events()) == (expected, [])


def test_a_step_past_the_end_names_the_step_and_the_length():
    with pytest.raises(ValueError, match="Tried to step"):
        rates(12)
    safeops.enable()
    with pytest.raises(safeops.ScheduleError, match=r"step 11 .* 10 steps") as caught:
        rates(12)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("by", ["setting", "patch"])
def test_hold_keeps_the_last_planned_rate_and_not_the_rebound(tmp_path, by):
    planned = rates(9)
    patch = tmp_path / "long-run.toml"
    patch.write_text('summary = "x"\nframework = "torch"\nops = ["schedule"]\ndevices = ["cpu"]\nremedy = "hold"')
    safeops.enable(**({"schedule": "hold"} if by == "setting" else {"patches": patch}))
    assert rates(12) == planned + planned[-1:] * 3
    assert planned[-1][0] == pytest.approx(4e-7)
    assert [(event.kind, event.op, event.count) for event in safeops.events()] == [("hold", "schedule", 2)]
