"""Mistakes modelled on public bug reports, and what the user reads for each."""

import math

import paddle
import paddle.nn.functional as F
import pytest
from paddle import to_tensor as T

import safeops
from tests.backends.paddle.calls import on_cpu


def refusal(function, stock_error):
    """safeops' error for a call that Paddle refuses too, with an error that the same `except` catches."""
    with pytest.raises(stock_error), safeops.guard(mode="off"):
        on_cpu(function)
    with pytest.raises(stock_error) as caught, safeops.guard():
        function()
    assert "test_cases.py:" in caught.value.where
    return caught.value


def test_an_id_equal_to_the_table_size(anywhere):
    error = refusal(lambda: paddle.nn.Embedding(20, 4)(T([[5, 11], [20, 1]])), ValueError)
    assert "embedding: id 20 at x[1, 0] is outside [0, 20) (1 of 4 ids)" in str(error)
    assert f"in Embedding, on {anywhere}" in str(error)
    assert "resize the embedding" in str(error)


def test_more_tokens_than_positions(anywhere):
    error = refusal(lambda: paddle.nn.Embedding(16, 4)(paddle.arange(19).unsqueeze(0)), ValueError)
    assert "id 16 at x[0, 16] is outside [0, 16) (3 of 19 ids, the largest 18)" in str(error)
    assert "longer than the table's 16 positions" in str(error)


def test_a_label_file_with_more_classes_than_the_head(anywhere):
    error = refusal(lambda: F.cross_entropy(paddle.zeros([3, 4]), T([0, 3, 9])), IndexError)
    assert "label 9 at label[2] is outside [0, 4) and is not the ignored -100" in str(error)


def test_a_diverged_logit(anywhere):
    error = refusal(lambda: F.binary_cross_entropy(F.sigmoid(T([0.5, math.nan, -1.0])), paddle.ones([3])), ValueError)
    assert "value NaN at input[1] is outside [0, 1]" in str(error)


@pytest.mark.parametrize("options", [{}, {"mode": "defer"}, {"fallback": "nonzero,masked_select"}], ids=str)
def test_selecting_by_a_mask_is_valid(anywhere, options):
    values = T([14, 6, 27, 33])
    with safeops.guard(**options):
        assert values[values > 10].tolist() == paddle.masked_select(values, values > 10).tolist() == [14, 27, 33]


def rates(steps):
    schedule = paddle.optimizer.lr.OneCycleLR(max_learning_rate=0.1, total_steps=10)
    return [(schedule.step(), schedule())[1] for _ in range(steps)]


def test_one_cycle_raises_at_the_first_step_that_paddle_refuses():
    complete = rates(10)
    with pytest.raises(ValueError, match="Tried to step 11 times"):
        rates(12)
    safeops.enable()
    assert rates(10) == complete
    with pytest.raises(ValueError, match="step 11 is past the end of a schedule of 10 steps") as caught:
        rates(12)
    assert isinstance(caught.value, safeops.ScheduleError)
    assert (caught.value.step, caught.value.length) == (11, 10)


def test_one_cycle_holds_its_last_planned_rate_and_not_the_rebound():
    planned = rates(10)
    assert planned[8:] == pytest.approx([1e-4, 0.00505], rel=1e-2)
    safeops.enable(schedule="hold")
    assert rates(12) == planned[:9] + [planned[8]] * 3
    assert [(event.kind, event.count) for event in safeops.events()] == [("hold", 2)]


def test_one_cycle_holds_after_resuming_from_a_checkpoint():
    safeops.enable(schedule="hold")
    first, resumed = (paddle.optimizer.lr.OneCycleLR(0.1, 10) for _ in range(2))
    first.step(15)
    resumed.set_state_dict(first.state_dict())
    resumed.step()
    assert (resumed.last_epoch, resumed()) == (16, pytest.approx(1e-4))
