"""`safeops.ops` on NumPy arrays and lists."""

import math
import warnings

import numpy as np
import pytest

import safeops
from safeops import ops
from tests.process import output_of, run_script

BOXES = [[0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]]
SCORES = [0.8, 0.9, 0.7]


def test_only_the_two_ops_are_public():
    # Once `pip install .` has run here, pytest takes the package for a plugin and adds names such as `@py_builtins`.
    assert [name for name in dir(ops) if not name.startswith(("_", "@"))] == ["batched_nms", "nms"]


@pytest.mark.parametrize("kind", [list, tuple, np.array, np.float32])
def test_lists_and_arrays_give_an_int64_array(kind):
    kept = ops.nms(boxes=kind(BOXES), scores=kind(SCORES), iou_threshold=0.5)
    assert (type(kept), kept.dtype, kept.tolist()) == (np.ndarray, np.int64, [1, 2])


@pytest.mark.parametrize("kind", [list, np.int8, np.float16, np.float32])
def test_only_boxes_of_one_class_suppress_each_other(kind):
    assert ops.batched_nms(BOXES, SCORES, idxs=kind([79, 79, -1]), iou_threshold=0.5).tolist() == [1, 2]
    assert ops.batched_nms(BOXES, SCORES, idxs=kind([79, -1, -1]), iou_threshold=0.5).tolist() == [1, 0, 2]


def test_empty_lists_are_no_boxes():
    assert ops.nms([], [], 0.5).shape == ops.batched_nms([], [], [], 0.5).shape == (0,)


@pytest.mark.parametrize(
    ("argument", "value", "problem"),
    [
        ("boxes", np.zeros((3, 5)), "must have shape (N, 4), not (3, 5)"),
        ("boxes", BOXES[0], "must have shape (N, 4), not (4,)"),
        ("boxes", [BOXES], "must have shape (N, 4), not (1, 3, 4); call it once for each image"),
        ("boxes", np.zeros((3, 4), "c8"), "must hold real numbers, not complex64"),
        ("scores", np.zeros((3, 1)), "must have shape (3,), one value for each box, not (3, 1)"),
        ("scores", [1, 2], "must have shape (3,), one value for each box, not (2,)"),
        ("idxs", 0, "must have shape (3,), one value for each box, not ()"),
        ("idxs", None, "must hold real numbers, not NoneType"),
        ("idxs", np.float32([1, 0.9, 0]), "must hold whole-number class ids, but idxs[1] is 0.9"),
        ("idxs", np.float16([1, 0, math.inf]), "must hold whole-number class ids, but idxs[2] is inf"),
        ("idxs", [math.nan, 0, 0], "must hold whole-number class ids, but idxs[0] is nan"),
        ("iou_threshold", None, "must be a number, not None"),
    ],
)
def test_a_malformed_argument_is_named(argument, value, problem):
    arguments = {"boxes": BOXES, "scores": SCORES, "idxs": [0, 0, 0], "iou_threshold": 0.5, argument: value}
    with pytest.raises(safeops.BadValueError) as caught:
        ops.batched_nms(**arguments)
    assert str(caught.value) == f"batched_nms: {argument} {problem}"
    assert (caught.value.op, caught.value.argument) == ("batched_nms", argument)
    assert "test_ops.py:" in caught.value.where


@pytest.mark.filterwarnings("ignore:Creating an ndarray from ragged")  # as NumPy does before 1.24
def test_ragged_boxes_are_refused():
    with pytest.raises(safeops.BadValueError, match=r"nms: boxes (has rows of different|must hold real)"):
        ops.nms([[0, 0, 1, 1], [0, 0, 1]], [1, 2], 0.5)


def test_a_nan_box_warns_at_the_callers_line_and_spares_the_other_boxes():
    boxes = np.array([*BOXES, [0, 0, math.nan, math.inf]])
    with pytest.warns(safeops.SafeOpsWarning, match=r"nms: value NaN at boxes\[3, 2\]") as caught:
        assert ops.nms(boxes, [*SCORES, 1], 0.5).tolist() == [3, 1, 2]
    assert [warning.filename for warning in caught] == [__file__]


def test_a_nan_score_ranks_first_and_warns_once_for_each_line():
    with pytest.warns(safeops.SafeOpsWarning, match=r"batched_nms: value NaN at scores\[1\]") as caught:
        for _ in range(3):
            assert ops.batched_nms(BOXES, [math.inf, math.nan, 0], [0, 0, 0], 0.5).tolist() == [1, 2]
    assert len(caught) == 1
    event = safeops.events()[-1]
    assert (event.kind, event.op, event.count) == ("suspect", "batched_nms", 3)


@pytest.mark.usefixtures("each_path")
def test_infinities_do_not_warn():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        boxes = [*BOXES, [-math.inf, 0, math.inf, 0]]
        assert ops.nms(boxes, [math.inf, 0, -math.inf, 1], 0.5).tolist() == [0, 3, 2]


def test_disabling_nms_silences_the_warning_and_no_framework_is_imported(tmp_path):
    source = """
        import sys, warnings
        import safeops.auto

        warnings.simplefilter("error")
        print(safeops.ops.batched_nms([[0, 0, 1, 1]], [float("nan")], [0], 0.5))
        print({"torch", "mindspore", "paddle"} & set(sys.modules))
    """
    assert output_of(run_script(tmp_path, source, SAFEOPS_DISABLE="nms")).split() == ["[0]", "set()"]
