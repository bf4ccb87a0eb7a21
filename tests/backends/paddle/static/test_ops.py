"""Each fragile op, in each kind of program: stock's bytes for valid input, and eager mode's error for bad input."""

import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import safeops
from tests.backends.paddle.static import ways
from tests.backends.paddle.static.ways import each_way, exactly, refusal

pytestmark = ways.rewritten

TABLE = np.arange(1, 13, dtype=np.float32).reshape(3, 4) / 13
GOOD = np.array([0, 2, 1])


def assigned(x, key, value):
    x = x * 1
    x[key] = value
    return x


def everything(x, i):
    """One program for all the spellings. Column `k` of `i` is the index of result `k`."""
    i = paddle.unstack(i, 1)
    results = []
    results.append(x[i[0]])
    results.append(x[i[1], i[1]])
    results.append(x[1:, i[2]])
    results.append(assigned(x, (i[3], i[3]), x[:, 0] * 2))
    results.append(paddle.index_put(x, (i[4], i[4]), x[:, 0]))
    results.append(x.index_select(i[5], 1))
    results.append(paddle.index_sample(x, i[6].unsqueeze(1)))
    results.append(paddle.index_add(x, i[7], 0, x * 2))
    results.append(paddle.gather(x, i[8], 1))
    results.append(x.gather(i[9].astype("int32")))
    results.append(paddle.gather_nd(x, paddle.stack([i[10] * 0, i[10]], 1)))
    results.append(paddle.take_along_axis(x, i[11].unsqueeze(1), 1))
    results.append(paddle.put_along_axis(x.detach(), i[12].unsqueeze(1), x[:, :1].detach(), 1))
    results.append(paddle.scatter(x, i[13], x * 2))
    results.append(paddle.scatter_nd_add(x, i[14].unsqueeze(1), x * 2))
    results.append(F.embedding(i[15], x.reshape([3, 4])))
    results.append(F.cross_entropy(x, i[16]))
    results.append(F.nll_loss(x, i[17]))
    results.append(F.one_hot(i[18], 3))
    results.append(paddle.take(x, i[19]))
    results.append(paddle.index_fill(x.detach(), i[20], 0, 5.0))
    results.append(F.binary_cross_entropy(x[:, 0] * i[21].astype("float32") / 2, x[:, 1].detach()))
    results.append(x[i[22][1]])
    results.append(assigned(x, (slice(None), i[23][1]), 7.0))
    return results


COUNT, SCALARS = 24, (22, 23)


def indices(bad=None):
    columns = np.tile(GOOD[:, None], COUNT)
    if bad is not None:
        columns[1, bad] = 70_000
    return columns


@pytest.fixture(scope="module")
def eager_errors():
    with safeops.guard():
        return [refusal(ways.eager(everything), TABLE, indices(k)) for k in range(COUNT) if k not in SCALARS]


@each_way
def test_every_spelling(way, eager_errors, tmp_path, caplog):
    run = way(everything, (TABLE, indices()), tmp_path)
    stock = exactly(run(TABLE, indices()))
    safeops.enable()
    with warnings.catch_warnings():
        warnings.simplefilter("error", safeops.SafeOpsWarning)
        assert exactly(run(TABLE, indices())) == stock
    assert not [message for message in caplog.messages if "safeops" in message]
    for k, expected in enumerate(eager_errors):
        error = refusal(run, TABLE, indices(k))
        assert (type(error), error.value) == (type(expected), pytest.approx(expected.value)), k
        if way in ways.TRACED:
            assert (str(error).splitlines()[0], error.where) == (str(expected).splitlines()[0], expected.where)
    for k, op in zip(SCALARS, ("index", "index_put")):
        error = refusal(run, TABLE, indices(k))
        assert (error.op, error.value, error.valid) == (op, 70_000, (-3, 3) if op == "index" else (-4, 4))
    assert exactly(run(TABLE, indices())) == stock


def test_unguarded_a_program_reads_past_the_end_of_a_row(tmp_path):
    """Column 4 of row 0 is the start of row 1, so this does no harm."""
    arrays = TABLE, np.array([[0, 4]])
    run = ways.source(lambda x, i: [paddle.index_put(x, (i[:, 0], i[:, 1]), paddle.ones([1]) * 9)], arrays, tmp_path)
    assert run(*arrays)[0][1, 0] == 9
    safeops.enable()
    refusal(run, *arrays, match=r"index 4 at indices\[1\]\[0\] is outside \[-4, 4\)")


def shaped_by_values(x, i):
    """No value can stand in for a bad one here, so the program ends before the op."""
    counts = paddle.unstack(i, 1)
    repeated = paddle.repeat_interleave(x, counts[0], 0)
    summed = paddle.geometric.segment_sum(x, counts[1])
    boxes = paddle.to_tensor([[0.0, 0, 1, 1]] * 3)
    pooled = paddle.vision.ops.roi_align(x.reshape([3, 1, 2, 2]), boxes, counts[2].astype("int32"), 1)
    return [repeated, summed, pooled, paddle.gather(x, counts[3])]


@each_way
def test_an_op_whose_values_decide_its_shape(way, tmp_path):
    good = np.array([[0, 0, 0, 0], [2, 1, 2, 1], [1, 1, 1, 2]])
    run = way(shaped_by_values, (TABLE, good), tmp_path)
    stock = exactly(run(TABLE, good))
    safeops.enable()
    for column, value in [(0, -1), (1, 2), (2, 1), (3, 3), (0, -2)]:
        bad = good.copy()
        bad[1, column] = value
        expected = refusal(ways.eager(shaped_by_values), TABLE, bad)
        assert str(refusal(run, TABLE, bad)).splitlines()[0] == str(expected).splitlines()[0]
        assert exactly(run(TABLE, good)) == stock


def branches(x, i):
    y = x * 2
    if i[0] > 0:
        y = paddle.gather(x, i)
    elif i[1] > 0:
        y = y + x[i]
    return [y]


def loop(x, i):
    y, step = x.detach(), paddle.zeros([], "int64")
    while step < 3:
        y = paddle.gather(y, i + step * i[0])
        step += 1
    return [y, x * 2]


@pytest.mark.parametrize("way", [ways.source, ways.dynamic, *ways.SAVED], ids=lambda way: way.__name__)
def test_branches_and_loops(way, tmp_path):
    other = np.array([1, 2, 0])
    (tmp_path / "loop").mkdir()
    run, looped = way(branches, (TABLE, GOOD), tmp_path), way(loop, (TABLE, GOOD), tmp_path / "loop")
    stock = exactly([*run(TABLE, GOOD), *run(TABLE, other), *looped(TABLE, GOOD)])
    safeops.enable()
    assert refusal(run, TABLE, np.array([1, 5, 0])).position == (1,)
    assert refusal(run, TABLE, np.array([0, 1, 6])).value == 6
    assert refusal(looped, TABLE, other).value == 3  # in the second round; the third has a 4 there
    assert exactly([*run(TABLE, GOOD), *run(TABLE, other), *looped(TABLE, GOOD)]) == stock


class Lookup(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x, i):
        context.save_for_backward(x, i)
        return paddle.gather(x, i)

    @staticmethod
    def backward(context, gradient):
        x, i = context.saved_tensor()
        return paddle.scatter(paddle.zeros_like(x), i, gradient, overwrite=False), None


def through_a_py_layer(x, i):
    return [Lookup.apply(x, i)]


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_a_py_layer(mode):
    run = ways.source(through_a_py_layer, None, None)
    stock = exactly(run(TABLE, GOOD))
    safeops.enable(mode=mode)
    refusal(lambda: (run(TABLE, np.array([0, 2**40, 1])), safeops.check()), match="gather: index 1099511627776")
    assert exactly(run(TABLE, GOOD)) == stock


def test_ops_that_a_compiler_will_break_down_are_checked_first():
    """As CINN does, where Paddle is built with it."""
    paddle.base.core._set_prim_all_enabled(True)
    try:
        run = ways.source(lambda x, i: [F.embedding(i, x)], None, None)
        stock = exactly(run(TABLE, GOOD))
        safeops.enable()
        refusal(run, TABLE, GOOD + 1, match="embedding: id 3")
        assert exactly(run(TABLE, GOOD)) == stock
    finally:
        paddle.base.core._set_prim_all_enabled(False)


def test_a_branch_of_a_program_with_its_own_backward_pass():
    def chosen(x, i):
        return [paddle.static.nn.cond(i[0] == 0, lambda: paddle.gather(x, i), lambda: x * 2)]

    run = ways.executor(chosen, (TABLE, GOOD), None)
    stock = exactly(run(TABLE, GOOD))
    safeops.enable()
    assert refusal(run, TABLE, np.array([0, 2**40, 1])).value == 2**40
    assert exactly(run(TABLE, GOOD)) == stock


def test_the_range_follows_a_size_that_varies():
    run = ways.dynamic(lambda x, i: [x[i]], (TABLE, GOOD), None)
    safeops.enable()
    assert run(np.tile(TABLE, (2, 1)), np.array([5, -6]))[0].shape == (2, 4)
    assert refusal(run, TABLE, np.array([0, 0, 0, 0, 5])).valid == (-3, 3)


@pytest.mark.parametrize("way", [ways.source, ways.dynamic], ids=lambda way: way.__name__)
@pytest.mark.parametrize("index", [0, -1])
def test_no_index_fits_an_empty_dimension(way, index):
    arrays = TABLE[:0], np.array([index])
    run = way(lambda x, i: [paddle.index_select(x.detach(), i), x * 2], arrays, None)
    safeops.enable()
    refusal(run, *arrays, match="This dimension is empty")
    assert run(TABLE[:0], GOOD[:0])[0].shape == (0, 4) if way is ways.dynamic else run(TABLE, GOOD)[0].shape == (3, 4)


def test_nms_warns_of_a_nan_and_runs():
    boxes = np.array([[0, 0, 1, 1], [0, np.nan, 2, 2]], np.float32)
    compiled = paddle.jit.to_static(ways.Holder(lambda given: paddle.vision.ops.nms(given, 0.5)), full_graph=True)
    safeops.enable()
    with pytest.warns(safeops.SafeOpsWarning, match=r"nms: value NaN at boxes\[1, 1\]"):
        assert compiled([paddle.to_tensor(boxes)]).tolist() == [0, 1]
