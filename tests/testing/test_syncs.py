"""Host syncs, and calls that mix host and device tensors, follow CUDA."""

import pytest
import torch
import torch.nn.functional as F

from tests.testing.calls import nms

SYNCS = {
    "x.sum().item()": 1,
    "bool(x.any())": 1,
    "x.cpu()": 1,
    "x.tolist()": 1,
    "torch.empty(3, 3).copy_(x)": 1,
    "x.nonzero()": 1,
    "torch.where(mask)": 1,
    "x.masked_select(mask)": 1,
    "x.unique()": 1,
    "torch.equal(x, x)": 1,
    "rows.repeat_interleave(rows)": 1,
    "F.one_hot(rows)": 1,
    "nms('npu', 1)": 1,
    "torch.npu.synchronize()": 1,
    "torch.accelerator.synchronize()": 1,
    "x[rows[0]]": 1,
    "x[mask]": 1,
    "x[mask, mask]": 2,
    "x[mask] = x[0, 0].clone()": 1,
    "x[mask, rows[:1]] = 1.0": 1,
    "x.index_put_((mask,), torch.tensor(1.0), accumulate=True)": 1,
    "torch.zeros(3)[rows] = 1.0": 1,
    "x.to('cpu', non_blocking=True)": 0,
    "x[mask] = 1.0": 0,
    "x[:, mask] = torch.tensor(1.0)": 0,
    "x[torch.tensor([True, False, True])]": 0,
    "x[rows, rows] = x[rows, 0]": 0,
    "rows.repeat_interleave(rows, output_size=2)": 0,
    "F.one_hot(rows, 3)": 0,
    "torch.ones(3).to('npu')": 0,
    "torch.tensor([1], device='npu')": 0,
    "(x @ x).half().aminmax()": 0,
}


def run(statement):
    names = {
        "x": torch.ones(3, 3, device="npu"),
        "mask": torch.tensor([True, False, True], device="npu"),
        "rows": torch.tensor([0, 2], device="npu"),
    }
    exec(statement, {"torch": torch, "F": F, "nms": nms, **names})


@pytest.mark.parametrize(("statement", "syncs"), SYNCS.items())
def test_syncs_are_counted_where_cuda_syncs(npu, statement, syncs):
    run(statement)
    assert npu.syncs == syncs


def test_during_capture_launches_pass_and_syncs_raise(npu):
    with npu._capturing():
        assert torch.npu.is_current_stream_capturing()
        total = torch.ones(2, device="npu").sum()
        with pytest.raises(RuntimeError, match="stream is capturing"):
            total.item()
    assert not torch.npu.is_current_stream_capturing()
    assert total.item() == 2


def test_launches_are_counted_by_kernel_until_reset(npu):
    run("x[rows] = 0.0; x[mask] = 1.0; x.cpu()")
    assert npu._launches["aten::_index_put_impl_"] == 2
    npu.reset()
    assert (npu.syncs, npu._launches) == (0, {})


def test_host_indices_and_host_scalars_work_on_device_tensors():
    table = torch.zeros(3, device="npu")
    table[torch.tensor([0, 2])] = torch.tensor(2.0)
    assert (torch.tensor(3.0) * table)[torch.tensor([2, 1])].tolist() == [6, 0]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("torch.ones(3)[rows]", "indices should be either on cpu or on the same device"),
        ("torch.ones(3)[mask]", "indices should be either on cpu or on the same device"),
        ("x + torch.ones(3)", "same device"),
        ("torch.cat([x, torch.ones(3, 3)])", "same device"),
        ("torch.tensor(1.0).add_(x.sum())", "same device"),
        ("x[rows] = torch.ones(3)", "same device"),
        ("x.index_select(0, torch.tensor(0))", "same device"),
        ("F.embedding(rows, torch.ones(3, 3))", "same device"),
        ("torch.ones(1, device='npu:1')", "invalid device ordinal"),
    ],
)
def test_other_mixtures_of_devices_are_refused(statement, message):
    with pytest.raises(RuntimeError, match=message):
        run(statement)


def test_a_write_to_a_host_tensor_is_checked_by_the_host():
    with pytest.raises(IndexError, match="index 2 is out of bounds"):
        run("torch.zeros(2)[rows] = 1.0")
    torch.npu.synchronize()
