"""The same mistake gets the same op name, error and fields in every framework."""

import pickle

import numpy as np
import pytest

import safeops

TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)
ONES = np.ones((3, 2), np.float32)

# op: (arguments around the checked one, a valid value, a bad one, its first offender, position, count, high)
CALLS = {
    "index": (lambda x: (TABLE, x), [2, 0, 2], [0, 3, 7], 3, (1,), 2, 3),
    "index_put": (lambda x: (TABLE, x, -TABLE[:2]), [2, 0], [1, 3], 3, (1,), 1, 3),
    "gather": (lambda x: (TABLE, x), [[0, 3], [1, 1], [2, 0]], [[0, 3], [1, 4], [9, 0]], 4, (1, 1), 2, 4),
    "scatter": (lambda x: (TABLE, x, ONES), [[0, 3], [1, 2], [2, 0]], [[0, 3], [1, 2], [4, 0]], 4, (2, 0), 1, 4),
    "embedding": (lambda x: (TABLE, x), [[0, 2], [2, 1]], [[0, 2], [3, 1]], 3, (1, 0), 1, 3),
    "cross_entropy": (lambda x: (TABLE, x), [0, 3, -100], [0, -100, 4], 4, (2,), 1, 4),
    "binary_cross_entropy": (lambda x: (x, ONES[:, 0]), [0.1, 0.5, 1.0], [0.25, -1.5, 2.0], -1.5, (1,), 2, 1),
}
each_op = pytest.mark.parametrize("op", CALLS)


def arguments(driver, op, checked):
    array = np.array(checked, np.float32 if op == "binary_cross_entropy" else np.int64)
    return [driver.tensor(np.ascontiguousarray(value).copy()) for value in CALLS[op][0](array)]


def call(driver, op, checked):
    return driver.numpy(getattr(driver, op)(*arguments(driver, op, checked)))


@each_op
def test_bad_input_is_named_exactly(driver, op):
    _, _, bad, value, position, count, high = CALLS[op]
    safeops.enable()
    with pytest.raises(safeops.BadValueError if isinstance(value, float) else safeops.BadIndexError) as caught:
        call(driver, op, bad)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.op, error.value, error.position, error.count) == (op, value, position, count)
    assert (error.valid[1], error.device) == (high, "cpu")
    assert f"{driver.NAME}.py:" in error.where
    assert [(event.kind, event.op, event.count) for event in safeops.events()] == [("fault", op, 1)]


@each_op
@pytest.mark.parametrize("options", [{}, {"mode": "defer"}, {"mode": "debug"}, {"fallback": list(CALLS)}], ids=str)
def test_valid_input_gives_the_same_result(driver, op, options):
    expected = call(driver, op, CALLS[op][1])
    with safeops.guard(**options):
        result = call(driver, op, CALLS[op][1])
    assert result.dtype == expected.dtype
    np.testing.assert_array_equal(result, expected)
    assert not [event for event in safeops.events() if event.kind != "fallback"]


@pytest.mark.parametrize("op", ["index", "gather", "embedding", "cross_entropy"])
@pytest.mark.parametrize("options", [{}, {"mode": "defer"}, {"fallback": list(CALLS)}], ids=str)
def test_valid_input_gives_the_same_gradient(driver, op, options):
    def gradient():
        table, checked = arguments(driver, op, CALLS[op][1])
        return driver.numpy(driver.gradient(lambda value: getattr(driver, op)(value, checked), table))

    expected = gradient()
    safeops.enable(**options)
    assert expected.any()
    np.testing.assert_array_equal(gradient(), expected)


def test_a_refused_write_changes_nothing(driver):
    table, rows, values = arguments(driver, "index_put", [1, 3])
    with pytest.raises(safeops.BadIndexError), safeops.guard():
        driver.index_put(table, rows, values)
    np.testing.assert_array_equal(driver.numpy(table), TABLE)


def test_the_error_names_the_layer(driver):
    trainer = driver.Trainer()
    with pytest.raises(safeops.BadIndexError, match=r"in body\.table \(Embedding\)") as caught, safeops.guard():
        trainer.model(driver.tensor(np.array([1, 10])))
    assert caught.value.module == "body.table"


@pytest.mark.parametrize("options", [{"mode": "off"}, {"disable": "cross_entropy"}, {"devices": "cuda"}], ids=str)
def test_an_unguarded_call_fails_in_the_frameworks_own_way_and_the_same_except_catches_ours(driver, options):
    op = "cross_entropy"  # the one that every release refuses by itself
    with pytest.raises(Exception, match=r"bounds|must be in|less than") as stock, safeops.guard(**options):
        call(driver, op, CALLS[op][2])
    assert not isinstance(stock.value, safeops.SafeOpsError)
    with pytest.raises(stock.type) as ours, safeops.guard():
        call(driver, op, CALLS[op][2])
    assert isinstance(ours.value, safeops.BadIndexError)
