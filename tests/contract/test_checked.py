"""`safeops.checked` on a plain function, in each framework."""

import math
import pickle

import numpy as np
import pytest

import safeops
from safeops import checks
from tests.contract.test_modes import BAD_ID, GOOD, train

NAN = math.nan


@safeops.checked(
    ids=checks.index("table", ignore=(-1,)),
    columns=checks.index("table", dim=-1, negative=True),
    classes=checks.index("count", ignore="padding"),
    starts=checks.offsets("table"),
    share=checks.within(0.1, 5),
)
def unchecked(table, ids=None, columns=None, *, classes=None, count=7, padding=-100, starts=None, share=None):
    """It reads none of its arguments, as a kernel that trusts them would not complain."""
    return ids


def call(driver, name, values, dtype=None):
    given = driver.tensor(np.array(values, dtype or (np.float32 if name == "share" else np.int64)))
    return unchecked(driver.tensor(np.zeros((4, 3), np.float32)), **{name: given})


@pytest.mark.parametrize(
    ("name", "good", "bad", "said"),
    [
        ("ids", [0, 3, -1], [0, 4, -1], r"index 4 at ids\[1\] is outside \[0, 4\) for dim 0 and is not the ignored -1"),
        ("ids", [[0], [1]], [[0], [-2]], r"index -2 at ids\[1, 0\]"),
        ("columns", [-3, 2], [-4, 2], r"index -4 at columns\[0\] is outside \[-3, 3\) for dim 1"),
        ("classes", [6, -100], [7, -100], r"index 7 at classes\[0\] is outside \[0, 7\) and is not the ignored -100"),
        ("starts", [0, 2, 2, 4], [0, 2, 5], r"offset 5 at starts\[2\] is outside \[0, 5\)"),
        ("starts", [0], [1, 2], r"offset 1 at starts\[0\] is not 0"),
        ("starts", [0, 3], [0, 3, 2], r"step -1 at starts\[2\] makes the offsets fall"),
        ("starts", [[0, 3], [0, 1]], [[0, 3], [1, 1]], r"offset 1 at starts\[1, 0\] is not 0"),
        ("share", [0.1, 5], [0.05, 5], r"value 0.05 at share\[0\] is outside \[0.1, 5\]"),
        ("share", [1], [1, NAN], r"value NaN at share\[1\]"),
    ],
)
def test_each_rule_refuses_what_it_should_and_names_the_place(driver, name, good, bad, said):
    call(driver, name, bad)
    safeops.enable()
    call(driver, name, good)
    with pytest.raises(safeops.BadInputError, match=f"^unchecked: {said}") as caught:
        call(driver, name, bad)
    assert (caught.value.op, caught.value.argument) == ("unchecked", name)
    assert "test_checked.py" in caught.value.where


def test_integers_of_any_width_are_checked(driver):
    safeops.enable()
    for dtype in (np.int8, np.int16, np.int32, np.uint8):
        for name in ("ids", "starts", "share"):
            with pytest.raises(safeops.BadInputError, match=" 9 at"):
                call(driver, name, [1, 9] if name == "share" else [0, 9], dtype)


def test_it_is_in_force_where_a_built_in_guard_is(driver):
    ids, table = driver.tensor(np.array([9])), driver.tensor(np.zeros((4, 3), np.float32))
    with pytest.raises(safeops.BadIndexError), safeops.guard():
        unchecked(table, ids)
    assert unchecked(table, ids) is ids
    for options in (
        {"disable": "unchecked"},
        {"disable": f"{__name__}.unchecked"},
        {"mode": "off"},
        {"devices": "xpu"},
    ):
        safeops.enable(**options)
        assert unchecked(table, ids) is ids
    assert pickle.loads(pickle.dumps(unchecked)) is unchecked


def test_the_ops_inside_it_stay_guarded(driver):
    @safeops.checked(ids=checks.index(100))
    def lookup(table, ids):
        return driver.embedding(table, ids)

    safeops.enable()
    with pytest.raises(safeops.BadIndexError, match=r"^embedding: id 9"):
        lookup(driver.tensor(np.zeros((4, 3), np.float32)), driver.tensor(np.array([9])))


@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
def test_skip_trains_as_if_the_bad_batch_was_not_there(driver, monkeypatch):
    expected = train(driver, driver.Trainer(), GOOD, GOOD)
    declared = safeops.checked(labels=checks.index("logits", dim=1))(driver.cross_entropy)
    monkeypatch.setattr(driver, "cross_entropy", declared)
    safeops.enable(mode="skip")
    trainer = train(driver, driver.Trainer(), GOOD, (BAD_ID[0][:2] * 2, [0, 3, 2, 0]), GOOD)
    np.testing.assert_equal(trainer.weights(), expected.weights())
    faults = [event.message for event in safeops.events() if event.kind == "fault"]
    assert len(faults) == 1 and "index 3 at labels[1]" in faults[0]
