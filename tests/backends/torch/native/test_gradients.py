"""The library's own reading of the host's gradients, for `skip`."""

import math

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import safeops
from safeops._backends.torch.native.gradients import in_doubt
from tests.backends.torch.skip.training import Net, adam, batch, loss_of, skips

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def library():
    safeops.enable(mode="skip")


def doubts(tensors):
    left = set(map(id, in_doubt(tensors)))
    return [id(tensor) in left for tensor in tensors]


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_sign_and_exponent_is_judged_as_torch_judges_it(dtype):
    integer = {8: torch.int64, 4: torch.int32, 2: torch.int16}[dtype.itemsize]
    shift = 8 * dtype.itemsize - 12
    leading = torch.arange(-2048, 2048) << shift
    values = torch.cat([leading, leading + 1, leading + (2**shift - 1)]).to(integer).view(dtype)
    assert doubts(values.split(1)) == (~values.isfinite()).tolist()
    assert doubts([values[values.isfinite()]]) == [False]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("length", [1, 7, 32, 75])
def test_every_element_is_read_and_none_of_its_neighbours(dtype, length):
    rows = torch.full((length + 2, length + 2), torch.finfo(dtype).min, dtype=dtype).fill_diagonal_(-math.inf)
    assert doubts([row[1:-1] for row in rows]) == [False, *[True] * length, False]


def test_a_gradient_in_any_order_of_dimensions_is_read():
    images = torch.zeros(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert doubts([images, images.transpose(0, 3), torch.zeros(0, 3), torch.zeros(())]) == [False] * 4
    images[-1, -1, -1, -1] = math.nan
    assert doubts([images, images.transpose(0, 3)]) == [True] * 2


def freed():
    tensor = torch.zeros(64)
    tensor.untyped_storage().resize_(0)
    return tensor


LEFT_TO_TORCH = {
    "strided": lambda: torch.zeros(8)[::2],
    "expanded": lambda: torch.zeros(1).expand(8),
    "large": lambda: torch.zeros(2**20),
    "complex": lambda: torch.zeros(2, dtype=torch.complex64),
    "float8": lambda: torch.zeros(2, dtype=torch.float8_e4m3fn),
    "sparse": lambda: torch.zeros(2).to_sparse(),
    "meta": lambda: torch.zeros(2, device="meta"),
    "wrapper": lambda: TwoTensor(torch.zeros(2), torch.zeros(2)),
    "lazy zero": lambda: torch._efficientzerotensor(2),
    "freed": freed,
}


@pytest.mark.parametrize("kind", LEFT_TO_TORCH)
def test_what_is_not_a_small_block_of_floats_stays_in_doubt(kind):
    assert doubts([torch.zeros(2), LEFT_TO_TORCH[kind]()]) == [False, True]


def test_a_gradient_on_a_device_stays_in_doubt(device):
    assert doubts([torch.zeros(2, device=device)]) == [device.type != "cpu"]


def test_a_subclass_is_not_asked_where_its_memory_is():
    class Secretive(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            return 0

    assert doubts([torch.tensor([value]).as_subclass(Secretive) for value in (1.0, math.nan)]) == [False, True]


@pytest.mark.parametrize("native", ["on", "off"])
def test_a_clean_step_on_the_host_runs_no_op_for_its_gradients(native):
    safeops.enable(mode="skip", native=native)
    model = Net()
    optimizer = adam(model)
    loss_of(model, batch(0)).backward()
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert any(event.name == "aten::sum" for event in profile.events()) == (native == "off")
    assert optimizer.state and skips() == 0
