"""What goes into a program, and what happens if that fails."""

import collections

import numpy as np
import paddle
import pytest

import safeops
from safeops._backends.paddle.static import ir, lowering, rewriting
from tests.backends.paddle.static import test_ops, ways
from tests.backends.paddle.static.test_ops import GOOD, TABLE
from tests.backends.paddle.static.ways import exactly, refusal

pytestmark = ways.rewritten
_NO_KERNELS = ("full", "full_int_array", "combine")


def added_ops(function, device="cpu"):
    """Those that launch a kernel, for a function of a table and of indices of 3 by 24."""
    program = paddle.static.Program()
    with ways.static_mode(), paddle.static.program_guard(program), safeops.guard(mode="off"):
        function(paddle.static.data("x", [3, 4]), paddle.static.data("i", [3, test_ops.COUNT], "int64"))
    safeops.enable()
    rewriter = rewriting.Rewriter(program, rewriting.ProgramVariant((), device, False, False), paddle.CPUPlace())
    own = {op.id() for op in ir.walk(rewriter.program.global_block())}
    rewriter.run()
    added = [op for op in ir.walk(rewriter.program.global_block()) if op.id() not in own]
    return rewriter.program, [op for op in added if ir.kernel(op) not in _NO_KERNELS]


def kernels(function):
    _program, ops = added_ops(function)
    return collections.Counter(map(ir.kernel, ops))


def test_an_index_costs_one_kernel_and_the_program_five_more():
    found = kernels(lambda x, i: [paddle.gather(x, each) for each in paddle.unstack(i, 1)])
    assert found == {"clip": 24, "concat": 2, "not_equal": 1, "any": 1, "cast": 1}


def test_an_index_that_ops_share_is_checked_once():
    def shared(x, i):
        rows = i[:, 0]
        return [paddle.gather(x * k, rows) for k in range(5)]

    assert kernels(shared)["clip"] == 1


@pytest.mark.parametrize(
    ("make", "is_checked"),
    [
        (lambda x, i: paddle.arange(3), False),
        (lambda x, i: paddle.arange(4), True),
        (lambda x, i: paddle.arange(3) - 1, False),
        (lambda x, i: paddle.arange(3) + 1, True),
        (lambda x, i: paddle.arange(2).unsqueeze(0).tile([2, 1]).flatten() + paddle.arange(2).tile([2]), False),
        (lambda x, i: x.argmax(0), False),
        (lambda x, i: x.argmax(1), True),
        (lambda x, i: x[:, 0].topk(2)[1], False),
        (lambda x, i: i[0].clip(0, 2), False),
        (lambda x, i: i[0].clip(0, 3), True),
        (lambda x, i: (i[0] > 0).astype("int64"), False),
        (lambda x, i: paddle.to_tensor([0, 2]), False),
        (lambda x, i: paddle.to_tensor([0, 3]), True),
        (lambda x, i: paddle.assign(i[:, 0], paddle.arange(3)), True),
    ],
)
def test_an_index_that_is_in_range_by_construction_is_not_checked(make, is_checked):
    assert bool(kernels(lambda x, i: paddle.gather(x, make(x, i)))) == is_checked


def test_an_accelerators_argmax_is_checked():
    assert added_ops(lambda x, i: paddle.gather(x, x.argmax(0)), "cuda:0")[1]


def test_on_ascend_int64_values_are_only_moved_or_cast():
    _program, ops = added_ops(test_ops.everything, "npu:0")
    on_int64 = {ir.kernel(op) for op in ops if ir.unpacked(op.operand_source(0))[0].dtype == paddle.int64}
    assert on_int64 == {"cast", "concat", "flatten", "shape64", "slice"}


def test_ascends_ranges_and_ops_on_the_cpu(monkeypatch):
    """Only the name of the device is made up. A value that int32 would wrap to a valid one is still found."""
    monkeypatch.setattr(rewriting.tensors, "place_name", lambda place: "npu:0")
    run = ways.source(lambda x, i: [x[i], x[i[1]]], (TABLE, GOOD), None)
    stock = exactly(run(TABLE, GOOD))
    safeops.enable()
    assert exactly(run(TABLE, GOOD)) == stock
    for value in (-1, 2**32 + 1, -(2**63)):
        error = refusal(run, TABLE, np.array([value, 0, 0]))
        assert (error.value, error.valid, error.device) == (value, (0, 3), "npu:0")


def _fails_to_build(self):
    raise TypeError("no such op")


def _fails_to_run(self, finish=lowering.ProgramLowering.finish):
    finish(self)
    failing = eval(compile("lambda x: x.reshape(x[:1] * 0 + 7)", lowering.__file__, "eval"))
    self.outputs[-1] = failing(self.outputs[-1])


@pytest.mark.parametrize(
    ("way", "broken"),
    [
        *((way, broken) for way in (ways.source, ways.executor) for broken in (_fails_to_build, _fails_to_run)),
        (ways.predictor, _fails_to_build),  # it chooses its kernels as it is made
    ],
)
def test_a_program_that_fails_with_our_checks_runs_without_them(way, broken, monkeypatch, caplog, tmp_path):
    run = way(lambda x, i: [paddle.gather(x, i)], (TABLE, GOOD), tmp_path)
    stock = exactly(run(TABLE, GOOD))
    monkeypatch.setattr(lowering.ProgramLowering, "finish", broken)
    safeops.enable()
    assert [exactly(run(TABLE, GOOD)) for _ in range(2)] == [stock, stock]
    (notice,) = [message for message in caplog.messages if "runs without checks" in message]
    assert ("no such op" if broken is _fails_to_build else "ValueError") in notice


def test_an_op_whose_axis_is_a_tensor_is_named_in_the_log_and_the_others_are_checked(caplog):
    run = ways.source(lambda x, i: [paddle.gather(x, i, i[0]), x[i + 1]], (TABLE, GOOD), None)
    safeops.enable()
    refusal(run, TABLE, GOOD, match="index: index 3")
    assert sum("gather in a static program runs without checks" in message for message in caplog.messages) == 1
