"""Bad input gives a late, opaque and sticky fault."""

import pytest
import torch
import torch.nn.functional as F
from torchvision import ops

import safeops
from tests.testing.calls import CALLS, CHECKABLE, index, values


def npu_tensor(data):
    return torch.tensor(data, device="npu")


def assert_faults_at_next_sync():
    ones = torch.ones(1, device="npu")
    with pytest.raises(RuntimeError, match="error code:507018"):
        ones.item()


@pytest.mark.parametrize("op", CALLS)
def test_valid_input_gives_the_cpus_result(op):
    torch.testing.assert_close(CALLS[op]("npu", 1).cpu(), CALLS[op]("cpu", 1))


@pytest.mark.parametrize("value", [3, -4, 2**30])
@pytest.mark.parametrize("op", CHECKABLE)
def test_bad_input_returns_and_faults_at_the_next_sync(op, value):
    assert CALLS[op]("npu", value).shape == CALLS[op]("cpu", 1).shape
    assert_faults_at_next_sync()


@pytest.mark.parametrize("op", sorted(set(CHECKABLE) - {"one_hot", "multinomial", "masked_scatter"}))
def test_backward_kernels_fault_on_bad_input_too(npu, op):
    loss = CALLS[op]("npu", 2**30).sum()
    npu.reset()
    try:
        loss.backward()
    except RuntimeError as error:  # some backward formulas sync
        assert "507018" in str(error)
    else:
        assert_faults_at_next_sync()


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("include_last", [False, True])
@pytest.mark.parametrize("offsets", [[1, 2, 3], [0, 2, 1], [0, -9, 3], [0, 1, 2**30]])
def test_bad_bag_offsets_fault(offsets, include_last, mode):
    ids, table = npu_tensor([0, 1, 2]), values("npu", 3, 2)
    bags = F.embedding_bag(ids, table, npu_tensor(offsets), mode=mode, include_last_offset=include_last)
    bags.sum().backward()
    assert_faults_at_next_sync()


@pytest.mark.parametrize(
    "call",
    [
        lambda: values("npu", 3).detach().scatter_(0, index("npu", 3), 1.0),
        lambda: torch.gather(npu_tensor([1, 2]), 0, index("npu", 3), out=npu_tensor([0, 0])),
        lambda: values("npu", 3)[torch.tensor([0, 3])],
        lambda: F.embedding(index("npu", 3), values("npu", 3, 2), max_norm=1.0),
        lambda: torch.multinomial(npu_tensor([0.0, 0.0]), 2, replacement=True),
        lambda: ops.roi_align(values("npu", 1, 1, 4, 4), npu_tensor([[0, 0, torch.nan, 2, 2]]), 2),
        lambda: F.ctc_loss(values("npu", 4, 1, 3), npu_tensor([1, 3]), npu_tensor([4]), npu_tensor([2])),
        lambda: torch._assert_async(npu_tensor(False)),
    ],
    ids=["in place", "out", "host index", "max_norm", "no mass", "NaN box", "flat targets", "assert"],
)
def test_other_forms_of_bad_input_fault_late(call):
    call()
    assert_faults_at_next_sync()


def test_an_expanded_int32_index_is_read_whole():
    def last_row(row):
        rows = npu_tensor([0, 0, 0, row]).int()[:, None].expand(4, 2)
        return torch.arange(6.0, device="npu").view(3, 2).gather(0, rows)[-1]

    assert last_row(2).tolist() == [4, 5]
    last_row(3)
    assert_faults_at_next_sync()


@pytest.mark.parametrize("op", CHECKABLE)
def test_guards_never_see_the_host_calls_inside_the_device(op):
    safeops.enable(devices="cpu", fallback=op)
    CALLS[op]("npu", 3)
    assert_faults_at_next_sync()
    assert list(safeops.events()) == []


def test_values_that_are_never_read_do_not_fault():
    F.ctc_loss(values("npu", 4, 1, 3), npu_tensor([[1, -1]]), [4], [1])
    assert F.nll_loss(values("npu", 2, 3), npu_tensor([0, -100])).item() == pytest.approx(-1 / 7)


def test_a_fault_names_the_first_kernel_hides_the_value_and_sticks_until_reset(npu):
    table = torch.zeros(3, device="npu")
    table[index("npu", 4321)] = 1.0
    table.take(index("npu", 4321))
    with pytest.raises(RuntimeError, match=r"(?s)507018.*fault op_name=IndexPut$") as caught:
        torch.npu.synchronize()
    assert "4321" not in str(caught.value)
    for call in (table.cpu, table.neg, torch.npu.synchronize, lambda: torch.ones(1).to("npu")):
        with pytest.raises(RuntimeError, match="507018"):
            call()
    npu.reset()
    assert torch.ones(2, device="npu").sum().item() == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: values("npu", 3).gather(0, index("npu", 9)[None]), "same number of dimensions"),
        (lambda: values("npu", 3).gather(1, index("npu", 9)), "Dimension out of range"),
        (lambda: values("npu", 3)[index("npu", 9).float()], "tensors used as indices"),
        (lambda: values("npu", 3)[npu_tensor([True])], "shape of the mask"),
        (lambda: values("npu", 0)[index("npu", 9)], "size 0"),
        (lambda: F.embedding(index("npu", 9).float(), values("npu", 3, 2)), "scalar types"),
        (lambda: F.nll_loss(values("npu", 3, 3), index("npu", 9)), "batch_size|size mismatch"),
    ],
)
def test_shape_and_dtype_errors_raise_at_once_and_leave_the_device_usable(call, message):
    with pytest.raises((RuntimeError, IndexError, ValueError), match=message):
        call()
    torch.npu.synchronize()
