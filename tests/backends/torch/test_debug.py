"""Debug mode, on the simulated device."""

import re
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torchvision import ops

import safeops
from tests.backends.torch.calls import CALLS, with_gradients
from tests.backends.torch.reach import each_form
from tests.process import run_script

RAW = {"mode": "debug", "disable": "ascend-index-put"}
BOXES = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 9], [20, 20, 30, 30], [40, 40, 50, 50]])


def line_here():

    return f"test_debug.py:{sys._getframe(1).f_lineno}"


@pytest.fixture
def vendor(simulate, monkeypatch):
    """Give the simulated device a vendor's own arithmetic: `vendor(kernel, function of its arguments)`."""
    from safeops.testing._torch.host_call import Overload

    simulate()
    own, kernels = Overload.call, {}
    monkeypatch.setattr(
        Overload,
        "call",
        lambda op, named: kernels[op.kernel](*named.values()) if op.kernel in kernels else own(op, named),
    )
    return kernels.__setitem__


@each_form
def test_valid_calls_keep_their_results_and_gradients(device, form):
    expected = with_gradients(CALLS[form].run(device, 1))
    safeops.enable(**RAW)
    torch.testing.assert_close(with_gradients(CALLS[form].run(device, 1)), expected)
    assert safeops.events() == []


@pytest.mark.parametrize("defect", ["faulting", "wrong"])
@pytest.mark.parametrize("name", CALLS)
def test_a_broken_kernel_is_named_with_a_setting_that_cures_it(simulate, name, defect):
    call = CALLS[name]
    expected = with_gradients(call.run("cpu", 1))
    npu = simulate(**{defect: [call.op]})
    safeops.enable(**RAW)
    with pytest.raises(safeops.DeviceFaultError, match="this op failed on valid input") as caught:
        call.run("npu", 1)
    assert ("507018" if defect == "faulting" else "result is wrong") in str(caught.value)
    assert "calls.py:" in str(caught.value)
    assert [(event.kind, event.op) for event in safeops.events()] == [("fault", call.op)]
    npu.reset()
    safeops.enable(**RAW, fallback=re.search(r"SAFEOPS_FALLBACK=(\w+)", str(caught.value))[1])
    torch.testing.assert_close(with_gradients(call.run("npu", 1)), expected)


def test_an_unguarded_fault_is_placed_between_two_lines(simulate):
    simulate(faulting=["cumprod"])  # an op that no other test names, which would guard it for good
    safeops.enable(mode="debug")
    x, i = torch.ones(3, device="npu"), torch.tensor([0], device="npu")
    _, first = x.gather(0, i), line_here()
    x.cumprod(0)
    with pytest.raises(safeops.DeviceFaultError, match="the device had already faulted") as caught:
        _ = (second := line_here()), x[i]
    assert re.search(rf"between \S*{first} \(gather\) and \S*{second} \(index,", str(caught.value))
    assert "SAFEOPS_FALLBACK" not in str(caught.value)
    assert "507018" in str(caught.value.__cause__)


@pytest.mark.parametrize("defect", ["faulting", "wrong"])
def test_a_scope_covers_its_backward_pass_but_not_later_code(simulate, defect):
    npu = simulate(**{defect: ["scatter_add"]})
    x, i = torch.ones(3, device="npu", requires_grad=True), torch.tensor([0, 0], device="npu")
    with safeops.guard(mode="debug"):
        loss = x.gather(0, i).sum()
    npu.reset()
    x.gather(0, i)
    assert npu.syncs == 0
    with pytest.raises(safeops.DeviceFaultError, match=r"(?s)FALLBACK=scatter_add.*in the gradient of gather"):
        loss.backward()


def test_a_rewrite_is_compared_too(simulate):
    safeops.enable(mode="debug")
    torch.zeros(3, device="npu")[torch.tensor([1], device="npu")] = torch.ones(1, device="npu")
    simulate(wrong=["put"])  # a defect that its trial did not meet
    with pytest.raises(safeops.DeviceFaultError, match="SAFEOPS_FALLBACK=index_put"):
        torch.zeros(3, device="npu")[torch.tensor([1], device="npu")] = torch.ones(1, device="npu")


def test_bad_input_is_refused_as_in_raise_mode(place):
    safeops.enable(mode="debug")
    with pytest.raises(safeops.BadIndexError, match="outside"):
        CALLS["scatter"].run(place, 3)


def test_a_missing_kernel_still_falls_back(simulate):
    simulate(missing=["gather"])
    safeops.enable(mode="debug")
    with pytest.warns(safeops.SafeOpsWarning, match="no kernel"):
        assert CALLS["gather"].run("npu", 1).tolist() == [0.25, 0.5]


def test_malformed_calls_are_not_device_faults(device):
    safeops.enable(mode="debug")
    x, i = torch.ones(3, device=device), torch.tensor([0, 1], device=device)
    for source in (torch.ones(5, device=device), torch.ones(2, device=device).half()):
        with pytest.raises(RuntimeError) as caught:
            x.index_add(0, i, source)
        assert not isinstance(caught.value, safeops.SafeOpsError)


@pytest.mark.parametrize(
    ("error", "is_fault"),
    [
        (RuntimeError("CUDA error: out of memory"), False),
        (RuntimeError("CUDA error: invalid configuration argument"), True),
    ],
)
def test_a_failed_launch_is_a_fault_unless_memory_ran_out(vendor, error, is_fault):
    def fail(*_):
        raise error

    vendor("aten::take", fail)
    safeops.enable(mode="debug")
    with pytest.raises(RuntimeError, match=str(error)) as caught:
        CALLS["take"].run("npu", 1)
    assert isinstance(caught.value, safeops.DeviceFaultError) == is_fault


def test_in_place_and_out_forms_write_once_and_keep_their_aliasing(device):
    safeops.enable(**RAW)
    base, i = torch.zeros(2, 3, device=device), torch.tensor([1, 1], device=device)
    view, out = base[1], torch.empty(0, device=device)
    assert view.index_add_(0, i, torch.ones(2, device=device)) is view
    assert torch.index_select(view, 0, i, out=out) is out
    assert (base.tolist(), out.tolist(), base._version) == ([[0, 0, 0], [0, 2, 0]], [2, 2], 1)


def test_random_streams_are_unchanged(device):
    def draw():
        torch.manual_seed(0)
        return [torch.ones(50, device=device).multinomial(9).tolist(), torch.rand(2).tolist()]

    expected = draw()
    safeops.enable(mode="debug")
    assert draw() == expected


def test_an_impossible_draw_is_a_fault(simulate):
    simulate(wrong=["multinomial"])
    safeops.enable(mode="debug")
    with pytest.raises(safeops.DeviceFaultError, match="drew 3 from 3 categories"):
        torch.ones(3, device="npu").multinomial(3)


def test_a_checkpoint_saves_the_same_tensors_inside_a_scope_and_outside(device):
    scores, labels = torch.zeros(2, 2, device=device, requires_grad=True), torch.tensor([0, 1], device=device)
    with safeops.guard(mode="debug"):
        loss = checkpoint(F.cross_entropy, scores, labels, use_reentrant=False)
    loss.backward()
    assert scores.grad.tolist() == [[-0.25, 0.25], [0.25, -0.25]]


def test_nothing_waits_while_a_graph_is_captured(simulate):
    npu = simulate()
    safeops.enable(mode="debug")
    x, i = torch.ones(3, device="npu"), torch.tensor([0], device="npu")
    with npu._capturing():
        result = x.gather(0, i)
    assert (npu.syncs, result.tolist()) == (0, [1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_any_duplicate_write_may_win_but_none_may_be_lost_from_a_sum(vendor, dtype):
    vendor("aten::put_", lambda x, i, source, *_: x.index_copy_(0, i.flip(0), source.flip(0)))
    safeops.enable(mode="debug")
    x, i = torch.zeros(3, dtype=dtype, device="npu"), torch.tensor([1, 1], device="npu")
    source = torch.tensor([5, 7], dtype=dtype, device="npu")
    assert x.clone().put_(i, source).tolist() == [0, 5, 0]
    with pytest.raises(safeops.DeviceFaultError, match=r"at \[1\] it gave 5(.0)?, not 12"):
        x.put_(i, source, accumulate=True)


def test_values_written_to_the_wrong_places_are_not_taken_for_a_race(vendor):
    vendor("aten::put_", lambda x, i, source, *_: x.index_copy_(0, i, source.flip(0)))
    safeops.enable(mode="debug")
    with pytest.raises(safeops.DeviceFaultError, match="result is wrong"):
        CALLS["put_"].run("npu", 1)


@pytest.mark.parametrize(
    ("scores", "threshold", "kept", "is_fault"),
    [
        ([0.9, 0.9, 0.5, 0.4], 0.5, [1, 2, 3], False),
        ([0.9, 0.8, 0.5, 0.4], 0.9001, [0, 2, 3], False),
        ([0.9, 0.8, 0.5, 0.5], 0.5, [1, 2, 3], True),
        ([0.9, 0.8, 0.5, 0.4], 0.5, [0, 2], True),
        ([0.9, 0.8, 0.5, 0.4], 0.5, [0, 2, 4], True),
    ],
)
def test_nms_may_differ_only_at_a_tie_or_at_the_threshold(vendor, scores, threshold, kept, is_fault):
    vendor("torchvision::nms", lambda *_: torch.tensor(kept))
    safeops.enable(mode="debug")
    arguments = (BOXES.to("npu"), torch.tensor(scores, device="npu"), threshold)
    if is_fault:
        with pytest.raises(safeops.DeviceFaultError, match="SAFEOPS_FALLBACK=nms"):
            ops.nms(*arguments)
    else:
        assert ops.nms(*arguments).tolist() == kept


def test_notes_for_backward_may_differ(vendor):
    own = torch.ops.aten.nll_loss_forward
    vendor("aten::nll_loss_forward", lambda *args: (own(*args)[0], torch.tensor(-1.0)))
    safeops.enable(mode="debug")
    assert CALLS["nll_loss"].run("npu", 1).item() == pytest.approx(-3 / 7)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_in_half_precision_is_no_fault_but_a_wrong_kernel_is(simulate, dtype):
    torch.manual_seed(0)
    ids = torch.randint(3, (9000,)).to("npu")
    table = torch.randn(3, 8).to("npu", dtype).requires_grad_()
    safeops.enable(**RAW)
    for scale in (1, 30):
        F.cross_entropy(F.embedding(ids, table) * scale, ids).backward()
        table[ids].sum().backward()
    assert table.new_zeros(3).index_add(0, ids, table.new_ones(9000)).max() < 2100  # the sum has stalled
    for name, call in (("embedding", F.embedding), ("cross_entropy", lambda i, t: F.cross_entropy(t[i], i))):
        simulate(wrong=[name])
        with pytest.raises(safeops.DeviceFaultError, match=name):
            call(ids, table)


@pytest.mark.simulated
def test_ops_that_have_no_check_are_watched_too(tmp_path):
    script = """
        import safeops.auto, torch
        safeops.testing.simulate(wrong=["nonzero"])
        torch.ones(3, device="npu").nonzero()
        """
    assert "DeviceFaultError: nonzero: this op failed" in run_script(tmp_path, script, SAFEOPS_MODE="debug").stderr
