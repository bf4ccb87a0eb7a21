"""What `keep` does with the arrays that torchvision would refuse."""

import numpy as np
import pytest

from safeops._nms import keep

pytestmark = pytest.mark.usefixtures("each_path")

BOXES = np.array([[0, 0, 1000, 1000], [8, 8, 1000, 1000], [2000, 2000, 3000, 3000]])
SCORES = np.array([2, 3, 1])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4", ">f8", "longdouble", "i2", "u2", "i8"])
def test_areas_do_not_overflow_the_type_of_the_boxes(dtype):
    kept = keep(BOXES.astype(dtype), SCORES.astype(dtype), 0.5)
    assert kept.tolist() == [1, 2]
    assert kept.dtype == np.int64
    assert kept.flags.writeable


@pytest.mark.parametrize(("dtype", "expected"), [("f2", [0]), ("f4", [0]), ("f8", [0, 1]), ("i4", [0, 1])])
def test_half_is_computed_in_float32_and_integers_in_float64(dtype, expected):
    """The IoU is 3/10, which float32 rounds to above the threshold."""
    boxes = np.array([[0, 0, 10, 1], [0, 0, 3, 1]], dtype)
    assert keep(boxes, np.ones(2), 0.3).tolist() == expected


def test_scores_keep_their_precision_beside_float32_boxes():
    assert keep(BOXES.astype("f4"), np.array([1, 1 + 1e-12, 0]), 0.5).tolist() == [1, 2]


@pytest.mark.parametrize("dtype", ["bool", "i1", "u1", ">i4", "i8", "u8"])
def test_classes_of_any_integer_type_are_kept_apart(dtype):
    assert keep(BOXES, SCORES, 0.5, np.array([-1, 0, 0]).astype(dtype)).tolist() == [1, 0, 2]
    assert keep(BOXES, SCORES, 0.5, np.array([-1, -1, 0]).astype(dtype)).tolist() == [1, 2]


def test_strided_and_read_only_arrays_are_taken():
    detections = np.asfortranarray(np.column_stack([BOXES, SCORES]), np.float32)[::-1]
    detections.flags.writeable = False
    assert keep(detections[:, :4], detections[:, 4], 0.5).tolist() == [1, 0]


@pytest.mark.parametrize("classes", [None, np.zeros(0, int)])
def test_no_boxes_give_no_indices(classes):
    kept = keep(np.zeros((0, 4)), np.zeros(0), 0.5, classes)
    assert (kept.shape, kept.dtype) == ((0,), np.int64)
