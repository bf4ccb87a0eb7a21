"""`t[key] = value` with every kind of key. On torch 1, safeops has to work out the `index_put` behind it itself."""

import contextlib
import random

import numpy as np
import pytest
import torch

import safeops
from tests.backends.torch.calls import data, with_gradients
from tests.backends.torch.reach import WRAPS, needs_dispatcher

SHAPE = (3, 4, 5)


def keys(i):
    """Each holds the index `i` for a dimension of 3, 4 or 5, so 1 is valid and 7 is not."""
    tensor, mask = torch.tensor([0, i]), torch.tensor([True, False, True])
    return [
        tensor,
        [0, i],
        range(0, i + 1, i),
        np.array([0, i]),
        np.array([[0], [i]], np.int16),
        [[0, 2], [0, i]],
        [torch.tensor(0), torch.tensor([i])],
        [0, slice(None), [i]],
        [torch.tensor([2, 0]), tensor],
        (2, tensor),
        (np.int64(2), ..., tensor),
        (torch.tensor(2), slice(1, None, 2), tensor),
        (slice(1, 3), [0, i]),
        (None, ..., None, tensor),
        (..., tensor, -1),
        (tensor, slice(None), np.array([4, -2])),
        (tensor, None, tensor),
        (tensor, 0, tensor),
        (mask, tensor),
        (mask.numpy(), ..., tensor),
        ([True, False, True], tensor),
        (torch.arange(12).reshape(3, 4) % 6 == 0, tensor),
        (True, tensor),
        (torch.tensor(True), ..., tensor),
    ]


NOTHING_TO_CHECK = [
    *(1, -1, None, ..., True, False, slice(1, None), (), (0, ..., None, slice(2)), torch.tensor(1), np.array(1)),
    *([], (0, []), (False, [1]), torch.tensor(False), torch.tensor([True, False, True]), torch.ones(SHAPE) > 0),
]
pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")


@pytest.fixture
def rewrite(device, tmp_path):
    patch = tmp_path / "rewrite.toml"
    patch.write_text(
        f'summary = "x"\nframework = "torch"\nops = ["index_put"]\ndevices = ["{device.type}"]\nremedy = "rewrite"'
    )
    return {"patches": patch, "devices": device.type}


def written(device, key, kind):
    table, selected = data(device, *SHAPE), torch.empty(SHAPE)[key].shape
    values = data(device, *{"whole": selected, "leading ones": (1, 1, *selected[-1:])}.get(kind, ()))
    target = table * 1
    target[key] = {"int": 7, "float": -0.5, "bool": True, "NumPy int": np.int32(4)}.get(kind, values)
    return with_gradients(target + 0 * values.sum(), [table, values])


@pytest.mark.parametrize("kind", ["whole", "leading ones", "scalar", "int", "float", "bool", "NumPy int"])
@pytest.mark.parametrize("how", ["raise", "defer", "rewrite"])
def test_a_valid_write_is_unchanged_with_its_gradients(device, rewrite, how, kind):
    valid = [*keys(1), *NOTHING_TO_CHECK]
    expected = [written("cpu", key, kind) for key in valid]
    with safeops.guard(**(rewrite if how == "rewrite" else {"mode": how})):
        torch.testing.assert_close([written(device, key, kind) for key in valid], expected)


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("number", range(len(keys(1))))
def test_a_bad_index_is_found_in_any_key(place, mode, number):
    table = torch.zeros(SHAPE, device=place)
    with pytest.raises(safeops.BadIndexError, match=r"index_put: index 7 at"), safeops.guard(mode=mode):
        table[keys(7)[number]] = 1.0
    assert mode == "defer" or not table.any()


def test_random_keys_under_the_rewrite_give_torchs_result_or_its_kind_of_error(device, rewrite):
    def outcome(place, key):
        table = torch.zeros(SHAPE, device=place)
        try:
            table[key] = 1
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            return type(error)
        return table.tolist()

    parts = [0, -1, 9, None, ..., True, False, slice(None), slice(1, 3), slice(0, 3, -1), [0, 2], [[1], [2]], "a"]
    parts += [np.array([1, 2, 0]), torch.tensor(2), torch.tensor([1.0]), torch.ones(4) > 0, torch.ones(3, 4) > 0]
    pick = random.Random(0)
    cases = [tuple(pick.choices(parts, k=pick.randint(1, 4))) for _ in range(500)]
    expected = [outcome("cpu", key) for key in cases]
    assert 100 < sum(isinstance(result, list) for result in expected) < 400
    safeops.enable(**rewrite)
    assert [key for key, result in zip(cases, expected) if outcome(device, key) != result] == []


def test_values_that_are_written_nowhere_still_get_a_gradient(device, rewrite):
    for rows in (3, 0):
        table, values = torch.zeros(rows, 2, device=device), data(device, 2)
        with safeops.guard(**rewrite):
            table[torch.zeros(0, dtype=torch.long, device=device)] = values
        table.sum().backward()
        assert values.grad.tolist() == [0, 0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex64, torch.uint8, torch.bool])
@pytest.mark.parametrize("accumulate", [False, True])
def test_the_rewrite_takes_every_dtype_that_index_put_does(device, rewrite, dtype, accumulate):
    def results(place):
        table, values = torch.ones(3, 2, dtype=dtype, device=place), torch.tensor([0, 2]).to(place, dtype)
        indices = torch.tensor([2, 0], device=place), torch.tensor([True, False, True], device=place)
        return [table.index_put((index,), values, accumulate).tolist() for index in indices]

    expected = results("cpu")
    with safeops.guard(**rewrite):
        assert results(device) == expected


def yolo_step(device, classes):
    """The two writes of YOLO's loss: one-hot class targets, and each matched cell's objectness."""
    logits, overlap, classes = data(device, 3, 4), data(device, 3), torch.tensor(classes).to(device)
    targets, objectness = torch.full_like(logits, 0.05), torch.zeros(2, 3, 5, 5, device=device)
    targets[range(3), classes] = 0.95
    objectness[classes % 2, classes % 3, classes, classes] = overlap
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets) + objectness.square().sum()
    return with_gradients(loss, [logits, overlap])


def test_yolos_writes_are_checked_and_never_reach_index_put_under_the_rewrite(device, rewrite):
    def profiled():
        with torch.autograd.profiler.profile() as profile:
            result = yolo_step(device, [3, 0, 1])
        return result, [event for event in profile.function_events if "index_put" in event.name]

    def is_ours(call):
        """A dispatcher kernel runs within the profiler's record of the op, and shows by what it calls."""
        return any(child.name == "aten::put_" or is_ours(child) for child in call.cpu_children)

    expected, calls = profiled()
    assert calls
    assert not any(map(is_ours, calls))
    safeops.enable(**rewrite)
    result, calls = profiled()
    torch.testing.assert_close(result, expected)
    assert not calls if WRAPS else all(map(is_ours, calls))
    with pytest.raises(safeops.BadIndexError, match=r"index 4 at indices\[1\]\[2\] is outside \[-4, 4\)") as caught:
        yolo_step(device, [3, 0, 4])
    assert "test_subscripts.py:" in caught.value.where


@needs_dispatcher
def test_the_gradient_of_a_read_is_rewritten_too(device, rewrite):
    with safeops.guard(**rewrite):
        data(device, 3)[torch.tensor([0, 2], device=device)].sum().backward()
    if [(event.kind, event.op) for event in safeops.events()] != [("rewrite", "index_put")]:
        raise IndexError("the backward pass launched index_put")


@pytest.mark.parametrize("mode", ["defer", "skip"])
@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
def test_a_bad_index_that_waits_and_is_then_read_with_updates_no_weight(place, mode):
    weight, classes = torch.nn.Parameter(torch.ones(3, device=place)), torch.tensor([0, 3], device=place)
    optimizer = torch.optim.SGD([weight], lr=1)
    with contextlib.suppress(IndexError), safeops.guard(mode=mode):
        torch.zeros(3, device=place)[classes] = 1.0
        weight[classes].sum().backward()
        optimizer.step()
    assert weight.tolist() == [1, 1, 1]
    assert "index_put" in [event.op for event in safeops.events() if event.kind == "fault"]
