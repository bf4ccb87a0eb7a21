"""`safeops.ops` on Paddle tensors."""

import paddle
import pytest

from safeops import ops

# The areas overflow float16.
BOXES = [[0.0, 0, 1000, 1000], [8, 8, 1000, 1000], [0, 0, 1000, 1000]]
SCORES = [0.8, 0.9, 0.7]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_tensors_give_an_index_tensor(dtype):
    boxes, scores = (paddle.to_tensor(each, stop_gradient=False).astype(dtype) for each in (BOXES, SCORES))
    kept = ops.batched_nms(boxes, scores, paddle.to_tensor([79, 79, 0]), 0.5)
    assert isinstance(kept, paddle.Tensor)
    assert (kept.dtype, str(kept.place), kept.tolist()) == (paddle.int64, str(boxes.place), [1, 2])
    assert ops.nms(boxes, scores, 0.5).tolist() == [1]


def test_no_boxes_give_an_empty_index_tensor():
    kept = ops.nms(paddle.zeros([0, 4]), paddle.zeros([0]), 0.5)
    assert (kept.dtype, list(kept.shape)) == (paddle.int64, [0])
