"""The ops that Paddle builds in Python, those that take counts or chances, and an index that follows None."""

import re

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import to_tensor as T
from paddle.vision import ops

import safeops
from tests.backends.paddle.calls import on_cpu, outcome, table


def pooled(pool):
    return lambda x, i: pool(paddle.stack([x, x])[None], T([[0.0, 0, 2, 2]]), T([i], "int32"), 1)


# name: (op, a function of a table and a number that is valid at 1, the words for 3)
CASES = {
    "take": ("take", lambda x, i: paddle.take(x, T([0, 3 * i])), "index 9 at index[1] is outside [-9, 9)"),
    "Tensor.take": ("take", lambda x, i: x.take(T([0, 3 * i])), "index 9 at index[1]"),
    "index_fill": ("index_fill", lambda x, i: x.index_fill(T([0, i]), 1, 7.0), "index 3 at index[1]"),
    "masked_scatter": (
        "masked_scatter",
        lambda x, i: paddle.masked_scatter(x, T([[True] * 3, [i > 1] * 3, [False] * 3]), T([7.0, 8, 9])),
        "the mask selects 6 elements, but the source holds 3",
    ),
    "multi_margin_loss": ("multi_margin_loss", lambda x, i: F.multi_margin_loss(x, T([0, i, 2])), "3 at label[1]"),
    "bernoulli": ("bernoulli", lambda x, i: paddle.bernoulli(T([0.0, i])), "3.0 at x[1] is outside [0, 1]"),
    "poisson": ("poisson", lambda x, i: paddle.poisson(T([0.0, 1 - i])), "-2.0 at x[1] is not a number >= 0"),
    "repeat_interleave": (
        "repeat_interleave",
        lambda x, i: paddle.repeat_interleave(x, T([1, 2 - i, 2]), 0),
        "count -1 at repeats[1]",
    ),
    "max_unpool": (
        "max_unpool",
        lambda x, i: F.max_unpool2d(x[:1, :1].reshape([1, 1, 1, 1]), T([[[[i + 1]]]], "int32"), 2),
        "index 4 at indices[0, 0, 0, 0] is outside [0, 4)",
    ),
    "segment_sum": ("segment_reduce", lambda x, i: paddle.geometric.segment_sum(x, T([0, i, 2])), "at segment_ids[2]"),
    "roi_align": ("roi_align", pooled(ops.roi_align), "count 3 at boxes_num[0] is outside [0, 2)"),
    "roi_pool": ("roi_pool", pooled(ops.roi_pool), "count 3 at boxes_num[0]"),
    "psroi_pool": ("ps_roi_pool", pooled(ops.psroi_pool), "count 3 at boxes_num[0]"),
}
if not hasattr(paddle, "masked_scatter"):
    del CASES["masked_scatter"]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_bad_input_is_named_and_valid_input_is_unchanged(anywhere, name, mode):
    op, function, said = CASES[name]
    expected = outcome(function, 1)
    with pytest.raises(safeops.BadInputError, match=re.escape(said)) as caught, safeops.guard(mode=mode):
        outcome(function, 3)
    assert caught.value.op == op
    with safeops.guard(mode=mode):
        assert outcome(function, 1) == expected


def test_a_fallback_for_take_runs_it_on_the_host(simulate):
    function = CASES["Tensor.take"][1]
    expected = on_cpu(outcome, function, 1)
    simulate(faulting=["index_select"])
    with pytest.raises(OSError, match="CustomDevice error"):
        outcome(function, 1)
    simulate(faulting=["index_select"])
    with safeops.guard(fallback="take"):
        assert outcome(function, 1) == expected
    assert [(event.kind, event.op) for event in safeops.events()] == [("fallback", "take")]


def test_the_modes_of_take_that_bring_an_index_into_range_stay_valid():
    with safeops.guard():
        assert [table().take(T([10]), mode).item() for mode in ("wrap", "clip")] == [0.5, 2.25]


def test_sparse_tensors_are_checked_when_they_are_made():
    def make():
        sparse = paddle.sparse
        assert sparse.sparse_coo_tensor([[0, 2]], [1.0, 2.0], [3]).to_dense().tolist() == [1, 0, 2]
        assert sparse.sparse_csr_tensor([0, 1, 0, 1], [0, 1], [1.0, 2.0], [2, 1, 2]).shape == [2, 1, 2]
        with pytest.raises(safeops.BadIndexError, match=r"index -1 at indices\[0\]\[1\]"):
            sparse.sparse_coo_tensor([[0, -1]], [1.0, 2.0], [3])
        with pytest.raises(safeops.BadIndexError, match="crows ends at 1, but there are 2 values"):
            sparse.sparse_csr_tensor(T([0, 1]), T([0, 1]), T([1.0, 2.0]), [1, 2])

    safeops.enable()
    on_cpu(make)


PICK, ALL = np.array([0, 2]), slice(None)
NEW_AXES = [(None, PICK), (None, ..., PICK), (ALL, None, PICK), (PICK, None, PICK), (None, 1, PICK), (None, PICK > 0)]


@pytest.mark.parametrize("key", NEW_AXES, ids=repr)
def test_an_index_after_none_reads_writes_and_differentiates_as_in_numpy(key):
    shape = (2 if key[-1].dtype == bool else 3, 3, 3)
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    values, written, chosen = -array[key] - 1, array.copy(), np.zeros_like(array)
    written[key], chosen[key] = values, 1

    def run():
        leaf, ours = T(array, stop_gradient=False), tuple(T(i) if isinstance(i, np.ndarray) else i for i in key)
        np.testing.assert_array_equal(leaf[ours].numpy(), array[key], strict=True)
        x = leaf * 1
        x[ours] = T(values)
        np.testing.assert_array_equal(x.numpy(), written)
        x.sum().backward()
        np.testing.assert_array_equal(leaf.grad.numpy(), 1 - chosen)

    with pytest.warns(safeops.SafeOpsWarning, match="follows None"), safeops.guard():
        on_cpu(run)


def test_a_write_after_none_stays_inside_its_tensor():
    def run():
        memory = paddle.zeros([12])
        x = memory[:3]
        x[None, T([2])] = 7.0
        assert x.tolist() == [0, 0, 7] and not any(memory.tolist()[3:])
        with pytest.raises(safeops.BadIndexError, match=r"index 3 at indices\[1\]\[0\]"):
            x[None, T([3])] = 7.0
        with safeops.guard(disable="index"):  # Paddle by itself selects along the new axis
            assert paddle.ones([1, 3])[None, T([0, 0])].shape != [1, 2, 3]

    with pytest.warns(safeops.SafeOpsWarning, match="follows None"), safeops.guard():
        on_cpu(run)
