"""Both paths keep exactly the indices that torchvision's CPU kernel keeps."""

import numpy as np
import pytest
import torch
import torchvision

from safeops import _nms
from tests.nms.cases import FAMILIES, cases, clustered, from_corners

pytestmark = pytest.mark.usefixtures("each_path")


def torchvision_keeps(boxes, scores, threshold, classes=None):
    boxes, scores = torch.from_numpy(boxes), torch.from_numpy(scores)
    if classes is None:
        return torchvision.ops.nms(boxes, scores, threshold).tolist()
    # Not torchvision's batched_nms: it shifts each class's boxes, which rounds them and spreads NaN.
    kept = set()
    for class_id in set(classes.tolist()):
        members = torch.from_numpy(np.flatnonzero(classes == class_id))
        kept.update(members[torchvision.ops.nms(boxes[members], scores[members], threshold)].tolist())
    order = scores.sort(descending=True, stable=True).indices
    return [index for index in order.tolist() if index in kept]


@pytest.mark.parametrize("number", [60, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("family", FAMILIES)
def test_seeded_cases_agree(family, dtype, number):
    suppressing = 0
    for index, case in enumerate(cases(family, dtype, number)):
        expected = torchvision_keeps(*case)
        assert _nms.keep(*case).tolist() == expected, f"case {index}, threshold {case.threshold}"
        suppressing += len(expected) < len(case.boxes)
    assert suppressing > number / 5


def test_a_crowded_scene_agrees():
    rng = np.random.default_rng(0)
    boxes, scores = clustered(rng, 6000, np.float32).astype(np.float32), rng.random(6000, np.float32)
    assert _nms.keep(boxes, scores, 0.45).tolist() == torchvision_keeps(boxes, scores, 0.45)


@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.7])
def test_pairs_whose_centres_are_as_far_apart_as_their_iou_allows_agree(threshold):
    """A box and a longer one that shares three of its sides: the limit of the kernel's search."""
    rng, pairs = np.random.default_rng(0), 1500
    inner = from_corners(rng.uniform(0, 1000, (pairs, 2)), rng.uniform(5, 40, (pairs, 2)))
    outer, rows, side = inner.copy(), np.arange(pairs), rng.integers(0, 4, pairs)
    outer[rows, side] += (inner[rows, side] - inner[rows, side - 2]) * (0.9999 / threshold - 1)
    boxes, scores = np.vstack([inner, outer]), np.ones(2 * pairs)
    assert _nms.keep(boxes, scores, threshold).tolist() == torchvision_keeps(boxes, scores, threshold)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_thresholds_one_step_either_side_of_the_iou_agree(dtype):
    """Fused or reordered arithmetic changes the last bit of some IoUs, and this sees it."""
    rng, scores = np.random.default_rng(0), np.array([1, 0], dtype)
    for _ in range(200):
        boxes = (rng.random((2, 4)) + np.array([0, 0, 1, 1])).astype(dtype)
        overlap = np.prod(boxes[:, 2:].min(0) - boxes[:, :2].max(0))
        iou = float(overlap / (np.prod(boxes[:, 2:] - boxes[:, :2], axis=1).sum() - overlap))
        for threshold, expected in [(iou, [0, 1]), (float(np.nextafter(iou, 0)), [0])]:
            assert torchvision_keeps(boxes, scores, threshold) == expected
            assert _nms.keep(boxes, scores, threshold).tolist() == expected
