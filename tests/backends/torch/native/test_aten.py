"""The gate on a device that cannot run our kernel, such as an Ascend. It launches torch's own ops there."""

import fnmatch
import sys
import types

import pytest
import torch
import torch.nn.functional as F

import safeops
from benchmarks.workloads.torch import lookups
from safeops._backends.torch.native import activation
from safeops._backends.torch.native.records import RECORDS, GateRecords
from safeops._core.runtime.state import state
from tests.backends.torch import graphs
from tests.backends.torch.calls import CALLS, at, data, with_gradients
from tests.backends.torch.native.stand_in import without_kernel
from tests.backends.torch.native.test_gate import DECLARED, NO_REMEDY, our_functions, python_kernels
from tests.backends.torch.test_launches import runs_on_ai_cpu, work_of
from tests.process import output_of, run_script


@pytest.fixture(autouse=True)
def npu(gpu, simulate):
    with without_kernel():
        yield simulate()
    assert gpu.panel.launches == 0


@pytest.mark.parametrize("mode", ["raise", "async"])
@pytest.mark.parametrize("form", [form for form in DECLARED if "max_norm" not in form])
def test_a_clean_call_stays_out_of_python_and_a_bad_one_gets_the_portable_error(form, mode):
    def error(native):
        safeops.enable(mode=mode, native=native, **NO_REMEDY)
        with pytest.raises(safeops.BadInputError) as caught:
            with_gradients(CALLS[form].run("npu", 3))
        return vars(caught.value)

    expected = with_gradients(CALLS[form].run("npu", 1))
    safeops.enable(mode=mode, **NO_REMEDY)
    with python_kernels() as entered:
        torch.testing.assert_close(with_gradients(CALLS[form].run("npu", 1)), expected, rtol=0, atol=0)
    assert entered == []
    native, portable = [error(native) for native in ("on", "off")]
    assert native == portable


def test_a_clean_lookup_is_two_launches_with_no_wait_and_no_python_of_ours(npu):
    table, ids = data("npu", 3, 2).detach(), at("npu", 1)
    stock = work_of(npu, lambda: F.embedding(ids, table))
    safeops.enable(mode="async")
    for _ in range(2):
        with our_functions() as called:
            added = work_of(npu, lambda: F.embedding(ids, table)) - stock
    assert sorted(work.kernel for work in added.elements()) == ["aten::cat", "aten::clamp"]
    assert npu.syncs == 0
    assert called <= {"unguarded", "at_level"}  # the simulated device's own kernels step outside the guards


@pytest.mark.parametrize(("mode", "syncs"), [("raise", 8), ("defer", 1)])
def test_a_step_waits_no_more_than_the_portable_checks_do_and_avoids_the_ai_cpu(npu, mode, syncs):
    (step,) = lookups.step("npu")
    stock = work_of(npu, step.call)
    safeops.enable(mode=mode, **NO_REMEDY)
    npu.reset()
    with python_kernels() as entered:
        added = list((work_of(npu, step.call) - stock).elements())
    assert added and not any(map(runs_on_ai_cpu, added))
    assert (npu.syncs, entered) == (syncs, [])


def test_a_rule_that_python_works_out_shares_the_sync_points_one_sync(npu):
    safeops.enable(mode="defer")
    weights = data("npu", 3).take(at("npu", 1)).detach() - 9
    torch.multinomial(weights, 1)
    with pytest.raises(safeops.BadValueError, match=r"multinomial: value -8.75 at input\[0\]"):
        safeops.check()
    assert npu.syncs == 1


@pytest.mark.parametrize("read", [lambda t: t[t > 0], lambda t: t.to("cpu", non_blocking=True)])
def test_a_selection_by_mask_is_a_read_and_so_is_a_copy_that_does_not_block(read):
    safeops.enable(mode="async")
    result = data("npu", 3)[at("npu", 7)]
    with pytest.raises(safeops.BadIndexError):
        read(result)


@pytest.mark.parametrize("first", ["large", "small"])
def test_what_is_too_large_to_copy_is_reduced_by_python_and_the_first_fault_still_wins(first):
    ids = {"large": torch.full([2**15 + 1], 7).to("npu"), "small": at("npu", 8)}
    safeops.enable(mode="defer")
    with python_kernels() as entered:
        for name in sorted(ids, key=lambda name: name != first):
            data("npu", 3).take(ids[name])
    with pytest.raises(safeops.BadIndexError) as caught:
        safeops.check()
    assert (caught.value.value, entered) == ({"large": 7, "small": 8}[first], ["take"])


def test_the_copies_that_wait_are_limited():
    table, ids = data("npu", 3).detach(), torch.zeros(2**15, dtype=torch.long).to("npu")
    safeops.enable(mode="defer")
    with python_kernels() as entered:
        for _ in range(2**21 // len(ids) + 1):
            table.take(ids)
    assert entered == ["take"] and state.unread


def test_a_later_write_to_the_ids_does_not_hide_their_fault():
    ids = at("npu", 7)
    safeops.enable(mode="defer")
    data("npu", 3).take(ids)
    ids.zero_()
    with pytest.raises(safeops.BadIndexError, match="index 7"):
        safeops.check()


@pytest.mark.parametrize(
    ("defect", "reason"),
    [
        ({"wrong": ["aten::clamp"]}, "its own ops gave a wrong answer for valid ids"),
        ({"missing": ["aten::nan_to_num"]}, "its own ops failed in the trial"),
    ],
)
def test_a_device_that_fails_its_trial_gets_the_portable_checks(simulate, monkeypatch, caplog, defect, reason):
    monkeypatch.setattr(RECORDS, "_devices", {})
    monkeypatch.setattr(RECORDS, "failure", None)
    simulate(**defect)
    safeops.enable(native="auto")
    with python_kernels() as entered, pytest.raises(safeops.BadIndexError):
        CALLS["take"].run("npu", 1)
        CALLS["take"].run("npu", 3)
    (said,) = [message for message in caplog.messages if "portable" in message]
    assert f"npu:0 uses the slower, portable checks, because {reason}" in said and entered == ["take"] * 2


@pytest.mark.parametrize("mode", ["raise", "async"])
def test_its_graphs_are_captured_with_no_wait_and_the_log_says_that_they_are_unchecked(caplog, mode):
    table, ids = data("npu", 3, 2).detach(), at("npu", 1)
    safeops.enable(mode=mode)
    F.embedding(ids, table).cpu()
    graph, rows = graphs.capture(lambda: F.embedding(ids, table))
    assert len([message for message in caplog.messages if "ops on npu are captured unchecked" in message]) == 1
    assert len(graph.nodes) == 1 and not state.busy
    graph.replay()
    assert torch.equal(rows.cpu(), table[:2].cpu())
    with python_kernels() as entered:
        F.embedding(ids, table)
    assert entered == []


@pytest.mark.thorough
def test_the_graphs_of_a_device_that_is_added_later_are_watched(tmp_path):
    source = """
        import types, safeops.auto, torch
        from safeops._core.runtime.signals import CAPTURES, signals

        class Graph:
            capture_begin = capture_end = replay = lambda self: None

        torch.utils.rename_privateuse1_backend("npu")
        torch._register_device_module("npu", types.SimpleNamespace(NPUGraph=Graph, current_device=int))
        graph = Graph()
        for step in (graph.capture_begin, graph.capture_end):
            step()
            print(signals[CAPTURES])
    """
    assert output_of(run_script(tmp_path, source)).split() == ["1", "0"]


def test_rocm_calls_its_devices_cuda_but_gets_no_cuda_kernel(monkeypatch):
    assert "cuda" in GateRecords().vendors
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert not GateRecords().vendors and activation._why_unfit() is None


@pytest.mark.parametrize(
    ("file", "software"),
    [("/dev/nvidia0", "cuda"), ("/dev/kfd", "hip"), ("/dev/dri/renderD128", "xpu"), ("/dev/davinci3", "torch_npu")],
)
def test_auto_builds_where_there_is_a_device_and_a_torch_for_it(monkeypatch, file, software):
    files = []
    monkeypatch.setattr(activation.glob, "glob", lambda pattern: fnmatch.filter(files, pattern))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name in ("cuda", "hip", "xpu"):
        monkeypatch.setattr(torch.version, name, None, raising=False)
    files.append(file)
    assert not activation._has_accelerator()
    if software == "torch_npu":
        monkeypatch.setitem(sys.modules, software, types.ModuleType(software))
    else:
        monkeypatch.setattr(torch.version, software, "1.0")
    assert activation._has_accelerator()
    files.clear()
    assert not activation._has_accelerator()


@pytest.mark.thorough
def test_the_demos_script_goes_through_the_gate(tmp_path):
    source = """
        import runpy, safeops.auto, safeops._demo, torch
        from safeops._backends.torch.native.records import RECORDS
        from safeops._core.runtime import pipeline

        entered, call = set(), pipeline.Plan.call
        pipeline.Plan.call = lambda plan, *args: entered.add((plan.guard.op, bool(plan.remedy))) or call(plan, *args)
        runpy.run_path(f"{safeops._demo.__path__[0]}/train.py", run_name="__main__")
        print(bool(RECORDS._devices["npu:0"]), entered)
    """
    printed = output_of(run_script(tmp_path, source, SAFEOPS_NATIVE=""))
    assert printed.splitlines()[-1] == "True {('index_put', True)}"  # Python sees only the op that it rewrites
