"""`safeops.checked` inside `to_static`."""

import paddle
import pytest

import safeops
from safeops import checks
from tests.process import output_of, run_python

rule = safeops.checked(ids=checks.index("table", ignore=-1), starts=checks.offsets("table"))


@rule
def total(table, ids, starts=None, *, scale=2):
    return table.sum() * scale + ids.sum().astype("float32")


@rule
def branching(table, ids, starts=None):
    if table.sum() > 0:  # Paddle must still convert this
        table = table * 2
    return table.sum() + ids.sum().astype("float32")


def caller(table, ids):
    return total(table, ids + 0, starts=paddle.to_tensor([0, 4])) + 1


def calls_branching(table, ids):
    return branching(table, ids)


class Layer(paddle.nn.Layer):
    @rule
    def forward(self, table, ids, starts=None):
        return table.sum() + ids.sum().astype("float32")


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.layer = Layer()

    def forward(self, table, ids):
        return self.layer(table, ids)


CALLS = {
    "itself": lambda: total,
    "a caller": lambda: caller,
    "a layer": Layer,
    "a model": Model,
    "a branch": lambda: branching,
    "a called branch": lambda: calls_branching,
}


@pytest.mark.current
@pytest.mark.parametrize("full_graph", [True, False], ids=["from source", "from bytecode"])
@pytest.mark.parametrize("name", CALLS)
def test_the_checks_are_in_the_program(name, full_graph):
    table, good, bad = paddle.ones([4, 2]), paddle.to_tensor([3, -1]), paddle.to_tensor([0, 4])
    expected = CALLS[name]()(table, good).item()
    CALLS[name]()(table, bad)
    safeops.enable()
    compiled = paddle.jit.to_static(CALLS[name](), full_graph=full_graph)
    for _ in range(2):
        assert compiled(table, good).item() == expected
        with pytest.raises(safeops.BadIndexError, match=r"index 4 at ids\[1\] is outside \[0, 4\)"):
            compiled(table, bad).item()


def test_with_safeops_never_enabled_they_compile_as_before():
    source = f"""
import paddle
from {__name__} import CALLS
given = paddle.ones([4, 2]), paddle.to_tensor([9])
for make in CALLS.values():
    for full_graph in (True, False):
        assert paddle.jit.to_static(make(), full_graph=full_graph)(*given).item() == make()(*given).item()
"""
    output_of(run_python("-c", source))
