"""`async`: no wait for a check, the exact error at the host's next read, and no made-up value on the host."""

import gc
import io

import pytest
import torch

import safeops
from tests.backends.torch.calls import CALLS, at, data, with_gradients
from tests.backends.torch.reach import each_checked_form
from tests.process import run_script

READS = {
    "item": lambda t: t.sum().item(),
    "tolist": torch.Tensor.tolist,
    "cpu": torch.Tensor.cpu,
    "to": lambda t: t.to("cpu", torch.float64),
    "non-blocking": lambda t: (t.to("cpu", non_blocking=True), torch.accelerator.synchronize()),
    "copy_": lambda t: torch.empty(2).copy_(t),
    "assignment": lambda t: torch.empty(2).__setitem__(slice(None), t),
    "bool": lambda t: bool(t.sum() > 0),
    "float": lambda t: float(t[0]),
    "print": repr,
    "format": lambda t: f"{t[0]:.2f}",
    "equal": lambda t: torch.equal(t, t),
    "allclose": lambda t: torch.allclose(t, t),
    "save": lambda t: torch.save(t, io.BytesIO()),
    "nonzero": torch.nonzero,
    "unique": torch.unique,
    "masked_select": lambda t: t.masked_select(t > 0),
    "synchronize": lambda t: getattr(torch, t.device.type).synchronize(),
    "accelerator.synchronize": lambda t: torch.accelerator.synchronize(),
    "check": lambda t: safeops.check(),
    "step": lambda t: torch.optim.SGD([torch.nn.Parameter(t)], lr=1).step(),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_fault_raises_at_the_hosts_next_read_and_only_once(device, read, context):
    safeops.enable(mode="async")
    table = data(device, 3).detach()
    with context():
        result = table[at(device, 7)] * 2
        with pytest.raises(safeops.BadIndexError, match=r"index 7 at indices\[0\]\[1\].*\n  at .*test_async.py"):
            READS[read](result)
        READS[read](table[at(device, 1)] * 2)


@pytest.mark.portable  # only CUDA's checks report by themselves
def test_a_copy_that_does_not_block_still_waits_for_portable_checks(device):
    safeops.enable(mode="async")
    result = data(device, 3)[at(device, 7)]
    with pytest.raises(safeops.BadIndexError):
        result.to("cpu", non_blocking=True)


def test_a_print_that_raises_leaves_autograd_on(device):
    safeops.enable(mode="async")
    with torch.inference_mode(), pytest.raises(safeops.BadIndexError) as caught:
        repr(data(device, 3)[at(device, 7)])
    del caught
    gc.collect()
    assert (data(device, 3) * 2).requires_grad


@pytest.mark.portable  # CUDA's kernel calls `nonzero`, which the simulated device does not
def test_the_size_of_a_selection_by_mask_is_a_read(device):
    safeops.enable(mode="async")
    result = data(device, 3)[at(device, 7)]
    with pytest.raises(safeops.BadIndexError):
        result[result > 0]


@each_checked_form
def test_each_op_gives_the_error_of_raise_mode_and_the_device_lives(place, form):
    expected = with_gradients(CALLS[form].run(place, 1))
    with pytest.raises(safeops.BadInputError) as at_once, safeops.guard():
        CALLS[form].run(place, 3)
    safeops.enable(mode="async")
    with pytest.raises(at_once.type) as at_read:
        with_gradients(CALLS[form].run(place, 3))
    assert vars(at_read.value) == vars(at_once.value)
    torch.testing.assert_close(with_gradients(CALLS[form].run(place, 1)), expected)


def test_bad_input_on_the_host_raises_at_once(device):
    safeops.enable(mode="async")
    for table in (data("cpu", 3), data(device, 3)):
        with pytest.raises(safeops.BadIndexError):
            table[at("cpu", 7)]


def test_checks_and_copies_on_the_device_add_no_sync(simulate):
    simulator, table, ids = simulate(), data("npu", 3), at("npu", 1)
    safeops.enable(mode="async")
    for _ in range(5):
        torch.empty(2, device="npu").copy_(table.gather(0, ids).detach()).add_(torch.ones(2).to("npu"))
        table.gather(0, ids).sum().backward()
    assert simulator.syncs == 0


def test_a_scope_raises_as_it_ends_or_at_a_read_in_an_inner_scope_of_another_mode(device):
    with pytest.raises(safeops.BadIndexError), safeops.guard(mode="async"):
        data(device, 3).take(at(device, 7))
    with safeops.guard(mode="async"):
        result = data(device, 3).take(at(device, 7))
        with pytest.raises(safeops.BadIndexError), safeops.guard(mode="defer"):
            result.tolist()


def test_defer_keeps_its_sync_points_beside_async(device):
    with safeops.guard(mode="async"):
        pass
    safeops.enable(mode="defer")
    data(device, 3).take(at(device, 7)).tolist()
    with pytest.raises(safeops.BadIndexError):
        safeops.check()


def test_copies_are_unchanged(place):
    def copies():
        target = torch.zeros(2, device=place)
        return [target.copy_(3).tolist(), target.copy_(torch.tensor(2)).tolist(), target.to("meta").shape]

    expected = copies()
    safeops.enable(mode="async")
    assert copies() == expected


@pytest.mark.simulated
def test_a_device_that_is_added_later_is_watched_too(tmp_path):
    source = """
        import safeops.auto, torch
        safeops.testing.simulate()
        torch.ones(3, device="npu")[torch.tensor([7]).to("npu")]
        print("went on")
        torch.npu.synchronize()
        print("too far")
    """
    done = run_script(tmp_path, source, SAFEOPS_MODE="async")
    assert done.stdout == "went on\n" and "BadIndexError: index: index 7" in done.stderr


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("constant", [2, 0.1, 2**40 + 1])
def test_torchscript_still_reads_the_constants_of_a_trace(constant):
    def halve(x):
        return x / constant + constant

    x = torch.arange(3, dtype=torch.float64)
    expected = halve(x)
    safeops.enable(mode="async")
    traced = torch.jit.trace(halve, x)
    assert all(torch.equal(traced(x), expected) for _ in range(3))
