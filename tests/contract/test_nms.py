import numpy as np

import safeops

BOXES = np.array([[0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30], [0, 0, 10, 11]], np.float32)
SCORES = np.array([0.8, 0.9, 0.5, 0.7], np.float32)


def test_nms_returns_the_frameworks_own_tensor(driver):
    boxes = driver.tensor(BOXES)
    kept = safeops.ops.nms(boxes, driver.tensor(SCORES), 0.5)
    assert isinstance(kept, type(boxes))
    assert driver.numpy(kept).dtype == np.int64
    assert driver.numpy(kept).tolist() == [1, 2]


def test_batched_nms_keeps_classes_apart(driver):
    kept = safeops.ops.batched_nms(*map(driver.tensor, (BOXES, SCORES, np.array([0, 0, 0, 5]))), 0.5)
    assert driver.numpy(kept).tolist() == [1, 3, 2]
