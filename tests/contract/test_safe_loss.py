import numpy as np
import pytest

import safeops

PREDICTED = np.ones((3, 2), np.float32)


def targets(*classes):
    return np.array([[0, label, 0.5] for label in classes], np.float32)


@pytest.fixture
def loss(driver):
    @safeops.safe_loss(labels=lambda predicted, targets: targets[:, 1], num_classes=2, ignore=(-1,))
    def detection_loss(predicted, targets):
        return (predicted / predicted[0, 0]).sum() + targets[:, 2].sum()

    return lambda *arrays: detection_loss(*map(driver.tensor, arrays))


def test_padded_float_labels_are_valid(driver, loss):
    assert driver.numpy(loss(PREDICTED, targets(0, 1, -1))) == 7.5


@pytest.mark.parametrize("label", [2, -2, 0.5])
def test_a_bad_label_is_named(loss, label):
    with pytest.raises(safeops.BadIndexError) as caught:
        loss(PREDICTED, targets(0, -1, label))
    error = caught.value
    assert (error.argument, error.value, error.position, error.valid) == ("labels", label, (2,), (0, 2))


def test_a_nan_input_is_named(loss):
    boxes = targets(0, 1)
    boxes[1, 2] = np.nan
    with pytest.raises(safeops.BadValueError, match=r"NaN at targets\[1, 2\]"):
        loss(PREDICTED, boxes)


def test_a_result_that_is_not_finite_is_refused(loss):
    with pytest.raises(safeops.BadValueError, match="result is not finite"):
        loss(PREDICTED * 0, targets(0, 1))


def test_off_checks_nothing(driver, loss, monkeypatch):
    monkeypatch.setenv("SAFEOPS_MODE", "off")
    assert np.isnan(driver.numpy(loss(PREDICTED * 0, targets(0, 7))))
