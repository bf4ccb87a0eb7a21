"""The main job: a YOLO11n training step under `import safeops.auto`, on the native path."""

import torch

from tests.backends.torch.test_yolo import TRAIN, train
from tests.process import output_of

NATIVE = """
import os
os.environ["SAFEOPS_DISABLE"] = "ascend-index-put"
import safeops.auto
from safeops._core.runtime import pipeline
from tests.backends.torch.native.stand_in import attach

driver, entered, call = attach(), [], pipeline.Plan.call
pipeline.Plan.call = lambda plan, *args: entered.append(plan.guard.op) or call(plan, *args)
"""
BAD_LABEL = """
print(entered, driver.panel.launches > 20, driver.panel.refusals)
pipeline.Plan.call = call
batch["cls"][1] = 3
for mode in ("raise", "defer"):
    for device in ("cpu", "npu"):
        safeops.enable(mode=mode)
        try:
            model.to(device).criterion = None
            model({name: value.to(device) for name, value in batch.items()})[0].sum().backward()
            optimizer.step()
        except safeops.BadIndexError as error:
            print(error.value, error.valid[1], error.device, "ultralytics" in str(error))
print(torch.ones(1, device="npu").item())
"""


def test_yolo11n_has_stocks_loss_and_gradients_and_a_bad_label_is_named(tmp_path, simulate):
    stock, native = tmp_path / "stock", tmp_path / "native"
    stock.mkdir(), native.mkdir()
    output_of(train(stock, TRAIN, "cpu", "sound"))
    printed = output_of(train(native, NATIVE + TRAIN + BAD_LABEL, "cpu", "sound")).splitlines()
    assert printed[-6:] == ["[] True 0", *["3 3 cpu True", "3 3 npu:0 True"] * 2, "1.0"]
    for run in ("cpu.pt", "sound.pt"):
        torch.testing.assert_close(torch.load(native / run), torch.load(stock / run), rtol=0, atol=0)
