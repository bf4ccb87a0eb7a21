"""The programs of Paddle 2, in which only inputs are checked."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import safeops
from tests.backends.paddle.static import ways
from tests.backends.paddle.static.test_ops import GOOD, TABLE
from tests.backends.paddle.static.ways import exactly, refusal

pytestmark = pytest.mark.skipif(not ways.IS_OLD, reason="Paddle 3 rewrites its programs")

CALLS = [
    lambda x, i: x.index_select(i, 1),
    lambda x, i: paddle.index_sample(x, i.unsqueeze(1)),
    lambda x, i: paddle.gather(x, i, 1),
    lambda x, i: paddle.gather_nd(x, i.unsqueeze(1)),
    lambda x, i: paddle.scatter(x, i, x * 2),
    lambda x, i: paddle.scatter_nd_add(x, i.unsqueeze(1), x * 2),
    lambda x, i: paddle.index_add(x, i, 0, x * 2),
    lambda x, i: F.embedding(i, x),
    lambda x, i: F.cross_entropy(x, i),
    lambda x, i: F.nll_loss(x, i),
    lambda x, i: F.one_hot(i, 3),
]


def everything(x, *indices):
    return [call(x, i) for call, i in zip(CALLS, indices)]


@pytest.mark.parametrize("way", [ways.source, ways.executor], ids=lambda way: way.__name__)
def test_an_index_that_comes_straight_from_an_input_is_checked(way, caplog):
    good = [TABLE, *(GOOD.copy() for _ in CALLS)]
    run = way(everything, good, None)
    stock = exactly(run(*good))
    safeops.enable()
    for position in range(1, len(good)):
        bad = [*good[:position], np.array([0, 70_000, 1]), *good[position + 1 :]]
        error, expected = refusal(run, *bad), refusal(ways.eager(everything), *bad)
        assert (error.op, error.value, error.valid) == (expected.op, 70_000, expected.valid)
    assert exactly(run(*good)) == stock
    assert not [message for message in caplog.messages if "runs without" in message]


def test_the_log_says_once_what_is_not_checked(tmp_path, caplog):
    def function(x, i):
        return [paddle.gather(x, i), paddle.index_select(x, i * 1)]

    safeops.enable()
    for way in 2 * (ways.source, *ways.SAVED):
        way(function, (TABLE, GOOD), tmp_path)(TABLE, GOOD)
    said = [message.partition(" runs without")[0] for message in caplog.messages if "runs without" in message]
    unchecked = ("index_select in a static program", "a model from jit.load", "a predictor")
    assert said == [f"safeops: {what}" for what in unchecked]
