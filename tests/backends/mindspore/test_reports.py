"""Causes met in public bug reports."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import safeops
from tests.backends.mindspore.calls import floats, ints


@pytest.fixture(autouse=True)
def enabled():
    safeops.enable()


def facts(caught):
    error = caught.value
    return error.argument, error.value, error.position, error.count, error.valid


def descend(steps):
    weight = ms.Parameter(floats([10]), name="weight")
    optimizer = nn.SGD([weight], learning_rate=[0.4, 0.2, 0.1])
    for _ in range(steps):
        optimizer((floats([1]),))
    return weight.asnumpy().item()


def test_five_steps_on_three_rates_fail_at_the_fourth():
    descend(3)
    with pytest.raises(safeops.ScheduleError, match=r"SGD\.learning_rate: step 3 .* of 3 steps") as caught:
        descend(5)
    assert (caught.value.step, caught.value.length) == (3, 3)


def test_five_steps_on_three_rates_can_hold_the_last():
    safeops.enable(schedule="hold")
    assert descend(5) == pytest.approx(9.1)


def test_the_mean_of_integers_is_left_alone():
    assert ms.Tensor([1, 2, 6], ms.int64).mean().asnumpy() == 3


def test_an_id_equal_to_the_table_size():
    with pytest.raises(safeops.BadIndexError, match="resize the embedding") as caught:
        nn.Embedding(20, 2)(ints([[5, 11], [20, 1]]))
    assert facts(caught) == ("ids", 20, (1, 0), 1, (0, 20))


def test_a_label_equal_to_the_class_count():
    with pytest.raises(safeops.BadIndexError, match="not the ignored -100") as caught:
        nn.CrossEntropyLoss()(floats(np.zeros((3, 4))), ints([0, 4, 2]))
    assert facts(caught) == ("target", 4, (1,), 1, (0, 4))


def test_the_same_label_in_a_sparse_softmax_loss():
    with pytest.raises(safeops.BadIndexError) as caught:
        nn.SoftmaxCrossEntropyWithLogits(sparse=True)(floats(np.zeros((3, 4))), ints([0, 4, 2]))
    assert facts(caught) == ("labels", 4, (1,), 1, (0, 4))


def test_logits_given_to_bce():
    with pytest.raises(safeops.BadValueError, match="sigmoid") as caught:
        nn.BCELoss()(floats([0.25, -1.5, 2.0]), floats([1, 1, 1]))
    assert facts(caught) == ("logits", -1.5, (1,), 2, (0, 1))
