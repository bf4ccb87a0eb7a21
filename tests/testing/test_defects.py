"""Kernels declared missing, faulting or wrong."""

import pytest
import torch

from safeops._core.errors import ConfigError
from safeops.testing import simulate
from tests.testing.calls import CALLS, index, values


@pytest.mark.parametrize("op", CALLS)
def test_a_missing_kernel_raises_at_the_call_and_leaves_the_device_usable(op):
    simulate(missing=[op])
    with pytest.raises(NotImplementedError, match=r"Could not run '\w+::\w+' with arguments from the 'npu'"):
        CALLS[op]("npu", 1)
    torch.npu.synchronize()


@pytest.mark.parametrize("op", CALLS)
def test_a_faulting_kernel_returns_and_faults_at_the_next_sync(op):
    simulate(faulting=[op])
    result = CALLS[op]("npu", 1)
    with pytest.raises(RuntimeError, match="507018"):
        result.cpu()


@pytest.mark.parametrize("op", CALLS)
def test_a_wrong_kernel_is_silent(op):
    simulate(wrong=[op])
    result, right = CALLS[op]("npu", 1).cpu(), CALLS[op]("cpu", 1)
    assert result.shape == right.shape
    assert not torch.allclose(result, right, rtol=0.1)


@pytest.mark.parametrize(
    "op", ["embedding", "embedding_bag", "cross_entropy", "binary_cross_entropy", "roi_pool", "ctc_loss"]
)
def test_a_name_covers_the_ops_own_backward_kernel(op):
    loss = CALLS[op]("npu", 1).sum()
    simulate(missing=[op])
    with pytest.raises(NotImplementedError, match="backward"):
        loss.backward()


def test_the_backward_of_indexing_launches_index_put():
    simulate(faulting=["index_put"])
    loss = CALLS["index"]("npu", 1).sum()
    torch.npu.synchronize()
    loss.backward()
    with pytest.raises(RuntimeError, match="op_name=IndexPut"):
        torch.npu.synchronize()


@pytest.mark.parametrize("name", ["cumsum", "aten::cumsum", "aten::cumsum_", " CumSum ", "aten::cumsum.out"])
def test_any_op_can_be_named_and_the_name_covers_its_forms(name):
    simulate(missing=name)
    ones = torch.ones(2, device="npu")
    for call in (ones.cumsum, ones.cumsum_, lambda dim: torch.cumsum(ones, dim, out=ones.clone())):
        with pytest.raises(NotImplementedError, match="aten::cumsum"):
            call(0)
    assert ones.cumprod(0).tolist() == [1, 1]


def test_a_torchvision_op_can_be_named_in_full():
    simulate(missing=["torchvision::nms"])
    with pytest.raises(NotImplementedError, match="torchvision::nms"):
        CALLS["nms"]("npu", 1)


def test_an_op_that_torch_builds_from_others_can_break_and_recover():
    simulate(wrong=["repeat"])
    assert index("npu", 1).repeat(2).tolist() == [1, 2, 1, 2]
    simulate()
    source = values("npu", 2)
    source.repeat(2).sum().backward()
    assert source.grad.tolist() == [2, 2]


def test_simulating_again_replaces_the_defects_and_revives_the_device():
    first = simulate(faulting=["gather"])
    with pytest.raises(RuntimeError, match="507018"):
        CALLS["gather"]("npu", 1).cpu()
    assert simulate(missing=["take"]) is first
    assert first.syncs == 0
    assert CALLS["gather"]("npu", 1).tolist() == [0.25, 0.5]


def test_reset_keeps_the_defects():
    simulate(missing=["take"]).reset()
    with pytest.raises(NotImplementedError):
        CALLS["take"]("npu", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"faulting": ["indx_put"]}, "faulting: unknown op 'indx_put'. Did you mean 'index_put'"),
        ({"missing": ["aten::cumsun"]}, "Did you mean 'aten::cumsum'"),
        ({"missing": ["aten::nms"]}, "unknown op"),
        ({"missing": ["no such op!"]}, "unknown op"),
        ({"wrong": ["matmul"]}, "no kernel on any device"),
        ({"wrong": ["view"]}, "launches no kernel"),
        ({"missing": ["gather"], "wrong": ["aten::gather"]}, "both missing and wrong"),
        ({"device": "mlu"}, "already simulates 'npu'"),
    ],
)
def test_a_wrong_declaration_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        simulate(**arguments)
