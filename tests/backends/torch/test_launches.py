"""What the portable checks launch on a device, counted on the simulated one."""

from collections import Counter

import pytest
import torch

import safeops
from benchmarks.workloads.torch import count_checked, lookups
from safeops.testing._simulator import Work

SMALL, LARGE = 256, 2**15 + 64
EXTREMES_AND_SUM = {"aten::min", "aten::max", "aten::amin", "aten::amax", "aten::aminmax", "aten::sum"}


@pytest.fixture
def npu(simulate, monkeypatch):
    monkeypatch.setenv("SAFEOPS_NATIVE", "off")
    return simulate()


def enable(mode):
    safeops.enable(mode=mode, disable="ascend-index-put")  # that patch's rewrite adds launches that are no check


def work_of(npu, call):
    with npu._record() as recording:
        call()
    return Counter(recording.work)


def added_by(mode, npu, call):
    """The launches that a guarded call makes and a stock one does not."""
    stock = work_of(npu, call)
    enable(mode)
    return list((work_of(npu, call) - stock).elements())


def runs_on_ai_cpu(work):
    if work.kernel == "aten::argmax":
        return not work.reads.is_floating_point
    # A sum of booleans is one of int64 too, unless it is given another type.
    is_wide = work.kernel in EXTREMES_AND_SUM and torch.int64 in (work.reads, work.writes)
    return is_wide or "cummax" in work.kernel


def test_kernels_and_copies_are_launches(npu):
    values = torch.ones(2, 3).to("npu")
    assert work_of(npu, lambda: values > 0) == {Work("aten::gt", torch.float32, torch.bool, 6): 1}
    for copy in (values.clone, values.cpu, values.long, values[0, 0].item, lambda: torch.ones(3).to("npu")):
        assert sum(work_of(npu, copy).values()) == 1


def test_allocations_views_and_work_on_nothing_are_no_launches(npu):
    values = torch.ones(2, 3).to("npu")

    def launch_nothing():
        torch.empty_like(values).resize_(12)
        values.T[1:].unsqueeze(0).expand(4, -1, -1).detach()
        values.reshape(6)[:0].add(1)

    assert not work_of(npu, launch_nothing)


def test_a_composite_counts_as_the_kernels_that_it_calls(npu):
    labels = torch.tensor([0, 2]).to("npu")
    kernels = {work.kernel for work in work_of(npu, lambda: torch.nn.functional.one_hot(labels, 3))}
    assert "aten::scatter_" in kernels
    assert "aten::one_hot" not in kernels


def test_only_forward_calls_with_values_to_check_on_the_device_count_as_checked(npu):
    table = torch.ones(4).to("npu").requires_grad_()
    index, mask = torch.tensor([1]).to("npu"), torch.ones(4, dtype=torch.bool).to("npu")
    enable("defer")
    assert count_checked(lambda: table[index].sum().backward()) == 1
    assert count_checked(lambda: (table[mask], table[index[:0]], table[torch.tensor([1])])) == 0


@pytest.mark.parametrize(("mode", "most"), [("raise", 2.5), ("defer", 4)])
def test_a_checked_call_adds_few_launches_with_backward_and_the_sync_point(npu, mode, most):
    (step,) = lookups.step("npu", SMALL)
    added = added_by(mode, npu, step.call)
    checked = count_checked(step.call)
    assert checked == 8
    assert 1 <= len(added) / checked <= most, Counter(work.kernel for work in added)


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("mode", ["raise", "defer", "skip"])
def test_no_check_runs_on_ascends_ai_cpu(npu, mode, size):
    (step,) = lookups.step("npu", size)
    added = added_by(mode, npu, step.call)
    assert added
    assert not list(filter(runs_on_ai_cpu, added))


@pytest.mark.parametrize(
    "reduce",
    [torch.argmax, torch.min, torch.amax, torch.aminmax, lambda x: x.bool().sum(), lambda x: x.cummax(0)],
)
def test_kernels_of_the_ai_cpu_would_be_noticed(npu, reduce):
    integers = torch.arange(4).to("npu")
    assert any(map(runs_on_ai_cpu, work_of(npu, lambda: reduce(integers))))


@pytest.mark.parametrize("rows", [SMALL, LARGE])
@pytest.mark.parametrize("mode", ["raise", "defer", "skip"])
def test_an_expanded_index_is_never_materialised(npu, mode, rows):
    width = 32
    index = torch.randint(10, (rows, 1)).to("npu").expand(-1, width)
    messages = torch.nn.Parameter(torch.ones(rows, width).to("npu"))
    optimizer = torch.optim.SGD([messages], lr=0.1)

    def step():
        optimizer.zero_grad()
        torch.zeros(10, width, device="npu").scatter_add_(0, index, messages).gather(0, index).sum().backward()
        optimizer.step()

    added = added_by(mode, npu, step)
    if mode != "raise":  # one launch turns the values of the write into zeros if its index is bad
        (zeroing,) = [
            work for work in added if work.kernel == "aten::where" and work.writes == torch.float32 and work.size > rows
        ]
        added.remove(zeroing)
    sizes = [work.size for work in added]
    # A sync point joins the copies of both calls. With the gradient's norm, which is a float, they travel as bytes.
    assert rows <= max(sizes) <= (2 * rows * 8 + 4 if mode == "skip" else 2 * rows)
