"""YOLO training steps on a simulated device whose IndexPut kernel faults on valid input."""

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as bce

import safeops
from tests.process import output_of, run_script

# For each argument, this runs one step of Ultralytics' own model and loss, and saves the result.
TRAIN = """
import copy, sys
import torch
from ultralytics import settings
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from safeops.testing import simulate

settings.update(sync=False)
torch.manual_seed(0)
initial = DetectionModel("yolo11n.yaml", nc=3, verbose=False)
initial.args = get_cfg()
batch = {
    "img": torch.rand(2, 3, 96, 96),
    "batch_idx": torch.tensor([0.0, 0.0, 1.0]),
    "cls": torch.tensor([[0.0], [2.0], [1.0]]),
    "bboxes": torch.tensor([[0.3, 0.3, 0.5, 0.4], [0.6, 0.6, 0.6, 0.7], [0.5, 0.5, 0.8, 0.8]]),
}
for run in sys.argv[1:]:
    device = "cpu" if run == "cpu" else "npu"
    simulate(faulting=["index_put"] if run == "faulting" else [])
    model = copy.deepcopy(initial).to(device).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loss, _ = model({name: value.to(device) for name, value in batch.items()})
    loss.sum().backward()
    optimizer.step()
    gradients = {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}
    torch.save({"loss": loss.detach().cpu(), **gradients}, f"{run}.pt")
"""


def train(folder, source, *runs):
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(folder)}
    return run_script(folder, source, *runs, MPLCONFIGDIR=str(folder), **offline)


def assert_matches_the_cpu(file, cpu_file):
    result, expected = torch.load(file), torch.load(cpu_file)
    assert (expected["loss"] > 0).all()  # the box terms are zero unless targets were matched
    assert sum(bool(gradient.any()) for gradient in expected.values()) > 200
    torch.testing.assert_close(result, expected)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, train(folder, TRAIN, "cpu", "sound", "faulting")


@pytest.mark.portable  # it runs without safeops
def test_yolo11n_matches_the_cpu_on_a_sound_device(stock):
    folder, process = stock
    assert (folder / "sound.pt").exists(), process.stderr
    assert_matches_the_cpu(folder / "sound.pt", folder / "cpu.pt")


@pytest.mark.portable  # it runs without safeops
def test_yolo11n_dies_on_a_faulting_device_without_safeops(stock):
    folder, process = stock
    assert process.returncode == 1
    assert "error code:507018" in process.stderr
    assert "fault op_name=IndexPut" in process.stderr
    assert not (folder / "faulting.pt").exists()


@pytest.mark.portable  # native/test_yolo.py takes this step on the native path
def test_one_import_takes_yolo11n_to_the_cpus_loss_and_gradients(stock, tmp_path):
    process = train(tmp_path, "import safeops.auto" + TRAIN, "faulting")
    output_of(process)
    assert "SafeOpsWarning" not in process.stderr
    assert_matches_the_cpu(tmp_path / "faulting.pt", stock[0] / "cpu.pt")


def yolov7_style_step(device, classes=(2, 0, 1, 2)):
    """The indexed reads and writes of YOLOv7's loss: strided indices, a cell matched twice, a `range`."""
    grid = torch.arange(2 * 3 * 4 * 4 * 8.0).sin().reshape(2, 3, 4, 4, 8).to(device).requires_grad_()
    matches = torch.tensor([[0, 1, 2, 3], [1, 0, 0, 1], [0, 1, 2, 3], [1, 2, 3, 0]], device=device)
    image, anchor, y, x = matches.T
    matched = grid[image, anchor, y, x]
    objectness = torch.zeros_like(grid[..., 0])
    objectness[image, anchor, y, x] = matched[:, 0].detach().sigmoid()
    wanted = torch.full_like(matched[:, 5:], 0.05)
    wanted[range(len(classes)), torch.tensor(classes, device=device)] = 0.95
    loss = bce(matched[:, 5:], wanted) + bce(grid[..., 4], objectness)
    loss.backward()
    return loss.item(), grid.grad.cpu()


def test_yolov7s_assignments_fault_without_safeops_and_match_the_cpu_with_it(simulate):
    expected = yolov7_style_step("cpu")
    npu = simulate(faulting=["index_put"])
    with pytest.raises(RuntimeError, match="507018"):
        yolov7_style_step("npu")
    npu.reset()
    with safeops.guard():
        torch.testing.assert_close(yolov7_style_step("npu"), expected)


def test_yolov7s_class_assignment_names_a_class_past_the_count(simulate):
    simulate(faulting=["index_put"])
    with safeops.guard(), pytest.raises(safeops.BadIndexError) as caught:
        yolov7_style_step("npu", classes=(2, 0, 3, 2))
    assert (caught.value.value, caught.value.position, caught.value.valid) == (3, (2,), (-3, 3))
    assert torch.ones(1, device="npu").item() == 1
