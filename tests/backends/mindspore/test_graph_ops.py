"""The ops inside a graph, with no edit to the model."""

import logging

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import safeops
from tests.backends.mindspore import spellings
from tests.backends.mindspore.calls import floats, ints, table

GOOD, BAD = [0, 2, 1], [0, 70000, 1]
pytestmark = pytest.mark.usefixtures("graph_mode", "in_empty_folder")


def raw(value):
    if isinstance(value, (tuple, list)):
        return [raw(item) for item in value]
    return value.dtype, value.shape, value.asnumpy().tobytes()


class WithGradient(nn.Cell):
    def __init__(self, cell):
        super().__init__()
        self.cell, self.both = cell, ops.value_and_grad(cell)

    def construct(self, *inputs):
        return self.both(*inputs)


def test_every_spelling_gives_stocks_bytes_and_names_its_line(notices):
    def indices(bad=None):
        return ints([BAD if name == bad else GOOD for name in spellings.NAMES])

    graph = WithGradient(spellings.Spellings())
    expected = raw(graph(table(), indices()))
    safeops.enable()
    assert raw(graph(table(), indices())) == expected
    found, wanted = {}, {}
    for name in spellings.NAMES:
        with pytest.raises(safeops.BadIndexError) as caught:
            graph(table(), indices(bad=name))
        error = caught.value
        found[name] = error.op, error.value, error.valid[1], error.where.rpartition("/")[2]
        wanted[name] = getattr(spellings.Spellings, name).__doc__, 70000, 3, f"spellings.py:{spellings.line_of(name)}"
    assert found == wanted
    assert raw(graph(table(), indices())) == expected
    assert notices() == []
