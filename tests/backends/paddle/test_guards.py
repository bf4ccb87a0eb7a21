"""Each guarded kernel refuses bad input precisely, and gives valid input what stock Paddle gives."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import to_tensor as T

import safeops
from tests.backends.paddle.calls import AUTOCASTS, CALLS, described, like, on_cpu, outcome, table
from tests.process import output_of, run_script

each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
NAN, INF = float("nan"), float("inf")


@each_call
@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("value", [3, -4])
def test_a_bad_index_is_named(call, anywhere, mode, value):
    with pytest.raises(safeops.BadIndexError) as caught, safeops.guard(mode=mode):
        outcome(call.function, value)
    error = caught.value
    assert (error.op, error.argument, error.position) == (call.op, call.argument, call.position)
    assert (error.value, error.count, error.valid[1]) == (value, 1, 3)
    assert "calls.py:" in error.where
    assert table().numpy()[0, 0] == 0.25  # the device is still usable


@each_call
@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_valid_input_is_bit_identical(call, anywhere, mode):
    def observed():
        if call.op == "index_put" and call.in_place and anywhere != "cpu":
            # On a device without this kernel, Paddle 2.6 leaves garbage wherever it does not write.
            return described(call.function(table(), 2)[::2, ::2])
        return outcome(call.function, 2)

    expected = observed()
    with safeops.guard(mode=mode):
        assert observed() == expected
    assert not safeops.events()


@each_call
def test_minus_one_is_refused_unless_it_means_the_last(call):
    with safeops.guard():
        try:
            wrapped = outcome(call.function, -1)
        except safeops.BadIndexError as error:
            wrapped = error.valid
    assert wrapped in ((0, 3), outcome(call.function, 2))


@pytest.mark.parametrize("name", ["index_select", "put_along_axis"])
def test_minus_one_stays_valid_without_a_gradient_where_paddle_wraps_it(name):
    def result(index):
        try:
            return described(CALLS[name].function(table(), index))
        except (ValueError, IndexError):
            return None

    # -1 is in the second row, so a kernel that neither wraps nor checks it stays inside the table.
    wraps = result(-1) == result(2)
    with safeops.guard():
        assert result(-1) == (result(2) if wraps else None)


@pytest.mark.current
def test_on_ascend_three_ops_do_not_count_from_the_end_unless_they_run_on_the_host(tmp_path):
    source = """
        from safeops.testing import _paddle
        _paddle.simulate("npu")
        import paddle, safeops
        paddle.set_device("npu")
        x, last = paddle.to_tensor([5.0, 6.0, 7.0]), paddle.to_tensor([-1])
        for op, index in {"gather": last, "gather_nd": last.reshape([1, 1]), "index_select": last}.items():
            for fallback in (None, op):
                try:
                    with safeops.guard(fallback=fallback):
                        print("got", getattr(paddle, op)(x, index).tolist())
                except safeops.BadIndexError as error:
                    print("got", error.valid)
    """
    lines = output_of(run_script(tmp_path, source)).splitlines()
    assert [line for line in lines if line.startswith("got")] == ["got (0, 3)", "got [7.0]"] * 3


@pytest.mark.current
def test_on_ascend_scatter_counts_from_the_end_only_if_no_gradient_follows(tmp_path):
    source = """
        from safeops.testing import _paddle
        _paddle.simulate("npu")
        import paddle, safeops
        paddle.set_device("npu")

        def scattered(learns):
            updates = paddle.to_tensor([9.0], stop_gradient=not learns)
            result = paddle.scatter(paddle.zeros([3]), paddle.to_tensor([-1]), updates)
            if not result.stop_gradient:
                result.sum().backward()
            return result.tolist()

        def attempt(function):
            try:
                print("got", function())
            except (safeops.BadIndexError, OSError) as error:
                print("got", getattr(error, "valid", "a fault"))

        attempt(safeops.guard(lambda: scattered(False)))
        attempt(safeops.guard(paddle.no_grad()(lambda: scattered(True))))
        attempt(safeops.guard(lambda: scattered(True)))
        attempt(lambda: scattered(True))
    """
    lines = [line for line in output_of(run_script(tmp_path, source)).splitlines() if line.startswith("got")]
    assert lines == ["got [0.0, 0.0, 9.0]", "got [0.0, 0.0, 9.0]", "got (0, 3)", "got a fault"]


@pytest.mark.parametrize("name", [name for name, call in CALLS.items() if call.in_place])
def test_a_refused_write_changes_nothing(name, anywhere):
    x = table()
    with pytest.raises(safeops.BadIndexError), safeops.guard():
        CALLS[name].function(x, 3)
    assert described(x) == described(table())


UNUSUAL = {
    "mask": lambda x: x[x > 1],
    "mask of rows, as a list": lambda x: x[[True, False, True]],
    "mask that selects nothing": lambda x: x[x > 9],
    "masked assignment": lambda x: (x.__setitem__(x > 1, 0.0), x)[1],
    "duplicates": lambda x: x[T([2, 2, 2])],
    "scalar index": lambda x: x[T(-1)],
    "range": lambda x: x[range(1, 3)],
    "broadcast indices": lambda x: x[T([[0], [2]]), T([1, 2])],
    "empty index": lambda x: paddle.gather(x, paddle.zeros([0], "int64")),
    "axis as a tensor": lambda x: paddle.gather(x, T([2]), T([1])),
    "rows by gather_nd": lambda x: paddle.gather_nd(x, T([[2], [0]])),
    "take": lambda x: paddle.take(x, T([8, -9])),
    "index_put by mask": lambda x: paddle.index_put(x, (T([True, False, True]), T([0, 2])), like(x, 2)),
    "padding id": lambda x: F.embedding(T([0, 2]), x, padding_idx=-1),
    "soft labels": lambda x: F.cross_entropy(x, F.softmax(table()), soft_label=True),
    "classes on axis 1": lambda x: F.cross_entropy(x.reshape([1, 3, 3]), T([[0, 2, 255]]), ignore_index=255, axis=1),
    "one sample": lambda x: F.cross_entropy(x[:1], T([[2]])),
    "probabilities 0 and 1": lambda x: F.binary_cross_entropy(x.clip(1, 2) - 1, paddle.ones([3, 3])),
    "draws": lambda x: paddle.concat([paddle.multinomial(x, 2), paddle.randint(0, 99, [3, 2])]),
    "nonzero": lambda x: paddle.nonzero(x > 1),
    "nonzero of zeros": lambda x: paddle.nonzero(x > 9),
    "masked_select": lambda x: paddle.masked_select(x, x > 1),
}


@pytest.mark.parametrize("function", UNUSUAL.values(), ids=UNUSUAL)
@pytest.mark.parametrize("options", [{}, {"mode": "defer"}], ids=str)
def test_unusual_valid_input_is_bit_identical(function, anywhere, options):
    paddle.seed(1)
    expected = outcome(function)
    paddle.seed(1)
    with safeops.guard(**options):
        assert outcome(function) == expected
    assert not safeops.events()


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("amp", AUTOCASTS.values(), ids=AUTOCASTS)
def test_autocast_gives_the_same_results(device, mode, amp):
    def results():
        x, labels = table() / 3, T([0, 2, 1])
        with paddle.amp.auto_cast(**amp):
            losses = [F.cross_entropy(x, labels, reduction="none"), F.binary_cross_entropy(x, x, reduction="none")]
            return described([*losses, paddle.gather(x, labels), F.embedding(labels, x)])

    expected = results()
    with safeops.guard(mode=mode):
        assert results() == expected


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("size", [2, 100_000])
@pytest.mark.parametrize("amp", AUTOCASTS.values(), ids=AUTOCASTS)
def test_autocast_does_not_round_a_bad_value_into_range(device, mode, size, amp):
    values, targets = T([0.5] * (size - 1) + [1 + 2**-12]), paddle.ones([size])
    with pytest.raises(safeops.BadValueError) as caught, safeops.guard(mode=mode), paddle.amp.auto_cast(**amp):
        F.binary_cross_entropy(values, targets, reduction="none")
    assert caught.value.value == 1 + 2**-12


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize(
    ("function", "values", "op", "value", "position"),
    [
        (lambda x: F.binary_cross_entropy(x, paddle.ones([2])), [0.5, 1.5], "binary_cross_entropy", 1.5, (1,)),
        (lambda x: F.binary_cross_entropy(x, paddle.ones([2])), [NAN, 0.5], "binary_cross_entropy", NAN, (0,)),
        (paddle.multinomial, [[1.0, 1], [2, -0.5]], "multinomial", -0.5, (1, 1)),
        (paddle.multinomial, [1.0, INF], "multinomial", INF, (1,)),
        (paddle.multinomial, [[1.0, 1], [0, 0]], "multinomial", 0, (1,)),
    ],
)
def test_a_bad_value_is_named(anywhere, mode, function, values, op, value, position):
    if value != INF:  # which Paddle draws every time
        with pytest.raises(ValueError, match="InvalidArgument"):
            on_cpu(lambda: function(T(values)))
    with pytest.raises(safeops.BadValueError) as caught, safeops.guard(mode=mode):
        function(T(values))
    np.testing.assert_equal((caught.value.op, caught.value.value, caught.value.position), (op, value, position))
    assert caught.value.device == anywhere


def test_a_bce_label_that_paddle_accepts_only_warns():
    expected = F.binary_cross_entropy(T([0.25]), T([255.0]))
    with pytest.warns(safeops.SafeOpsWarning, match=r"255.0 at label\[0\]"), safeops.guard():
        assert F.binary_cross_entropy(T([0.25]), T([255.0])) == expected


def test_a_mask_that_overhangs_the_tensor_is_refused():
    with pytest.raises(safeops.BadIndexError, match=r"index 4 at indices\[0\].nonzero\(\)\[1, 0\]"), safeops.guard():
        paddle.index_put(table(), (T([True, False, False, False, True]),), paddle.ones([2, 3]))


def test_no_index_fits_an_empty_dimension():
    with pytest.raises(safeops.BadIndexError, match="empty"), safeops.guard():
        paddle.gather(paddle.zeros([0, 2]), T([0]))


def test_bfloat16_is_read_as_numbers():
    with pytest.raises(safeops.BadValueError, match=r"NaN at x\[1\]"):
        safeops.safe_loss(lambda x: x)(T([1.0, NAN]).astype("bfloat16"))


@pytest.mark.parametrize(
    "function",
    [
        lambda: paddle.gather(table(), T([0]), 5),
        lambda: paddle.gather(table(), T([0.5])),
        lambda: table()[T([0]), T([0]), T([0])],
        lambda: table()[7],
        lambda: table()["a"],
    ],
)
def test_a_malformed_call_gets_paddles_own_error(function):
    with pytest.raises((ValueError, IndexError, TypeError, RuntimeError)) as stock:
        function()
    with pytest.raises(stock.type) as guarded, safeops.guard():
        function()
    assert not isinstance(guarded.value, safeops.SafeOpsError)


def test_a_slice_stays_a_view(anywhere):
    def written():
        x = table()
        x[T(1)][1:].fill_(0)
        return described(x)

    expected = written()
    with safeops.guard(fallback="index"):
        assert written() == expected
