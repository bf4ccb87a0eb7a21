"""The `cpu` remedy. With no accelerator, these show which primitives are pinned and that the results hold."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import ops

import safeops
from safeops._backends.mindspore.remedies import host
from tests.backends.mindspore.calls import CLASSIC, DEVICE_ONLY, ON_CPU, floats, ints, mint, table

WITH_GRADIENT = [
    "t[i]",
    "t[:, i]",
    "ops.gather_elements",
    "ops.gather_nd",
    "ops.scatter",
    "ops.cross_entropy",
    "sparse",
]


@pytest.fixture
def pinned(monkeypatch):
    """The target of each primitive that the remedy ran."""
    targets, pin = [], host.pinned

    def spy(primitive):
        twin = pin(primitive)
        assert "primitive_target" not in primitive.attrs
        targets.append(twin.attrs["primitive_target"])
        return twin

    monkeypatch.setattr(host, "pinned", spy)
    return targets


@pytest.mark.parametrize("name", [name for name in ON_CPU if name != "t[0, k] = v"])
def test_the_remedy_pins_the_op_to_the_cpu_and_keeps_its_result(name, called_ascend, pinned):
    op, _, call = ON_CPU[name]
    expected = call(table(), 2).asnumpy()
    safeops.enable(fallback=op)
    np.testing.assert_allclose(call(table(), 2).asnumpy(), expected, rtol=1e-6)
    assert set(pinned) == {"CPU"}
    assert {(event.kind, event.op) for event in safeops.events()} == {("fallback", op)}


@pytest.mark.parametrize("name", WITH_GRADIENT)
def test_the_remedy_keeps_gradients(name, called_ascend, pinned):
    op, _, call = CLASSIC[name]

    def total(values):
        return (call(values, 2) ** 2).sum()

    expected = ms.grad(total)(table()).asnumpy()
    safeops.enable(fallback=op)
    np.testing.assert_array_equal(ms.grad(total)(table()).asnumpy(), expected)
    assert expected.any()
    assert pinned


def test_mindspore_obeys_the_target_that_the_remedy_sets():
    with pytest.raises(RuntimeError, match=r"device"):
        ops.GatherD().set_device("GPU")(table(), 1, ints([[0], [0], [0]])).asnumpy()


def test_input_is_checked_before_it_reaches_the_host(called_ascend, pinned):
    with pytest.raises(safeops.BadIndexError), safeops.guard(fallback="scatter"):
        CLASSIC["ops.scatter"][2](table(), 3)
    assert not pinned


def test_nms_and_masks_have_the_remedy_too(called_ascend, pinned):
    safeops.enable(fallback="nms,nonzero,masked_select")
    boxes = floats([[0, 0, 9, 9, 0.9], [0, 0, 9, 10, 0.8]])
    assert ops.NMSWithMask(0.95)(boxes)[2].asnumpy().tolist() == [True, True]
    assert ops.NMSWithMask(0.5)(boxes)[2].asnumpy().tolist() == [True, False]
    assert ops.nonzero(ints([0, 4])).asnumpy().tolist() == [[1]]
    assert ops.masked_select(table(), table() > 7).asnumpy().tolist() == [8]
    assert {event.op for event in safeops.events()} == {"nms", "nonzero", "masked_select"}


def test_a_remedy_says_that_it_cannot_reach_a_subscript_in_compiled_code(called_ascend):
    @ms.jit
    def pick(values, rows):
        return values[rows]

    safeops.enable(fallback="index")
    with pytest.warns(safeops.SafeOpsWarning, match="index: .*subscript in compiled code.*ops.gather"):
        assert pick(table(), ints([1])).asnumpy().tolist() == [[3, 4, 5]]


if mint is not None:

    @pytest.mark.parametrize("name", DEVICE_ONLY)
    def test_the_remedy_runs_an_op_that_has_no_cpu_kernel(name):
        op, _, call, same = DEVICE_ONLY[name]
        with pytest.raises(RuntimeError, match=r"unregistered|no branch"):
            call(table(), 2).asnumpy()
        expected = (CLASSIC[same][2] if isinstance(same, str) else same)(table(), 2).asnumpy()
        safeops.enable(fallback=op)
        np.testing.assert_array_equal(call(table(), 2).asnumpy(), expected)

    def test_a_padding_row_gets_no_gradient_on_the_host():
        def total(values):
            return mint.nn.functional.embedding(ints([0, 2, 2]), values, padding_idx=0).sum()

        safeops.enable(fallback="embedding")
        assert ms.grad(total)(table()).asnumpy()[:, 0].tolist() == [0, 0, 2]

    def test_a_missing_kernel_falls_back_with_a_warning(called_ascend):
        with pytest.warns(safeops.SafeOpsWarning, match="npu has no kernel"), safeops.guard():
            assert mint.index_select(table(), 0, ints([1])).asnumpy().tolist() == [[3, 4, 5]]
