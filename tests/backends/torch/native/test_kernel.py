"""The kernel and the gate's own scan give the portable checks' answers, whatever the type and the layout."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torchvision import ops

import safeops
from safeops._backends.torch.native import cuda
from safeops._core.runtime import pipeline
from tests.backends.torch.native.test_gate import NO_REMEDY, python_kernels

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def outcome(call, **settings):
    try:
        with safeops.guard(**settings, **NO_REMEDY):
            call()
    except safeops.BadInputError as error:
        return type(error), str(error), repr(vars(error))
    return None


def assert_paths_agree(call, is_bad):
    for mode in ("raise", "defer"):
        native, portable = [outcome(call, mode=mode, native=choice) for choice in ("on", "off")]
        assert native == portable
        assert (native is not None) == is_bad
        if not is_bad:  # Python would hide a gate that suspects too much
            with python_kernels() as entered:
                outcome(call, mode=mode, native="on")
            assert entered == []


def laid_out(values, rng):
    """A view of them that is permuted, strided or expanded."""
    order = rng.sample(range(values.dim()), values.dim())
    view = values.permute(order)[..., :: rng.choice([1, 2])]
    return view.expand([rng.choice([1, 3]) if size == 1 else size for size in view.shape])


@pytest.mark.parametrize("seed", range(60))
def test_indices_of_any_layout(place, seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 1, 2, 3, 7, 12]) for _ in range(rng.randint(1, 4))]
    numbers = [rng.randrange(-9, 9) for _ in range(math.prod(shape))]
    for _ in range(rng.choice([0, 2, 9])):
        start = rng.randrange(len(numbers))
        numbers[start : start + 1] = [rng.choice([9, 10, -10, 2**31 - 1, -(2**31)])]
    ids = laid_out(torch.tensor(numbers, dtype=rng.choice([torch.int32, torch.int64])).view(shape).to(place), rng)
    table, on_host = torch.arange(9.0).to(place), ids.cpu()
    good = (on_host >= -9) & (on_host < 9)
    assert_paths_agree(lambda: table[ids], not good.all())
    for native in ("on", "off"):
        safeops.enable(mode="defer", native=native)
        found = table[ids]
        safeops.disable()
        assert torch.equal(found.cpu()[good], table.cpu()[on_host[good]])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "value", [0.0, -0.0, 1e-7, 1.0, "above 1", "below 0", math.inf, -math.inf, math.nan, -math.nan]
)
def test_probabilities_at_the_edges_of_each_type(device, dtype, value):
    edges = {"above 1": 1 + torch.finfo(dtype).eps, "below 0": -torch.finfo(dtype).smallest_normal / 4}
    values = torch.tensor([0.5, edges.get(value, value)], dtype=dtype)
    is_bad, predicted = not 0 <= values[1] <= 1, values.to(device)
    assert_paths_agree(lambda: F.binary_cross_entropy(predicted, torch.zeros_like(predicted)), is_bad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("images", [3, 2051])
@pytest.mark.parametrize("image", [-1, -0.0, 2.5, 3, 2050, 2052, math.nan])
def test_a_column_of_batch_indices(place, dtype, images, image):
    features = torch.zeros(images, 1, 2, 2, dtype=dtype).to(place)
    boxes = torch.tensor([[0, -5, 0, 9000, 1], [image, 0, 0, 1, 1]], dtype=dtype).to(place)
    assert_paths_agree(lambda: ops.roi_pool(features, boxes, 1), not 0 <= image < images)


@pytest.mark.parametrize("changes", [{}, {0: 1}, {0: -1}, {600: 5}, {1199: 2400}, {1199: 2401}, {3: 0, 900: 0}])
def test_offsets_across_several_blocks(place, changes):
    starts = torch.arange(1200) * 2
    for position, value in changes.items():
        starts[position] = value
    ids, table = torch.ones(2400, dtype=torch.long, device=place), torch.ones(9, 2, device=place)
    assert_paths_agree(lambda: F.embedding_bag(ids, table, starts.to(place)), changes not in ({}, {1199: 2400}))


@pytest.mark.parametrize(("starts", "is_bad"), [([1, 2], False), ([2, 1], True), ([-1, 2], True)])
def test_offsets_with_cudas_range_may_start_anywhere(device, monkeypatch, starts, is_bad):
    as_on = pipeline.as_on
    monkeypatch.setattr(pipeline, "as_on", lambda backend, guard, _: as_on(backend, guard, "cuda"))
    monkeypatch.setattr("safeops.testing._simulator.Simulator._fault", lambda *_: None)  # it has the CPU's range
    ids, table = torch.ones(3, dtype=torch.long, device=device), torch.ones(9, 2, device=device)
    assert_paths_agree(lambda: F.embedding_bag(ids, table, torch.tensor(starts).to(device)), is_bad)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
@pytest.mark.parametrize(("label", "ignored"), [(156, -100), (255, 255), (255, -1), (2, 0), (3, 0)])
def test_labels_and_the_ignored_one(device, dtype, label, ignored):
    scores, labels = torch.zeros(2, 3, device=device), torch.tensor([1, label], dtype=dtype).to(device)
    assert_paths_agree(lambda: F.cross_entropy(scores, labels, ignore_index=ignored), label not in (2, ignored))


def test_a_sequence_that_is_too_long_gets_its_hint(device):
    table, positions = torch.ones(1000, 1, device=device), torch.arange(1500).to(device)
    assert_paths_agree(lambda: F.embedding(positions, table), True)
    assert "the largest 1499" in outcome(lambda: F.embedding(positions, table), mode="defer")[1]


def test_more_values_than_the_grid_has_threads(device):
    ids = torch.zeros(1024 * 512 + 9, dtype=torch.int32)
    ids[-2:] = 5
    error = outcome(lambda: torch.ones(5, device=device)[ids.to(device)].cpu(), mode="defer")
    assert f"index 5 at indices[0][{len(ids) - 2}]" in error[1] and "(2 of" in error[1]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [-1e4, math.inf, -math.inf, math.nan, -math.nan])
def test_a_loss_takes_infinite_input_and_gives_only_finite_results(device, dtype, value):
    values, zero = torch.tensor([1, value], dtype=dtype).to(device), torch.zeros((), device=device)
    for loss, is_bad in [(lambda x: zero, math.isnan(value)), (lambda x: values, not math.isfinite(value))]:
        call = safeops.safe_loss(loss)
        native, portable = [outcome(lambda c=call: c(values), mode="defer", native=way) for way in ("on", "off")]
        assert native == portable and (native is not None) == is_bad


@pytest.mark.parametrize("native", ["on", "off"])
def test_a_suspect_does_not_hide_a_later_fault(device, native):
    boxes = torch.tensor([[0, 0, 1, math.nan]], device=device)
    with pytest.warns(safeops.SafeOpsWarning, match="NaN at boxes"), pytest.raises(safeops.BadIndexError):  # noqa: SIM117
        with safeops.guard(mode="defer", native=native):
            ops.nms(boxes, boxes[:, 0], 0.5)
            boxes.take(torch.tensor([4], device=device))


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (9, 0), (12, 0)])
def test_nvrtc_compiles_the_kernel(capability):
    image = cuda.machine_code(*capability)
    assert image.startswith(b"\x7fELF") and b".text.check\0" in image
