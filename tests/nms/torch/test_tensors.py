"""`safeops.ops` on torch tensors."""

import pytest
import torch

import safeops
from safeops import ops

# As a detector gives them: box, score and class in one tensor. The areas overflow float16.
ROWS = [[0, 0, 1000, 1000, 0.8, 79], [8, 8, 1000, 1000, 0.9, 79], [0, 0, 1000, 1000, 0.7, 0]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_slices_of_a_prediction_give_an_index_tensor(dtype):
    rows = torch.tensor(ROWS, dtype=dtype, requires_grad=True)
    kept = ops.batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], torch.tensor(0.5))
    assert (type(kept), kept.dtype, kept.tolist()) == (torch.Tensor, torch.int64, [1, 2])
    assert ops.nms(rows[:, :4], rows[:, 4], 0.5).tolist() == [1]


def test_the_boxes_decide_the_kind_of_the_result():
    rows = torch.tensor(ROWS)
    assert isinstance(ops.nms(rows[:, :4], [1, 2, 3], 0.5), torch.Tensor)
    assert not isinstance(ops.nms(rows[:, :4].numpy(), rows[:, 4], 0.5), torch.Tensor)


def test_no_boxes_give_an_empty_index_tensor():
    kept = ops.nms(torch.zeros(0, 4), torch.zeros(0), 0.5)
    assert (kept.dtype, kept.shape) == (torch.int64, (0,))


def test_a_nan_warns():
    with pytest.warns(safeops.SafeOpsWarning, match=r"NaN at scores\[1\]"):
        ops.nms(torch.zeros(2, 4), torch.tensor([1, float("nan")]), 0.5)


def test_the_result_returns_to_the_device(device):
    rows = torch.tensor(ROWS, dtype=torch.float16).to(device)
    kept = ops.batched_nms(rows[:, :4], rows[:, 4], rows[:, 5].long(), 0.5)
    assert (kept.device, kept.tolist()) == (device, [1, 2])
