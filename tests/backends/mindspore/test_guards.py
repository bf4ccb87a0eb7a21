import json

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import safeops
from safeops._backends.mindspore import internals
from safeops._backends.mindspore.adapter import BACKEND
from safeops._backends.mindspore.bindings import indexing
from safeops._core.policy.policy import Policy
from safeops._core.runtime import pipeline
from safeops._core.settings import Settings
from tests.backends.mindspore import calls
from tests.backends.mindspore.calls import CLASSIC, DEVICE_ONLY, ON_CPU, assigned, floats, ints, table
from tests.process import output_of, run_script

EVERY = {**ON_CPU, **DEVICE_ONLY}


@pytest.mark.parametrize("name", EVERY)
def test_an_index_past_the_end_is_named(name):
    op, position, call = EVERY[name][:3]
    if name == "elements":  # it drops such a write by design, but its gradient cannot
        call = ms.grad(call)
    with pytest.raises(safeops.BadIndexError) as caught, safeops.guard():
        call(table(), 3)
    error = caught.value
    assert (error.op, error.value, error.position, error.count, error.valid[1]) == (op, 3, position, 1, 3)
    assert "calls.py:" in error.where


@pytest.mark.parametrize("name", ON_CPU)
def test_a_valid_call_is_unchanged(name):
    call = ON_CPU[name][2]
    expected = call(table(), 2).asnumpy()
    with safeops.guard():
        result = call(table(), 2).asnumpy()
    np.testing.assert_array_equal(result, expected)
    assert result.dtype == expected.dtype
    assert not safeops.events()


@pytest.mark.parametrize("name", ["t[i]", "t[list]", "t[i, j] = v", "ops.gather", "ops.gather_elements", "ops.scatter"])
def test_counting_from_the_end_stays_valid_where_the_op_allows_it(name):
    safeops.enable()
    call = CLASSIC[name][2]
    np.testing.assert_array_equal(call(table(), -1).asnumpy(), call(table(), 2).asnumpy())


@pytest.mark.parametrize("name", ["ops.gather_nd", "ops.scatter_add", "nn.Embedding", "ops.cross_entropy", "sparse"])
def test_minus_one_is_refused_elsewhere(name):
    with pytest.raises(safeops.BadIndexError, match="-1 at"), safeops.guard():
        CLASSIC[name][2](table(), -1)


def test_gather_counts_from_the_end_only_on_the_cpu(called_ascend):
    with pytest.raises(safeops.BadIndexError, match=r"outside \[0, 3\)") as caught, safeops.guard():
        ops.gather(table(), ints([-1]), 0)
    assert caught.value.device == "npu:0"


@pytest.mark.current
@pytest.mark.parametrize("target", ["Ascend", "GPU"])
@pytest.mark.parametrize(
    "name", ["mint.index_select", "t.index_select", "ops.scatter", "mint.scatter(value)", "t.scatter_", "elements"]
)
def test_an_accelerator_refuses_the_negative_indices_that_the_docstrings_call_illegal(monkeypatch, target, name):
    monkeypatch.setattr(internals, "device_target", lambda: target)
    with pytest.raises(safeops.BadIndexError, match=r"-1 at .* outside \[0, "), safeops.guard():
        EVERY[name][2](table(), -1)


def test_an_op_that_is_sent_to_the_host_has_the_hosts_range(called_ascend):
    with safeops.guard(fallback="gather"):
        assert ops.gather(table(), ints([-1]), 0).asnumpy().tolist() == [[6, 7, 8]]


@pytest.mark.parametrize("name", [name for name in ("ops.gather_elements", "mint.gather") if name in EVERY])
def test_on_ascend_only_a_gather_without_a_gradient_counts_from_the_end(called_ascend, name):
    call = EVERY[name][2]
    safeops.enable()
    np.testing.assert_array_equal(call(table(), -1).asnumpy(), call(table(), 2).asnumpy())
    with pytest.raises(safeops.BadIndexError, match=r"outside \[0, 3\)"):
        ms.grad(call)(table(), -1)


@pytest.mark.current
def test_a_write_that_is_dropped_by_design_is_valid_unless_a_gradient_or_an_ascend_needs_it(monkeypatch):
    def scattered(updates):
        return ops.tensor_scatter_elements(table(), calls.columns(3), updates, 1)

    expected = scattered(calls.block()).asnumpy()
    with pytest.raises((RuntimeError, ValueError), match="GatherD"):
        ms.grad(scattered)(calls.block()).asnumpy()
    safeops.enable()
    np.testing.assert_array_equal(scattered(calls.block()).asnumpy(), expected)
    with pytest.raises(safeops.BadIndexError):
        ms.grad(scattered)(calls.block())
    monkeypatch.setattr(internals, "device_target", lambda: "Ascend")
    with pytest.raises(safeops.BadIndexError):
        scattered(calls.block())


def test_only_a_gpu_drops_the_coordinates_of_tensor_scatter_add_that_are_too_large():
    def broken(device, k):
        plan = pipeline.plan_for(Policy(Settings()), BACKEND, indexing.PRIMITIVES["TensorScatterAdd"], (device,))
        return bool(BACKEND.suspects(plan.guard.bounds(BACKEND, (None, table(), calls.points(k)), {})))

    assert [broken(device, 3) for device in ("cuda", "npu", "cpu")] == [False, True, True]
    assert broken("cuda", -1)


def test_unguarded_these_give_a_wrong_answer_and_no_error(tmp_path):
    source = """
        import json
        from tests.backends.mindspore.calls import CLASSIC, table
        calls = {"t[i, j] = v": 3, "TensorScatterUpdate": 3, "ops.scatter": 3, "sparse": 3, "ops.cross_entropy": -1}
        results = {name: CLASSIC[name][2](table(), k).asnumpy().tolist() for name, k in calls.items()}
        print(json.dumps([results, CLASSIC["ops.cross_entropy"][2](table(), 2).asnumpy().item()]))
    """
    results, last_class = json.loads(output_of(run_script(tmp_path, source)).splitlines()[-1])
    assert results["t[i, j] = v"][1][0] == -1  # the next row
    assert results["TensorScatterUpdate"][2][0] == 0.5
    assert -3 not in results["ops.scatter"][1]  # the write was dropped
    assert results["sparse"][1] == 0
    assert results["ops.cross_entropy"] == last_class


@pytest.mark.current
@pytest.mark.parametrize("k", [3, -1])
def test_gather_nd_ext_refuses_what_its_kernel_fails_on(k):
    call = ON_CPU["GatherNdExt"][2]
    with pytest.raises(RuntimeError, match="does not index into"):
        call(table(), k).asnumpy()
    with pytest.raises(safeops.BadIndexError, match=rf"{k} at indices\[1, 1\]"), safeops.guard():
        call(table(), k)


@pytest.mark.current
def test_the_fused_cross_entropy_has_its_own_ignore_index_and_on_the_host_its_four_results():
    def fused(labels):
        return ops.auto_generate.CrossEntropyLoss()(table(), ms.Tensor(labels), None, "sum", 7)

    safeops.enable(fallback="cross_entropy")
    loss, logs, *unused = fused([0, 7, 2])
    np.testing.assert_allclose(loss.asnumpy(), [-logs.asnumpy()[[0, 2], [0, 2]].sum()], rtol=1e-5)
    np.testing.assert_allclose(np.exp(logs.asnumpy()).sum(1), [1, 1, 1], rtol=1e-5)
    assert [each.shape for each in unused] == [(0,), (0,)]
    with pytest.raises(safeops.BadIndexError, match=r"label -100 .* is not the ignored 7"):
        fused([0, -100, 2])


def test_arguments_that_are_passed_by_keyword_are_checked():
    safeops.enable()
    with pytest.raises(safeops.BadIndexError, match=r"label 3 at target\[1\]"):
        ops.nll_loss(inputs=table()[1:], target=calls.rows(3))


def test_masks_slices_views_and_iteration_are_unchanged():
    def program():
        values = table()
        values[0][1] = 7.0
        values[values > 7] = 0.0
        picked = values[ms.Tensor([True, False, True])], values[1:, -1], values[..., None], values[[True, False, True]]
        return [part.asnumpy() for part in (*picked, *values)]

    expected = program()
    safeops.enable()
    np.testing.assert_equal(program(), expected)
    assert not safeops.events()


def test_an_index_after_a_mask_is_checked_against_its_own_dimension():
    values = floats(np.zeros((2, 2, 5)))
    with pytest.raises(safeops.BadIndexError, match=r"\[-5, 5\) for dim 2"), safeops.guard():
        values[ms.Tensor(np.eye(2, dtype=bool)), ints([4, 5])]


def test_a_numpy_index_is_checked_too():
    with pytest.raises(safeops.BadIndexError, match=r"3 at indices\[1\]\[1\]"), safeops.guard():
        table()[:, np.array([0, 3])]


def test_with_its_guard_off_a_bad_number_reaches_mindspore_as_it_was_written():
    with pytest.raises(IndexError) as stock:
        table()[0, 5].asnumpy()
    with pytest.raises(IndexError) as ours, safeops.guard(disable="index"):
        table()[0, 5].asnumpy()
    assert str(ours.value) == str(stock.value)


def test_a_refused_assignment_writes_nothing():
    values = table()
    with pytest.raises(safeops.BadIndexError), safeops.guard():
        assigned(values, (ints([0, 0]), ints([0, 3])))
    np.testing.assert_array_equal(values.asnumpy(), table().asnumpy())


def test_what_gives_zeros_by_design_still_does():
    safeops.enable()
    assert not ops.one_hot(ints([-1]), 3, floats(1), floats(0)).asnumpy().any()
    assert not nn.Embedding(3, 2, use_one_hot=True)(ints([-1])).asnumpy().any()


def test_a_losss_own_ignore_index_and_class_probabilities_are_valid():
    safeops.enable()
    assert np.isfinite(nn.CrossEntropyLoss(ignore_index=255)(table(), ints([0, 255, 2])).asnumpy())
    assert np.isfinite(ops.cross_entropy(table(), floats(np.eye(3))).asnumpy())


def test_a_malformed_call_gets_mindspores_own_error():
    safeops.enable()
    with pytest.raises((TypeError, ValueError, IndexError)) as caught:
        ops.gather(table(), ints([0]), 5).asnumpy()
    assert not isinstance(caught.value, safeops.SafeOpsError)


def test_a_bce_target_outside_zero_to_one_only_warns():
    with pytest.warns(safeops.SafeOpsWarning, match=r"255.0 at labels\[1\]"), safeops.guard():
        ops.binary_cross_entropy(calls.pair(), floats([0, 255]))


def test_a_soft_target_is_suspect_only_inside_safe_loss():
    def loss(logits, targets):
        return nn.BCEWithLogitsLoss()(logits, targets)

    safeops.guard(loss)(calls.pair(), floats([0, 2]))
    assert not safeops.events()
    with pytest.warns(safeops.SafeOpsWarning, match=r"2.0 at target\[1\]"):
        safeops.safe_loss(loss)(calls.pair(), floats([0, 2]))


def test_gradients_still_work_after_an_error_inside_one():
    def loss(values, labels):
        return ops.cross_entropy(values, labels)

    expected = ms.grad(loss)(table(), ints([0, 1, 2])).asnumpy()
    safeops.enable()
    with pytest.raises(safeops.BadIndexError):
        ms.grad(loss)(table(), ints([0, 1, 3]))
    np.testing.assert_array_equal(ms.grad(loss)(table(), ints([0, 1, 2])).asnumpy(), expected)


def test_a_nan_box_warns_and_nms_still_runs():
    boxes = floats([[0, 0, 9, 9, 0.9], [0, np.nan, 9, 9, 0.8]])
    with pytest.warns(safeops.SafeOpsWarning, match=r"NaN at bboxes\[1, 1\]"), safeops.guard():
        assert ops.NMSWithMask(0.5)(boxes)[2].asnumpy()[0]


def test_half_precision_boxes_whose_areas_overflow_are_still_suppressed():
    def kept(side):
        boxes = ms.Tensor([[0, 0, side, side, 0.9], [0, 0, side, side + 1, 0.8]], ms.float16)
        rows, _, mask = ops.NMSWithMask(0.5)(boxes)
        assert rows.dtype == ms.float16
        return mask.asnumpy().tolist()

    assert kept(300) == [True, True]
    safeops.enable()
    assert kept(30) == [True, False]
    assert not safeops.events()
    with pytest.warns(safeops.SafeOpsWarning, match="float32"):
        assert kept(300) == [True, False]
