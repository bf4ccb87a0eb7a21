"""The ops whose input is more than an index, and the word that compiled code runs unchecked."""

import re

import mindspore as ms
import numpy as np
import pytest
from mindspore import ops

import safeops
from tests.backends.mindspore.calls import floats, ints, table


def image(size):
    return floats(np.arange(2 * size * size).reshape(2, 1, size, size))


# op: (a function of a number that is valid at 1, the words for 3)
CASES = {
    "multinomial": (lambda i: ops.multinomial(floats([[0, 2 - i]]), 1), "-1.0 at input[0, 1] is not finite and >= 0"),
    "bernoulli": (lambda i: ops.bernoulli(floats([0, 0]), floats([0, i])), "3.0 at p[1] is outside [0, 1]"),
    "poisson": (lambda i: ops.random_poisson(ints([1]), floats([0, 1 - i])), "-2.0 at rate[1]"),
    "masked_scatter": (
        lambda i: ops.operations.array_ops.MaskedScatter()(floats([1, 2, 3]), ints([0, 1, 2]) < i, floats([7, 8])),
        "the mask selects 3 elements, but the source holds 2",
    ),
    "max_unpool": (
        lambda i: ops.max_unpool2d(image(1), ints([3, i + 1]).reshape(2, 1, 1, 1), 2),
        "index 4 at indices[1, 0, 0, 0] is outside [0, 4)",
    ),
    "multi_margin_loss": (
        lambda i: ops.multi_margin_loss(table(), ints([0, i, 2]).astype(ms.int64)),
        "label 3 at target[1] is outside [0, 3)",
    ),
    "ctc_loss": (
        lambda i: ops.ctc_loss(floats(np.zeros((3, 1, 3))), ints([[i, 9]]), ints([3]), ints([1]))[0],
        "label 3 at targets[0, 0] is outside [0, 3)",
    ),
    "roi_align": (lambda i: ops.ROIAlign(1, 1, 1.0)(image(3), floats([[i, 0, 0, 1, 1]])), "3.0 at rois[0, 0]"),
    "segment_reduce": (lambda i: ops.operations.array_ops.SegmentSum()(table(), ints([0, i, 2])), "at segment_ids[2]"),
    "sparse_coo_tensor": (
        lambda i: ms.COOTensor(ints([[0, i]]), floats([1]), (2, 3)).values,
        "index 3 at indices[0, 1] is outside [0, 3)",
    ),
    "sparse_compressed_tensor": (
        lambda i: ms.CSRTensor(ints([0, 1]), ints([i]), floats([1]), (1, 3)).values,
        "index 3 at indices[0] is outside [0, 3)",
    ),
}


@pytest.mark.parametrize("op", CASES)
def test_bad_input_is_named_and_valid_input_is_unchanged(op):
    function, said = CASES[op]
    expected = function(1).asnumpy()
    safeops.enable()
    with pytest.raises(safeops.BadInputError, match=re.escape(said)) as caught:
        function(3)
    assert caught.value.op == op
    np.testing.assert_array_equal(function(1).asnumpy(), expected)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_unpooling_takes_the_last_place_of_a_plane_and_no_more(dims):
    unpool, shape = getattr(ops, f"max_unpool{dims}d"), (1, 1, *[2] * dims)

    def call(place):
        return unpool(floats(np.ones(shape)), ints(np.full(shape, place)), 3, 2)

    safeops.enable()
    assert call(5**dims - 1).asnumpy().flat[-1] == 1
    with pytest.raises(safeops.BadIndexError, match="max_unpool"):
        call(5**dims)
