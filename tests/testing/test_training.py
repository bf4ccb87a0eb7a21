"""Ordinary torch programs run on the device unchanged."""

import copy
import io
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def convolutional():
    return nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.SiLU(), nn.MaxPool1d(2), nn.Linear(2, 3))


def train(model, device, make_optimizer):
    model = copy.deepcopy(model).to(device)
    optimizer = make_optimizer(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        output = model(torch.arange(32.0, device=device).sin().reshape(2, 4, 4))
        (output[0] if isinstance(output, tuple) else output)[..., 0].square().mean().backward()
        optimizer.step()
    return model.cpu().state_dict()


@pytest.mark.parametrize(
    ("make_model", "make_optimizer"),
    [
        (convolutional, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, foreach=True)),
        (lambda: nn.Linear(4, 4), torch.optim.AdamW),
        (lambda: nn.Linear(4, 4), lambda p: torch.optim.Adam(p, fused=True)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), lambda p: torch.optim.SGD(p, 0.1)),
        (lambda: nn.LSTM(4, 3), lambda p: torch.optim.SGD(p, 1)),
        (lambda: nn.GRU(4, 3), lambda p: torch.optim.SGD(p, 1)),
    ],
)
def test_training_matches_the_cpu(make_model, make_optimizer):
    torch.manual_seed(0)
    model = make_model()
    torch.testing.assert_close(train(model, "npu", make_optimizer), train(model, "cpu", make_optimizer))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_lowers_matmuls_and_keeps_losses_in_float32(dtype):
    with torch.autocast("npu", dtype=dtype):
        output = nn.Linear(2, 2).to("npu")(torch.ones(1, 2, device="npu"))
        loss = F.cross_entropy(output, torch.tensor([0], device="npu"))
    assert (output.dtype, loss.dtype) == (dtype, torch.float32)


def test_host_autocast_leaves_the_device_alone():
    ones = torch.ones(2, 2, device="npu")
    with torch.autocast("cpu"):
        assert (ones @ ones).dtype == torch.float32


def test_a_gradient_scaler_skips_the_step_that_overflows():
    weight = nn.Parameter(torch.ones(1, device="npu"))
    optimizer, scaler = torch.optim.SGD([weight], 0.5), torch.amp.GradScaler("npu", init_scale=8)
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.item(), scaler.get_scale()) == (0.5, 4)


def test_backward_runs_on_another_thread():
    threads = []
    leaf = torch.ones(1, device="npu", requires_grad=True)
    leaf.register_hook(lambda grad: threads.append(threading.get_ident()))
    (leaf * 2).backward()
    assert len(threads) == 1
    assert threads[0] != threading.get_ident()


def test_an_error_in_a_custom_backward_reaches_the_caller():
    class Failing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            return value.clone()

        @staticmethod
        def backward(ctx, grad):
            raise KeyError("from backward")

    leaf = torch.ones(1, device="npu", requires_grad=True)
    for reentrant in (False, True):
        with pytest.raises(KeyError, match="from backward"):
            checkpoint(Failing.apply, leaf, use_reentrant=reentrant).backward()


def test_the_device_has_its_own_seeded_random_stream():
    torch.manual_seed(7)
    first, second, host = torch.rand(4, device="npu"), torch.rand(4, device="npu"), torch.rand(4)
    torch.manual_seed(7)
    assert torch.equal(torch.rand(4), host)
    assert torch.equal(torch.rand(4, device="npu"), first)
    assert not torch.equal(first, second)


def test_checkpointing_replays_dropout():
    leaf = torch.ones(64, device="npu", requires_grad=True)
    output = checkpoint(F.dropout, leaf, use_reentrant=False)
    output.sum().backward()
    assert torch.equal(leaf.grad, output)


def test_views_share_memory_even_after_a_resize():
    base = torch.zeros(4, device="npu")
    bits = base.view(torch.int32)[1:]
    base.resize_(2, 2).t()[1, 0] = 1.0
    assert bits.tolist() == [0x3F800000, 0, 0]
    base.resize_(10_000)[2] = 1.0
    assert bits.tolist() == [0x3F800000, 0x3F800000, 0]


def test_out_is_resized():
    out = torch.empty(0, device="npu")
    assert torch.add(torch.ones(3, device="npu"), 1, out=out) is out
    assert out.tolist() == [2, 2, 2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32])
def test_python_numbers_promote_as_on_the_cpu(dtype):
    def compute(device):
        numbers = torch.arange(4, device=device).to(dtype)
        return [result.cpu() for result in (numbers % 3, numbers % 1.5, 2**numbers, numbers * 0.1)]

    torch.testing.assert_close(compute("npu"), compute("cpu"))


def test_a_lazy_conjugate_can_be_copied():
    conjugate = torch.tensor([1 + 2j], device="npu").conj()
    assert (conjugate.cpu().tolist(), conjugate.imag.cpu().tolist()) == ([1 - 2j], [-2])


def test_inference_mode_and_a_default_device_work():
    with torch.inference_mode(), torch.device("npu"):
        result = torch.arange(3.0).add_(1)[torch.tensor([2])]
    assert repr(result) == "tensor([3.], device='npu:0')"


def test_tensors_can_be_copied_saved_and_loaded():
    original = torch.arange(3.0, device="npu")
    file = io.BytesIO()
    torch.save(original, file)
    file.seek(0)
    copies = [torch.load(file), copy.deepcopy(original)]
    original.zero_()
    assert [(copied.device.type, copied.tolist()) for copied in copies] == [("npu", [0, 1, 2])] * 2


def test_a_loader_may_ask_for_pinned_memory():
    loader = torch.utils.data.DataLoader(range(2), pin_memory=True)
    assert [batch.to("npu", non_blocking=True).item() for batch in loader] == [0, 1]
