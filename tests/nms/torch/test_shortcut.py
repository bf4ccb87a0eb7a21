"""float32 tensors on the host go straight to the kernel, and nothing but the time tells."""

import numpy as np
import pytest
import torch

import safeops
from safeops import _nms, ops
from safeops._nms import shortcut
from tests.nms.cases import FAMILIES, cases


@pytest.fixture
def call():
    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
    return {
        "boxes": boxes,
        "scores": torch.tensor([0.8, 0.9, 0.7]),
        "idxs": torch.zeros(3).long(),
        "iou_threshold": 0.5,
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_it_takes_every_clean_call_and_keeps_the_same_boxes(family):
    for boxes, scores, threshold, classes in cases(family, np.float32, 60):
        idxs = shortcut.ONE_CLASS if classes is None else torch.from_numpy(classes)
        kept = shortcut.keep(torch.from_numpy(boxes), torch.from_numpy(scores), idxs, float(threshold))
        if np.isnan(boxes).any() or np.isnan(scores).any() or threshold < 0 or not len(boxes):
            assert kept is None
        else:
            assert (kept.dtype, kept.tolist()) == (torch.int64, _nms.keep(boxes, scores, threshold, classes).tolist())


def test_the_usual_call_skips_the_general_path(call, monkeypatch):
    monkeypatch.delattr(ops, "_suppress")
    rows = torch.cat([call["boxes"], call["scores"][:, None]], 1)
    assert ops.nms(rows[:, :4], rows[:, 4], 0.5).tolist() == ops.batched_nms(**call).tolist() == [1, 2]


@pytest.mark.parametrize("argument", ["boxes", "scores"])
@pytest.mark.parametrize("place", [0, -1])
def test_a_nan_still_warns(call, argument, place):
    call[argument].view(-1)[place] = torch.nan
    with pytest.warns(safeops.SafeOpsWarning, match=f"NaN at {argument}"):
        ops.batched_nms(**call)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("boxes", torch.zeros(4, 3)),
        ("boxes", torch.zeros(3, 8)),
        ("boxes", torch.zeros(1, 3, 4)),
        ("scores", torch.zeros(3, 1)),
        ("scores", torch.zeros(6)),
        ("idxs", torch.zeros(3, 1).long()),
        ("idxs", torch.tensor([0, 0.5, 0])),
        ("idxs", None),
        ("iou_threshold", None),
    ],
)
def test_a_malformed_argument_is_still_named(call, argument, value):
    with pytest.raises(safeops.BadValueError, match=f"batched_nms: {argument} must"):
        ops.batched_nms(**{**call, argument: value})


@pytest.mark.parametrize("argument", ["boxes", "scores"])
def test_an_argument_on_a_device_or_in_a_graph_is_still_taken(call, argument, device):
    for value in (call[argument].to(device), call[argument].clone().requires_grad_()):
        given = {**call, argument: value}
        kept = ops.batched_nms(**given)
        assert (kept.device, kept.tolist()) == (given["boxes"].device, [1, 2])


def test_without_the_kernel_numpy_answers(call, monkeypatch):
    monkeypatch.setattr(_nms, "_why_no_kernel", "switched off")
    monkeypatch.delattr(_nms, "_kernel")
    assert ops.batched_nms(**call).tolist() == [1, 2]
