"""The library's own reading of the host's gradients and buffers, for `skip`."""

import math

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import safeops
from safeops._backends.torch.native.small import Statistics, in_doubt
from tests.backends.torch.skip.training import Net, adam, batch, skips

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def library():
    safeops.enable(mode="skip")


def doubts(gradients):
    weights = [torch.empty(each.shape, dtype=each.dtype, device=each.device) for each in gradients]
    for weight, gradient in zip(weights, gradients):
        weight.grad = gradient
    left = set(map(id, in_doubt(weights)))
    return [id(weight) in left for weight in weights]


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
    assert doubts([images, images.transpose(0, 3), torch.zeros(())]) == [False] * 3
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
    "empty": lambda: torch.zeros(0),
    "lazy negative": lambda: torch._neg_view(torch.ones(2)),
}


@pytest.mark.parametrize("kind", LEFT_TO_TORCH)
def test_what_is_not_a_small_block_of_numbers_is_left_to_torch(kind):
    plain, other = torch.zeros(2), LEFT_TO_TORCH[kind]()
    assert doubts([plain, other]) == [False, True]
    copies = Statistics([other, plain])
    assert list(map(id, copies.left)) == [id(other)] and list(copies.values()) == [id(plain)]


def test_so_is_a_tensor_on_a_device(device):
    tensor, is_remote = torch.zeros(2, device=device), device.type != "cpu"
    assert doubts([tensor]) == [is_remote] and bool(Statistics([tensor])) != is_remote


def test_a_weight_with_no_gradient_is_cleared():
    assert in_doubt([torch.nn.Parameter(torch.tensor(math.nan))]) == []


def test_a_weight_that_keeps_its_gradient_elsewhere_drops_its_step():
    class Offloaded(torch.nn.Parameter):
        grad = torch.tensor([1, math.nan])

    weight = Offloaded(torch.zeros(2))
    with pytest.warns(safeops.SafeOpsWarning):
        torch.optim.SGD([weight], lr=1).step()
    assert skips() == 1 and not weight.any()


def test_copies_of_every_type_come_back_as_they_were():
    types = [torch.uint8, *FLOATS, torch.int32, torch.int64]
    tensors = [torch.arange(9).to(dtype)[part] for dtype in types for part in (slice(1, 4), 5, slice(8, None))]
    expected, copies = [tensor.clone() for tensor in tensors], Statistics(tensors)
    for tensor in tensors:
        tensor.data = tensor.zero_().new_zeros(2, 2, dtype=torch.bool)
    values = copies.values()
    torch.testing.assert_close([values[id(tensor)] for tensor in tensors], expected, rtol=0, atol=0)


def test_a_mode_is_not_asked_where_a_tensor_is():
    class Secretive(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *args, **kwargs):
            return 0

    tensor = torch.ones(2)
    with Secretive():
        copies = Statistics([tensor])
    assert copies.values()[id(tensor)].tolist() == [1, 1]


@pytest.mark.parametrize("native", ["on", "off"])
def test_a_clean_step_on_the_host_runs_no_op_for_its_gradients_and_buffers(native):
    safeops.enable(mode="skip", native=native)
    model, (ids, noise, _) = Net(), batch(0)
    optimizer = adam(model)
    with torch.profiler.profile() as forward:
        logits = model(ids, noise)
    logits.sum().backward()
    with torch.profiler.profile() as step:
        optimizer.step()
    ran = [
        any(event.name == op for event in part.events()) for op, part in (("aten::cat", forward), ("aten::sum", step))
    ]
    assert ran == [native == "off"] * 2
    assert optimizer.state and skips() == 0
