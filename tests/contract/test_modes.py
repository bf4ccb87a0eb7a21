"""A bad batch never reaches the weights, in any mode or framework."""

import numpy as np
import pytest

import safeops

GOOD = ([1, 2, 3, 4], [0, 1, 2, 0])
BAD_LABEL = ([5, 6, 7, 8], [0, 3, 2, 0])
BAD_ID = ([5, 6, 10, 8], [0, 1, 2, 0])


def train(driver, trainer, *batches):
    for batch in batches:
        trainer.step(*(driver.tensor(np.array(part, np.int64)) for part in batch))
    return trainer


@pytest.mark.parametrize("mode", ["raise", "async", "defer"])
@pytest.mark.parametrize(("batch", "op", "value"), [(BAD_LABEL, "cross_entropy", 3), (BAD_ID, "embedding", 10)])
def test_a_bad_batch_raises_once_and_updates_no_weight(driver, mode, batch, op, value):
    safeops.enable(mode=mode)
    trainer = train(driver, driver.Trainer(), GOOD)
    before = trainer.weights()
    with pytest.raises(safeops.BadIndexError) as caught:
        train(driver, trainer, batch)
    assert (caught.value.op, caught.value.value) == (op, value)
    np.testing.assert_equal(trainer.weights(), before)
    safeops.check()
    assert not np.array_equal(train(driver, trainer, GOOD).weights()[-1], before[-1])


def test_the_framework_is_usable_after_several_refused_steps(driver):
    safeops.enable()
    for _ in range(3):
        trainer = train(driver, driver.Trainer(), GOOD)
        with pytest.raises(safeops.BadIndexError):
            train(driver, trainer, BAD_LABEL)
        train(driver, trainer, GOOD).weights()
    assert driver.numpy(driver.tensor(np.eye(2, dtype=np.float32))[1]).tolist() == [0, 1]


@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
def test_skip_trains_as_if_the_bad_batches_were_not_there(driver):
    expected = train(driver, driver.Trainer(), GOOD, GOOD, GOOD)
    safeops.enable(mode="skip")
    trainer = train(driver, driver.Trainer(), GOOD, BAD_LABEL, GOOD, BAD_ID, GOOD)
    np.testing.assert_equal(trainer.weights(), expected.weights())
    np.testing.assert_equal(trainer.buffers(), expected.buffers())
    assert sum(event.count for event in safeops.events() if event.kind == "skip") == 2


@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
def test_skip_gives_up_on_a_broken_data_set(driver):
    safeops.enable(mode="skip", max_skips=3)
    trainer = train(driver, driver.Trainer(), BAD_LABEL, BAD_LABEL, GOOD, BAD_ID, BAD_LABEL)
    with pytest.raises(safeops.BadIndexError, match="SAFEOPS_MAX_SKIPS") as caught:
        train(driver, trainer, BAD_LABEL)
    assert caught.value.op == "embedding"


@pytest.mark.parametrize("mode", ["raise", "async", "defer"])
def test_a_refused_write_spoils_no_other_place(driver, mode):
    table, ones = (driver.tensor(np.full(shape, fill, np.float32)) for shape, fill in (((4, 2), 0), ((2, 2), 1)))
    safeops.enable(mode=mode)
    with pytest.raises(safeops.BadIndexError, match="99"):
        driver.index_put(table, driver.tensor(np.array([0, 99])), ones)
        safeops.check()
    assert not driver.numpy(table).any()
    assert driver.numpy(driver.index_put(table, driver.tensor(np.array([0, 2])), ones))[:, 0].tolist() == [1, 0, 1, 0]
