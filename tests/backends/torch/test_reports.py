"""Mistakes met in public bug reports, each with the outcome that a user should get."""

import math

import pytest
import torch
import torch.nn.functional as F
from torchvision import ops

import safeops


@pytest.fixture
def on(place):
    """Puts a list on the device under test, with safeops enabled for that device alone."""
    safeops.enable(devices=place.type)
    return lambda values, dtype=None: torch.as_tensor(values, dtype=dtype).to(place)


def refusal(call, *args, **kwargs):
    with pytest.raises(safeops.BadInputError) as caught:
        call(*args, **kwargs)
    error = caught.value
    return f"{error.argument}{list(error.position)}", error.value, error.count, error.valid, str(error)


def test_a_token_added_without_resizing_the_table(on):
    *facts, message = refusal(F.embedding, on([[4, 9, 17, 2], [31, 8, 50, 0]]), on(torch.ones(50, 4)))
    assert facts == ["input[1, 2]", 50, 1, (0, 50)]
    assert "resize the embedding" in message


def test_bag_ids_numbered_from_one(on):
    facts = refusal(F.embedding_bag, on([1, 4, 2, 8]), on(torch.ones(8, 2)), on([0, 2]))
    assert facts[:4] == ("input[3]", 8, 1, (0, 8))


def test_a_mask_saved_as_0_and_255(on):
    *facts, message = refusal(F.cross_entropy, on(torch.zeros(1, 2, 3, 3)), on([[[0, 0, 0], [0, 0, 255], [0, 0, 0]]]))
    assert facts == ["target[0, 1, 2]", 255, 1, (0, 2)]
    assert "-100" in message
    assert "0/255" in message


def test_padding_labelled_minus_one(on):
    logits, labels = on(torch.zeros(4, 5)), on([2, -1, 4, -1])
    *facts, message = refusal(F.cross_entropy, logits, labels)
    assert facts == ["target[1]", -1, 2, (0, 5)]
    assert "ignore_index=-1" in message
    assert F.cross_entropy(logits, labels, ignore_index=-1).item() == pytest.approx(math.log(5))


def test_a_class_count_equal_to_the_largest_label(on):
    assert refusal(F.one_hot, on([0, 4, 2]), num_classes=4)[:4] == ("input[1]", 4, 1, (0, 4))


def test_class_ids_from_one_used_as_columns(on):
    *facts, message = refusal(on(torch.zeros(3, 3)).__setitem__, (on([0, 1, 2]), on([1, 2, 3])), 1.0)
    assert facts == ["indices[1][2]", 3, 1, (-3, 3)]
    assert "for dim 1" in message


def test_a_missing_sigmoid(on):
    *facts, message = refusal(F.binary_cross_entropy, on([0.25, -1.5, 2.0]), on([1.0, 1.0, 1.0]))
    assert facts == ["input[1]", -1.5, 2, (0, 1)]
    assert "sigmoid" in message


def test_class_ids_as_binary_targets_warn_inside_safe_loss_only(on):
    arguments = on([2.0, 2.0, 2.0]), on([0.0, 1.0, 3.0])
    expected = F.binary_cross_entropy_with_logits(*arguments).item()
    assert safeops.events() == []
    with pytest.warns(safeops.SafeOpsWarning, match=r"3\.0 at target\[2\] is outside \[0, 1\]"):
        assert safeops.safe_loss(F.binary_cross_entropy_with_logits)(*arguments).item() == expected


def test_half_logits_that_overflow_before_sampling(on):
    logits = on([[1.0, 2.0, 3.0], [5.0, 900.0, 7.0]], torch.float16)
    place, value, count, _, message = refusal(torch.multinomial, (logits / 0.01).float().softmax(-1), 1)
    assert (place, math.isnan(value), count) == ("input[1, 0]", True, 3)
    assert "finite and >= 0" in message
    assert torch.multinomial((logits.float() / 0.01).softmax(-1), 1)[1].item() == 1


def test_more_placeholders_than_features(on):
    slots = on([[False], [True], [True], [True], [False]])
    message = refusal(on(torch.zeros(5, 4)).masked_scatter, slots, on(torch.ones(2, 4)))[-1]
    assert "the mask selects 12 elements, but the source holds 8" in message


def test_a_longer_source_is_legal(on):
    result = on(torch.zeros(3, 2)).masked_scatter(on([[True], [False], [True]]), on([[0.0, 1, 2], [3, 4, 5]]))
    assert result.tolist() == [[0, 1], [0, 0], [2, 3]]


@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
def test_a_host_tensor_with_a_device_mask(on):
    picked = torch.tensor([0.0, 1.0, 2.0, 2.0])[on([True, False, True, True])]
    assert (picked.tolist(), picked.device.type) == ([0, 2, 2], "cpu")


def test_half_rows_assigned_through_a_mask(on):
    table = on(torch.zeros(4, 2), torch.float16)
    table[on([False, True, False, True])] = on([[1, 2], [3, 4]], torch.float16)
    assert table.tolist() == [[0, 0], [1, 2], [0, 0], [3, 4]]


@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_boxes_whose_area_or_class_shift_overflows_half(on, dtype):
    scores = on([0.9, 0.8, 0.7], dtype)
    kept = ops.nms(on([[0, 0, 512, 512], [8, 8, 520, 520], [640, 640, 704, 704]], dtype), scores, 0.5)
    assert (kept.tolist(), kept.device) == ([0, 2], scores.device)
    boxes = on([[900, 900, 996, 996], [904, 904, 1000, 1000], [0, 0, 40, 40]], dtype)
    assert ops.batched_nms(boxes, scores, on([79, 79, 0]), 0.5).tolist() == [0, 2]


def test_unguarded_half_nms_fails():
    with pytest.raises(RuntimeError, match="not implemented for 'Half'"), safeops.guard(mode="off"):
        ops.nms(torch.ones(1, 4).half(), torch.ones(1).half(), 0.5)
