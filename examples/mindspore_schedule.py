"""A learning-rate table that is read, and then trained, outside its range, in graph mode.

On Ascend, the logger's read of step -1 kills the run with a GatherV2 error (507011). Here it gets the first rate
and a warning. The second epoch has no rates left, which is an error; try again with SAFEOPS_SCHEDULE=hold.
"""

import mindspore as ms
import numpy as np
from mindspore import nn

import safeops.auto


class RateLogger(ms.Callback):
    def on_train_step_begin(self, run_context):
        optimizer = run_context.original_args().optimizer
        last_step = optimizer.global_step - 1
        rate = optimizer.learning_rate(last_step)
        print(f"step {last_step.asnumpy().item()}: rate {rate.asnumpy().item():.2g}")


ms.set_context(mode=ms.GRAPH_MODE)
network = nn.Dense(2, 1)
optimizer = nn.SGD(network.trainable_params(), learning_rate=[0.4, 0.2, 0.1])
three_batches = ms.dataset.NumpySlicesDataset((np.ones((3, 4, 2), np.float32), np.ones((3, 4, 1), np.float32)))

try:
    ms.Model(network, nn.MSELoss(), optimizer).train(2, three_batches, callbacks=RateLogger())
except safeops.ScheduleError as error:
    print(error)
