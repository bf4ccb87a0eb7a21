"""index_put through the rewrite and through the host equals the CPU's, in values and gradients."""

import random
import types
import warnings

import pytest
import torch

import safeops
from tests.backends.torch.calls import data, with_gradients

LAYOUTS = {
    "dense": lambda t: t,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "strided": lambda t: torch.stack([t, t], -1)[..., 1],
    "offset rows": lambda t: torch.cat([t, t])[len(t) :],
    "padded rows": lambda t: torch.cat([t, t[..., :1]], -1)[..., :-1],
}


@pytest.fixture(params=["rewrite", "cpu"])
def remedy(request, device, tmp_path):
    """Settings that turn the remedy on for the device under test."""
    patch = tmp_path / "remedy.toml"
    patch.write_text(
        'summary = "x"\nframework = "torch"\nops = ["index_put"]\n'
        f'devices = ["{device.type}"]\nremedy = "{request.param}"'
    )
    return {"patches": patch, "devices": device.type}


def random_case(seed):
    """A target, a key of tensors, masks and slices, and values that broadcast to what it selects."""
    pick = random.Random(seed)
    torch.default_generator.manual_seed(seed)
    shape = [pick.randint(1, 4) for _ in range(pick.randint(1, 4))]
    count, key, dim = pick.choice([0, 1, 2, 3, 3]), [], 0
    while dim < len(shape) and (not any(map(torch.is_tensor, key)) or pick.random() < 0.8):
        kind, span = pick.choice(["index", "index", "mask", "slice"]), 1
        if kind == "slice" and dim < len(shape) - 1:
            key.append(slice(None))
        elif kind == "mask":
            span = pick.randint(1, min(2, len(shape) - dim))
            size = torch.Size(shape[dim : dim + span]).numel()
            key.append((torch.randperm(size) < (count if count <= size else 1)).reshape(shape[dim : dim + span]))
        else:
            key.append(torch.randint(-shape[dim], shape[dim], pick.choice([(count,), (1,), (2, count), (2, 1)])))
        dim += span
    dtype = pick.choice([torch.float32, torch.float32, torch.float64, torch.int64, torch.bool])
    target = torch.randint(0, 9, shape).to(dtype)
    selected = list(target[tuple(key)].shape)
    sizes = [size if pick.random() < 0.7 else 1 for size in selected[pick.choice([0, 0, 1, len(selected)]) :]]
    return target, key, torch.randint(0, 9, sizes).to(dtype), pick.random() < 0.4, pick.choice(list(LAYOUTS))


def put(case, device):
    target, key, values, accumulate, layout = case
    target, values = (t.clone().to(device).requires_grad_(t.is_floating_point()) for t in (target, values))
    key = [part.to(device) if torch.is_tensor(part) else part for part in key]
    view = LAYOUTS[layout](target.clone())
    if accumulate:
        indices = [part if torch.is_tensor(part) else None for part in key]
        # Only the op itself takes None for a whole dimension.
        function = torch.index_put_ if all(map(torch.is_tensor, key)) else torch.ops.aten.index_put_
        assert function(view, indices, values, True) is view
    else:
        view[tuple(key)] = values
    whole = view if view._base is None else view._base
    result = view[tuple(key)].clone() if len(key) % 2 else view
    return [*with_gradients(result, [target, values]), whole.detach().cpu()]


def has_a_race(case):
    """Real devices leave the winner among duplicate writes open, in their own kernel as in ours."""
    target, key, _, accumulate, _ = case
    places = torch.arange(target.numel()).reshape(target.shape)[tuple(key)]
    return not accumulate and places.unique().numel() < places.numel()


@pytest.mark.parametrize("batch", range(4))
@pytest.mark.portable  # the remedies are Python on either path, and the tests below show that the gate leads to them
def test_random_writes_equal_the_cpus(request, device, remedy, batch):
    cases = {seed: random_case(seed) for seed in range(batch * 100, batch * 100 + 100)}
    if request.config.getoption("device") == "simulated":
        request.getfixturevalue("simulate")(faulting=["index_put"])
    elif device.type != "cpu":
        cases = {seed: case for seed, case in cases.items() if not has_a_race(case)}
    expected = {seed: put(case, "cpu") for seed, case in cases.items()}
    safeops.enable(**remedy)
    torch.testing.assert_close({seed: put(case, device) for seed, case in cases.items()}, expected)
    assert len({event.kind for event in safeops.events()}) <= 1  # no trial failed


def test_the_rewrite_never_launches_index_put_and_adds_one_sync_at_most(simulate):
    simulator = simulate()
    for seed in range(100):
        target, key, values, _, _ = random_case(seed)
        target, values = target.to("npu"), values.to("npu")
        key = tuple(part.to("npu") if torch.is_tensor(part) else part for part in key)
        syncs = []
        for mode in ("off", "raise", "raise"):  # the first rewrite of each dtype waits for its trial as well
            simulator.reset()
            with safeops.guard(mode=mode):
                target[key] = values
            syncs.append(simulator.syncs)
        assert syncs[2] <= syncs[0] + 1, seed
        assert not [kernel for kernel in simulator._launches if "index_put" in kernel or "index_copy" in kernel], seed


def test_a_masked_write_keeps_infinities_elsewhere(device, remedy):
    target = torch.tensor([float("inf"), 1.0, float("-inf")], device=device)
    with safeops.guard(**remedy):
        target[target == 1] = torch.tensor(5.0, device=device)
    assert target.tolist() == [float("inf"), 5, float("-inf")]


def test_values_from_elsewhere_in_the_same_memory(device, remedy):
    table = torch.arange(6.0, device=device).reshape(3, 2)
    with safeops.guard(**remedy):
        table[:, 0][torch.tensor([2, 0, 1], device=device)] = table[:, 1]
    assert table.tolist() == [[3, 1], [5, 3], [1, 5]]


@pytest.mark.parametrize(
    ("key", "values"),
    [
        (lambda d: torch.ones(2, dtype=torch.bool, device=d), lambda d: torch.ones((), device=d)),
        (lambda d: torch.tensor([0, 1], device=d), lambda d: torch.ones(3, 3, device=d)),
        (lambda d: (torch.tensor([0, 1], device=d), torch.tensor([0, 1, 2], device=d)), lambda d: 1.0),
        (lambda d: torch.tensor([0, 1], device=d), lambda d: torch.ones(2, 3, dtype=torch.float64, device=d)),
    ],
)
def test_a_malformed_write_raises_what_torch_raises(device, remedy, key, values):
    with pytest.raises((IndexError, RuntimeError)) as stock:
        torch.zeros(3, 3)[key("cpu")] = values("cpu")
    with pytest.raises(stock.type), safeops.guard(**remedy):
        torch.zeros(3, 3, device=device)[key(device)] = values(device)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("masks", [1, 2])
@pytest.mark.parametrize("values", [[3.0], [3.0, 4.0]])
def test_a_uint8_mask_warns_as_often_as_in_torch(device, remedy, accumulate, masks, values):
    def outcome(place):
        table, mask = torch.ones(3, 3, 2, device=place), torch.tensor([1, 0, 1], dtype=torch.uint8, device=place)
        source = torch.tensor(values, device=place).expand(2, 2)[: len(values)]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            table.index_put_((mask,) * masks, source if masks == 2 else source[:, None], accumulate)
        return table.tolist(), [str(warning.message)[:40] for warning in caught]

    expected = outcome("cpu")
    assert len(expected[1]) == masks
    with safeops.guard(**remedy):
        assert outcome(device) == expected


def test_the_rewrite_stays_on_the_device_when_algorithms_must_be_deterministic(simulate):
    table, rows = torch.zeros(3, 2, device="npu"), torch.tensor([2, 0], device="npu")
    torch.use_deterministic_algorithms(True)
    try:
        with safeops.guard():
            table[rows] = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device="npu")
    finally:
        torch.use_deterministic_algorithms(False)
    assert (table.tolist(), [event.kind for event in safeops.events()]) == ([[3, 4], [0, 0], [1, 2]], ["rewrite"])


@pytest.fixture
def torch_npu_1_11(monkeypatch):
    """Host tensors with two quirks of torch_npu's branch v1.11.0-5.0.rc1, as its source has them."""

    def index_copy_(tensor, dim, index, source):  # IndexCopyKernelNpu.cpp
        for step, place in enumerate(index.tolist()):
            if tensor.dim() > 1:
                tensor.select(dim, place).copy_(source.select(dim, step))
            else:
                tensor[step] = source[place]
        return tensor

    def storage(tensor):  # utils/tensor_methods.py
        return types.SimpleNamespace(size=tensor.numel)

    def install():
        monkeypatch.setattr(torch.Tensor, "index_copy_", index_copy_)
        monkeypatch.setattr(torch.Tensor, "storage", storage)

    return install


@pytest.fixture
def host_rewrite(tmp_path):
    patch = tmp_path / "host.toml"
    patch.write_text('summary = "x"\nframework = "torch"\nops = ["index_put"]\ndevices = ["cpu"]\nremedy = "rewrite"')
    return patch


def ota_loss():
    """The two writes of YOLOv7's OTA loss. The first has strided indices, and names one cell twice."""
    matches = torch.tensor([[0, 1, 2, 3], [1, 0, 4, 4], [0, 1, 2, 3], [1, 2, 0, 1]])
    logits, overlap = data("cpu", 4, 5), data("cpu", 4)
    objectness, targets = torch.zeros(2, 3, 5, 5), torch.full_like(logits, 0.05)
    objectness[tuple(matches.unbind(1))] = overlap
    targets[range(4), matches[:, 2]] = 0.95
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets) + objectness.square().sum()
    return [objectness.detach(), targets, *with_gradients(loss, [logits, overlap])]


def test_yolov7s_writes_are_right_with_the_quirks_of_torch_npu_for_torch_1_11(torch_npu_1_11, host_rewrite):
    expected = [tensor.tolist() for tensor in ota_loss()]
    safeops.enable(patches=host_rewrite)
    torch_npu_1_11()
    assert torch.zeros(3).index_copy_(0, torch.tensor([1, 2, 0]), torch.arange(3.0)).tolist() == [1, 2, 0]  # not 2 0 1
    assert not hasattr(torch.zeros(1).storage(), "data_ptr")
    assert [tensor.tolist() for tensor in ota_loss()] == expected
    assert {event.kind for event in safeops.events()} == {"rewrite"}


def test_a_write_arrives_where_as_strided_gives_a_copy(host_rewrite, monkeypatch):
    """As torch_npu's does for a five-dimensional layout that is given another number of dimensions."""
    view = torch.Tensor.as_strided
    monkeypatch.setattr(torch.Tensor, "as_strided", lambda t, *args: view(t.clone() if t.dim() == 5 else t, *args))
    table = torch.zeros(2, 1, 1, 1, 2)
    table.as_strided((4,), (1,)).fill_(9)
    with safeops.guard(patches=host_rewrite):
        table[torch.tensor([1])] = torch.tensor([3.0, 4.0])
    assert table.flatten().tolist() == [0, 0, 3, 4]


def test_a_wrong_put_fails_the_trial_in_any_release(host_rewrite, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "put_", lambda tensor, *_: tensor)
    expected = ota_loss()
    with safeops.guard(patches=host_rewrite):
        torch.testing.assert_close(ota_loss(), expected)
    assert "fallback" in {event.kind for event in safeops.events()}
