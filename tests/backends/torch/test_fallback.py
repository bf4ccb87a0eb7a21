"""The `cpu` remedy, asked for or automatic, on a simulated device whose kernels are broken."""

import logging
import warnings

import pytest
import torch
import torch.nn.functional as F
from torchvision import ops

import safeops
from tests.backends.torch.calls import CALLS, at, data, with_gradients
from tests.backends.torch.reach import each_form
from tests.process import output_of, run_script

BOXES = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [8, 8, 9, 9]])
SCORES = torch.tensor([0.5, 0.9, 0.1])


@each_form
def test_each_op_gives_the_cpus_result_and_gradients(device, form):
    call = CALLS[form]
    expected = with_gradients(call.run("cpu", 1))
    safeops.enable(fallback=call.op, devices=device.type)
    result = call.run(device, 1)
    assert result.device == device
    torch.testing.assert_close(with_gradients(result), expected)


@pytest.mark.parametrize("defect", ["faulting", "wrong", "missing"])
@pytest.mark.parametrize("form", CALLS)
def test_a_broken_kernel_is_bypassed_forward_and_backward(simulate, form, defect):
    call = CALLS[form]
    expected = with_gradients(call.run("cpu", 1))
    simulator = simulate(**{defect: [call.op]})
    with pytest.raises((RuntimeError, AssertionError)):
        torch.testing.assert_close(with_gradients(call.run("npu", 1)), expected)
    simulator.reset()
    safeops.enable(fallback=None if defect == "missing" else call.op, devices="npu")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if defect == "missing" else "error", safeops.SafeOpsWarning)
        torch.testing.assert_close(with_gradients(call.run("npu", 1)), expected)


def test_an_ops_name_covers_the_kernels_of_its_gradient(simulate):
    simulate(faulting=["gather", "scatter_add"])
    safeops.enable(fallback="gather")
    assert with_gradients(CALLS["gather"].run("npu", 1))[1].tolist() == pytest.approx([1 / 3, 2 / 3, 0])


def test_the_ops_that_a_deferred_check_is_made_of_do_not_inherit_a_fallback(simulate):
    safeops.enable(mode="defer", fallback="embedding")
    with_gradients(CALLS["embedding"].run("npu", 1))
    assert {event.op for event in safeops.events()} == {"embedding"}
    assert "<backward pass>" in [event.where for event in safeops.events()]


def test_nms_on_a_device_whose_kernel_faults(simulate, monkeypatch, caplog):
    simulator = simulate(faulting=["nms"])
    boxes, scores = BOXES.to("npu"), SCORES.to("npu")
    with pytest.raises(RuntimeError, match="507018"):
        ops.nms(boxes, scores, 0.5).cpu()
    simulator.reset()
    monkeypatch.setenv("SAFEOPS_FALLBACK", "nms")
    safeops.enable()
    with caplog.at_level(logging.INFO, "safeops"):
        kept = ops.nms(boxes, scores, 0.5)
        again = ops.nms(boxes, scores, 0.5)
    assert (kept.tolist(), again.tolist(), kept.device.type) == ([1, 2], [1, 2], "npu")
    assert len(caplog.records) == 1
    assert ops.batched_nms(boxes, scores, torch.tensor([0, 1, 1], device="npu"), 0.5).tolist() == [1, 0, 2]


def test_a_missing_kernel_falls_back_by_itself_with_one_warning(simulate):
    simulate(missing=["nms"])
    safeops.enable()
    with pytest.warns(safeops.SafeOpsWarning, match="nms: npu has no kernel") as caught:
        results = [ops.nms(BOXES.to("npu"), SCORES.to("npu"), 0.5).tolist() for _ in range(3)]
    assert (results, len(caught)) == ([[1, 2]] * 3, 1)
    assert [(event.kind, event.op, event.count) for event in safeops.events()] == [("fallback", "nms", 3)]


def batch_norm(device):
    norm = torch.nn.BatchNorm1d(3).to(device)
    return norm(data(device, 4, 3)) * norm.running_mean


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("cumsum", lambda d: data(d, 2, 3).cumsum(1)),
        ("cumsum", lambda d: data(d, 2, 3).detach().half().t().cumsum_(1)._base),
        ("cumsum", lambda d: torch.cumsum(data(d, 3).detach(), 0, out=torch.empty(0, device=d))),
        ("sort", lambda d: (-data(d, 4)).sort().values),
        ("floor_divide", lambda d: at(d, 9) // 2.5),
        ("xlogy", lambda d: torch.xlogy(data(d, 3), 2.5)),
        ("cat", lambda d: torch.cat([data(d, 2), data(d, 3)])),
        ("nonzero", lambda d: at(d, 1).nonzero()),
        ("arange", lambda d: torch.arange(4, device=d)),
        ("native_batch_norm", batch_norm),
    ],
)
def test_any_torch_op_by_name(simulate, name, run):
    expected = with_gradients(run("cpu"))
    simulator = simulate(faulting=[f"aten::{name}"])
    with pytest.raises(RuntimeError, match="507018"):
        run("npu").cpu()
    simulator.reset()
    safeops.enable(fallback=f"aten::{name}")
    result = run("npu")
    assert result.device.type == "npu"
    torch.testing.assert_close(with_gradients(result), expected)


def test_a_composite_op_by_name_keeps_its_gradient(device):
    expected = with_gradients(torch.kron(data("cpu", 2, 2), data("cpu", 1, 2)))
    safeops.enable(fallback="aten::kron")
    torch.testing.assert_close(with_gradients(torch.kron(data(device, 2, 2), data(device, 1, 2))), expected)
    assert [event.op for event in safeops.events()] == ([] if device.type == "cpu" else ["aten::kron"])


@pytest.mark.simulated
def test_a_composite_that_also_has_a_gradient_formula_falls_back(tmp_path):
    script = """
        import safeops.auto, torch
        safeops.testing.simulate(faulting=["mm"])
        weight = torch.eye(2, device="npu", requires_grad=True)
        torch.matmul(weight, weight).sum().backward()
        print(weight.grad.tolist())
        """
    assert "507018" in run_script(tmp_path, script).stderr
    assert output_of(run_script(tmp_path, script, SAFEOPS_FALLBACK="aten::matmul")) == "[[2.0, 2.0], [2.0, 2.0]]\n"


@pytest.mark.parametrize(
    ("name", "said"),
    [("aten::cumsun", "Did you mean 'aten::cumsum'"), ("aten::t", "a view"), ("aten::copy_", "reach the host")],
)
def test_an_op_that_cannot_fall_back_is_an_error(name, said):
    with pytest.raises(safeops.ConfigError, match=said):
        safeops.enable(fallback=name)


def test_multinomial_on_the_host_follows_the_seed(device):
    safeops.enable(fallback="multinomial")
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(torch.multinomial(torch.ones(1000, device=device), 5))
    assert draws[0].device == device
    assert draws[0].tolist() == draws[1].tolist()


def test_a_host_tensor_indexed_by_a_device_tensor(simulate):
    table = data("cpu", 3)
    with pytest.raises(RuntimeError, match="indices should be"):
        table[at("npu", 2)]
    safeops.enable()
    with pytest.warns(safeops.SafeOpsWarning, match="CPU tensor is indexed by a device tensor"):
        table[at("npu", 2)].sum().backward()
        table.grad[at("npu", 1)] = torch.tensor([7.0, 8.0])
        with pytest.raises(safeops.BadIndexError):
            table[at("npu", 3)]
    assert table.grad.tolist() == [7, 8, 1]


def test_a_loss_that_is_only_decorated_survives_its_backward_pass(simulate):
    def loss(scores, rows):
        return F.mse_loss(scores[rows], torch.zeros(2, device="npu"))

    simulator = simulate(faulting=["index_put"])
    scores = data("npu", 3)
    safeops.safe_loss(loss)(scores, at("npu", 2)).backward()
    assert scores.grad.tolist() == [0.25, 0, 0.75]
    assert simulator._launches["aten::_index_put_impl_"] == 0
    safeops.disable()
    with pytest.raises(RuntimeError, match="507018"):
        loss(scores, at("npu", 2)).backward()
        scores.grad.cpu()


def test_a_remedy_left_on_by_a_scope_still_checks_first(simulate):
    with safeops.guard():
        pass
    with pytest.raises(safeops.BadIndexError):
        CALLS["t[i, j] = v"].run("npu", 3)
