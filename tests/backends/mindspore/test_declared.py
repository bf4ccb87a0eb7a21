"""`safeops.checked` inside MindSpore's graphs."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import safeops
from safeops import checks

rule = safeops.checked(ids=checks.index("table", ignore=-1), starts=checks.offsets("table"))


@rule
def total(table, ids, starts=None, scale=2):
    return table.sum() * scale + ids.sum()


@safeops.safe_loss
@rule
def loss(table, ids, starts=None):
    return table.sum() + ids.sum()


def caller(table, ids):
    return total(table, ids + 0, starts=ms.Tensor([0, 4])) + 1


def calls_loss(table, ids):
    return loss(table, ids)


class Layer(nn.Cell):
    @rule
    def construct(self, table, ids, starts=None):
        return table.sum() + ids.sum()


class Model(nn.Cell):
    def __init__(self):
        super().__init__()
        self.layer = Layer()

    def construct(self, table, ids):
        return self.layer(table, ids)


def in_model():
    model = Model()

    def run(table, ids):
        return model(table, ids)

    return run


CALLS = {"itself": lambda: total, "a caller": lambda: caller, "a loss": lambda: calls_loss, "a model": in_model}


@pytest.mark.parametrize("name", CALLS)
def test_the_checks_are_in_the_graph(name):
    table, good, bad = ms.Tensor(np.ones((4, 2), np.float32)), ms.Tensor([3, -1]), ms.Tensor([0, 4])
    expected = CALLS[name]()(table, good).asnumpy()
    safeops.enable()
    compiled = ms.jit(CALLS[name]())
    assert compiled(table, good).asnumpy() == expected
    with pytest.raises(safeops.BadIndexError, match=r"index 4 at ids\[1\] is outside \[0, 4\)"):
        compiled(table, bad).asnumpy()


@safeops.checked(ids=checks.index("table"))
def cleared(table, ids):
    table[ids] = 0
    return table


def test_one_that_writes_is_left_to_the_built_in_guards_and_that_is_said(caplog):
    safeops.enable()
    with pytest.raises(safeops.BadIndexError, match=r"^index_put"):
        ms.jit(cleared)(ms.Tensor(np.ones((4, 2), np.float32)), ms.Tensor([4])).asnumpy()
    assert caplog.text.count("the checks declared on cleared are not made") == 1
