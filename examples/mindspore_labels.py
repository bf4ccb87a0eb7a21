"""A detector's loss inside a compiled training step, with labels padded by -1.

Such a loss takes a class id past the class count, or a NaN box, without a word. `safe_loss` names both.
Run with SAFEOPS_MODE=off to see them pass.
"""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import safeops

CLASSES = 2


class DetectionLoss(nn.Cell):
    @safeops.safe_loss(labels=lambda targets: targets[:, :, 0], num_classes=CLASSES, ignore=(-1,))
    def construct(self, predicted, targets):
        """Each row of `targets` is a class id and a box."""
        classes = targets[:, :, :1]
        wanted = (classes == ops.arange(CLASSES).astype(ms.float32)).astype(ms.float32)
        errors = predicted - ops.concat((wanted, targets[:, :, 1:]), -1)
        return (errors**2 * (classes >= 0)).mean()


ms.set_context(mode=ms.GRAPH_MODE)
network = nn.Dense(8, CLASSES + 4)
step = nn.TrainOneStepCell(nn.WithLossCell(network, DetectionLoss()), nn.SGD(network.trainable_params(), 0.1))
features = ms.Tensor(np.ones((1, 2, 8), np.float32))

for name, rows in {
    "padded labels": [[1, 0.5, 0.5, 0.2, 0.2], [-1, 0, 0, 0, 0]],
    "class 2 of 2": [[1, 0.5, 0.5, 0.2, 0.2], [2, 0.1, 0.1, 0.1, 0.1]],
    "a NaN box": [[1, 0.5, np.nan, 0.2, 0.2], [-1, 0, 0, 0, 0]],
}.items():
    try:
        print(f"{name}: loss {step(features, ms.Tensor([rows], ms.float32))}")
    except safeops.BadInputError as error:
        print(f"{name}: {error}")
