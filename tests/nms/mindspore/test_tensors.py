"""`safeops.ops` on MindSpore tensors."""

import mindspore
import numpy as np
import pytest
from mindspore import Tensor

from safeops import ops

# The areas overflow float16.
BOXES = [[0.0, 0, 1000, 1000], [8, 8, 1000, 1000], [0, 0, 1000, 1000]]
SCORES = [0.8, 0.9, 0.7]


@pytest.mark.parametrize("dtype", [mindspore.float16, mindspore.float32, mindspore.float64])
def test_tensors_give_an_index_tensor(dtype):
    boxes, scores = Tensor(BOXES, dtype), Tensor(SCORES, dtype)
    kept = ops.batched_nms(boxes, scores, Tensor([79, 79, 0]), 0.5)
    assert isinstance(kept, Tensor)
    assert (kept.dtype, kept.asnumpy().tolist()) == (mindspore.int64, [1, 2])
    assert ops.nms(boxes, scores, 0.5).asnumpy().tolist() == [1]


def test_no_boxes_give_an_empty_index_tensor():
    boxes, scores = Tensor.from_numpy(np.zeros((0, 4), "f4")), Tensor.from_numpy(np.zeros(0, "f4"))
    kept = ops.nms(boxes, scores, 0.5)
    assert (kept.dtype, kept.shape) == (mindspore.int64, (0,))
