"""The `cpu` remedy gives what a sound device would, on a device whose kernels are not."""

import inspect

import paddle
import paddle.nn.functional as F
import pytest
from paddle import to_tensor as T

import safeops
from safeops._core import catalog
from tests.backends.paddle.calls import BOXES, CALLS, DETECTORS, SCORES, described, on_cpu, outcome, table
from tests.backends.paddle.test_guards import UNUSUAL

EVERY_OP = [op for op in catalog.OPS if op != "schedule"]
FUNCTIONS = {
    **{
        name: (call.op, lambda x, call=call: call.function(x, 2))
        for name, call in CALLS.items()
        if "legacy" not in name
    },
    "nonzero": ("nonzero", UNUSUAL["nonzero"]),
    "masked_select": ("masked_select", UNUSUAL["masked_select"]),
    "x[mask]": ("index", UNUSUAL["mask"]),
    "x[mask], by its kernel": ("nonzero", UNUSUAL["mask"]),
    "x[mask] = v, by its kernel": ("nonzero", UNUSUAL["masked assignment"]),
    "binary_cross_entropy": ("binary_cross_entropy", UNUSUAL["probabilities 0 and 1"]),
    "with logits": ("binary_cross_entropy_with_logits", lambda x: F.binary_cross_entropy_with_logits(x, table() / 3)),
    "multinomial": ("multinomial", lambda x: paddle.multinomial(paddle.eye(3))),
}
each_function = pytest.mark.parametrize(("op", "function"), FUNCTIONS.values(), ids=FUNCTIONS)


@each_function
def test_the_host_gives_the_result_and_gradient_of_the_cpu(simulate, op, function):
    expected = on_cpu(outcome, function)
    simulate(faulting=[op])
    with pytest.raises(OSError, match="CustomDevice error"):
        outcome(function)
    device = simulate(faulting=[op])
    with safeops.guard(fallback=op):
        assert outcome(function) == expected
    assert not device.launches[op]
    assert [(event.kind, event.op) for event in safeops.events()] == [("fallback", op)]


LEGACY = {
    **{name: (call.op, lambda x, call=call: call.function(x, 2)) for name, call in CALLS.items() if "legacy" in name},
    "legacy nonzero": ("nonzero", lambda x: paddle._legacy_C_ops.where_index(x > 1)),
}


@pytest.mark.parametrize(("op", "function"), LEGACY.values(), ids=LEGACY)
def test_a_legacy_kernel_runs_on_the_host_too(simulate, op, function):
    def values():
        x = table()
        x.stop_gradient = False
        result = function(x)
        return result.tolist(), result.stop_gradient or paddle.grad(result, x)[0].tolist()

    expected = on_cpu(values)
    simulate(zeroed=[op])
    assert values() != expected
    with safeops.guard(fallback=op):
        assert values() == expected


@pytest.mark.parametrize("name", [name for name in UNUSUAL if name != "draws"])
def test_the_host_takes_unusual_input(device, name):
    expected = outcome(UNUSUAL[name])
    with safeops.guard(fallback=EVERY_OP):
        assert outcome(UNUSUAL[name]) == expected


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_input_is_checked_before_it_reaches_the_host(device, call):
    with pytest.raises(safeops.BadIndexError), safeops.guard(fallback=call.op):
        call.function(table(), 3)


@each_function
def test_debug_mode_pins_a_fault_on_its_op(simulate, op, function):
    simulate(faulting=[op])
    with pytest.raises(safeops.DeviceFaultError, match="failed on valid input"), safeops.guard(mode="debug"):
        outcome(function)


@pytest.mark.parametrize("name", ["gather", "x[tensor]", "scatter_", "cross_entropy", "nonzero", "x[mask]"])
def test_debug_mode_tells_a_wrong_kernel_from_a_sound_one(simulate, name):
    op, function = FUNCTIONS[name]
    expected = outcome(function)
    safeops.enable(mode="debug")
    assert outcome(function) == expected
    simulate(wrong=[op])
    with pytest.raises(safeops.DeviceFaultError, match="result is wrong"):
        outcome(function)


def test_a_missing_kernel_runs_on_the_host_and_warns(simulate):
    expected = outcome(CALLS["gather"].function, 2)
    simulate(missing=["gather"])
    with pytest.raises(RuntimeError, match="not registered"):
        outcome(CALLS["gather"].function, 2)
    with pytest.warns(safeops.SafeOpsWarning, match="simdev has no kernel"), safeops.guard():
        assert outcome(CALLS["gather"].function, 2) == expected


def test_the_gradient_reaches_an_assigned_value(device):
    value = T([1.0, 2.0], stop_gradient=False)
    with safeops.guard(fallback="index_put"):
        x = paddle.zeros([3])
        x[T([2, 0])] = value
    (x * T([3.0, 4.0, 5.0])).sum().backward()
    assert value.grad.tolist() == [5, 3]
    assert str(value.grad.place) == str(value.place)


def test_a_write_to_a_view_reaches_its_base(simulate):
    """The simulated device has no views, so this view is on the CPU, and only its index is on the device."""
    x, index = on_cpu(table), T([0, 2])
    paddle.set_flags({"FLAGS_use_stride_kernel": True})
    with safeops.guard(fallback="index_put"):
        x[:, 1][index] = 9.0
    assert x.numpy()[:, 1].tolist() == [9, 1.25, 9]


def test_a_parameter_can_be_assigned_outside_autograd(device):
    weight = paddle.nn.Linear(2, 2).weight
    with safeops.guard(fallback="index_put"), paddle.no_grad():
        weight[T([1])] = 7.0
    assert weight.numpy()[1].tolist() == [7, 7]
    assert weight.is_leaf
    assert not weight.stop_gradient


@pytest.mark.skipif("out" not in inspect.signature(paddle.index_select).parameters, reason="`out` came with Paddle 3")
def test_the_result_goes_to_out(device):
    x, out = table(), paddle.empty([1])
    x.stop_gradient = False
    with safeops.guard(fallback="index_select"):
        paddle.index_select(x, T([2]), out=out)
    assert out.tolist() == [[1.75, 2, 2.25]]
    assert paddle.grad(out, x)[0].numpy()[:, 0].tolist() == [0, 0, 1]


def test_a_sparse_gradient_trains_the_same(device):
    def trained():
        paddle.seed(0)
        layer = paddle.nn.Embedding(4, 2, sparse=True)
        layer(T([1, 1, 3])).sum().backward()
        paddle.optimizer.SGD(0.5, layer.parameters()).step()
        return described(layer.weight)

    expected = on_cpu(trained)
    with safeops.guard(fallback="embedding"):
        assert trained() == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_keeps_its_type(device, dtype):
    x = table(dtype)
    with safeops.guard(fallback=EVERY_OP):
        rows, loss = F.embedding(T([2]), x), F.cross_entropy(x, T([[0], [1], [2]]), reduction="none")
    assert rows.dtype == loss.dtype == x.dtype
    assert rows.astype("float32").tolist() == [[1.75, 2, 2.25]]


def test_autocast_still_gives_a_float32_loss(device):
    def loss():
        x = table("float16")
        with paddle.amp.auto_cast():
            return described(F.cross_entropy(x, T([0, 1, 2])))

    expected = loss()
    with safeops.guard(fallback="cross_entropy"):
        assert loss() == expected


def test_the_current_device_survives_an_error_on_the_host(device):
    before = paddle.get_device()
    with pytest.raises(ValueError, match="InvalidArgument"), safeops.guard(fallback="scatter"):
        paddle.scatter(table(), T([0]), paddle.ones([1, 7]))
    assert paddle.get_device() == before


@pytest.mark.parametrize(("op", "detect"), DETECTORS.values(), ids=DETECTORS)
@pytest.mark.parametrize("scores", [SCORES, [0.0] * 4], ids=["tied", "none kept"])
def test_nms_on_the_host_keeps_paddles_outputs(simulate, op, detect, scores):
    def values():
        return described(detect(T(BOXES), T(scores)))

    expected = on_cpu(values)
    device = simulate(faulting=[op, "nonzero"])
    with safeops.guard(fallback="nms"):
        assert values() == expected
    assert not device.launches[op]


@pytest.mark.parametrize(("op", "detect"), DETECTORS.values(), ids=DETECTORS)
def test_a_nan_score_warns_and_nms_still_runs(op, detect):
    scores = T([0.8, float("nan"), 0.5, 0.9])
    expected = described(detect(T(BOXES), scores))
    with pytest.warns(safeops.SafeOpsWarning, match=rf"{op}: value NaN at scores\[.*1\]"), safeops.guard():
        assert described(detect(T(BOXES), scores)) == expected
