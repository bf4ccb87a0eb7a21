"""The benchmarks' arithmetic and bookkeeping. Nothing here asserts a speed."""

import collections
import contextlib
import importlib
import itertools
import json
import types

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import safeops
from benchmarks import children, comparisons, groups, resolution, tables, timing, variants, workers
from benchmarks.__main__ import main
from benchmarks.workloads import Case
from benchmarks.workloads.torch import modes, ops
from safeops._core import catalog
from safeops._core.runtime.state import state


def test_a_ratio_is_taken_within_each_round():
    result = timing.summarize([2, 30, 400, 5, 60], [2, 10, 200, 1, 15])
    assert result == {"seconds": 30, "added": 20, "ratio": 3, "low": 2, "high": 4}
    assert timing.summarize([2, 3, 100], [1, 10, 50])["ratio"] == 2  # the ratio of the medians is 0.3


def test_rounds_that_do_not_pair_up_are_refused():
    with pytest.raises(ValueError, match="3 rounds cannot be paired with 2"):
        timing.summarize([1, 2, 3], [1, 2])


@pytest.mark.parametrize("names", ["ab", "abc", "abcde"])
def test_every_contender_takes_every_place_equally_often(names):
    orders = [timing.order(names, number) for number in range(2 * len(names))]
    assert orders[1] == orders[0][::-1]
    places = collections.Counter(pair for order in orders for pair in enumerate(order))
    assert places == dict.fromkeys(itertools.product(range(len(names)), names), 2)


def test_times_go_to_their_contender_whatever_the_order():
    clock = itertools.count().__next__
    assert timing.take_turns({"a": clock, "b": clock}, range(3)) == {"a": [0, 3, 5], "b": [1, 2, 4]}


def test_a_timing_waits_for_its_own_queued_work_and_not_for_earlier_work(monkeypatch):
    queued, done = [100], []

    def synchronize():
        done.extend(queued)
        queued.clear()

    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(done))
    assert timing.seconds_per_call(lambda: queued.append(3), 4, synchronize) == 3


@pytest.mark.parametrize(("freedom", "tabulated"), [(2, 2.920), (4, 2.132), (30, 1.697)])
def test_the_t_value_is_that_of_the_tables(freedom, tabulated):
    assert resolution.student(freedom) == pytest.approx(tabulated, rel=0.003)


def test_an_interval_comes_from_the_crews_and_not_from_their_rounds():
    for rounds in (3, 300):
        result = resolution.estimate([[1.8] * rounds, [2.0] * rounds, [2.2] * rounds + [99]], [[2] * (rounds + 1)] * 3)
        assert [result[key] for key in ("low", "ratio", "high")] == pytest.approx([0.832, 1, 1.168], abs=0.001)
    assert resolution.estimate([[1], [1]], [[1]] * 9)["low"] is None


def between(low, high, crews=5):
    return {"low": low, "ratio": (low + high) / 2, "high": high, "crews": crews}


@pytest.mark.parametrize(
    ("result", "control", "expected"),
    [
        (between(1, 1.02), between(0.99, 1.01), "met"),
        (between(1.0201, 1.03), between(0.99, 1.01), "**missed**"),
        (between(1, 1.0201), between(0.99, 1.01), "unresolved"),
        (between(1, 1), between(0.98, 1.02), "unresolved"),
        (between(1, 1), between(1.011, 1.012), "unresolved"),
        (between(1, 1), between(1, 1, crews=4), "unresolved"),
        (between(2, 2), between(0.98, 1.02), "unresolved"),
    ],
)
def test_a_target_is_judged_on_the_worst_interval_and_only_beside_a_tight_control(result, control, expected):
    row = {
        "targets": {"off": 1.02, "native": 1.02},
        "variants": {"off": between(1, 1), "native": result, "control": control},
    }
    assert tables.verdict(row) == f"1.02, {expected}"


@pytest.mark.parametrize(
    ("low", "high", "agrees", "expected"),
    [(3, 4, True, "met"), (2.9, 4, True, "unresolved"), (2, 2.9, True, "**missed**"), (3, 4, False, "**missed**")],
)
def test_nms_meets_its_target_only_in_most_rounds_and_with_the_same_boxes(low, high, agrees, expected):
    assert tables.nms_verdict({**between(low, high), "agrees": agrees, "target": 3}) == f"3, {expected}"


@pytest.fixture
def run_crews(monkeypatch):
    """Runs a sequential comparison on a made-up clock. A step takes a second, or what `slowness(crew)` says."""

    def run(budget, **slowness):
        clock, numbers = [0.0], itertools.count()

        def worker(seconds):
            def ask(method, *_):
                clock[0] += seconds
                return [{"name": "step", "size": None, "seconds": seconds}] if method == "warm_up" else seconds

            return types.SimpleNamespace(ask=ask)

        def crew(workload, names, device):
            number = next(numbers)
            return contextlib.nullcontext({name: worker(slowness.get(name, lambda _: 1)(number)) for name in names})

        monkeypatch.setattr(workers, "crew", crew)
        monkeypatch.setattr(comparisons, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
        (row,) = comparisons.sequential("torch.made_up:step", "cpu", {"native": 1.02}, ["assert"], budget)
        return row, clock[0]

    return run


def test_a_quiet_run_stops_early_and_its_rivals_leave_earlier(run_crews):
    row, _ = run_crews(1000)
    crews = {name: len(samples) for name, samples in row["samples"].items()}
    assert crews == {"stock": 5, "control": 5, "native": 5, "assert": 3}
    assert tables.verdict(row) == "1.02, met"


@pytest.mark.parametrize("noisy", ["control", "native"])
def test_crews_are_added_until_the_noise_allows_a_verdict(run_crews, noisy):
    swing = {"control": 0.015, "native": 0.03}[noisy]
    row, _ = run_crews(1000, **{noisy: lambda crew: 1 + swing * (-1) ** crew})
    assert row["variants"]["control"]["crews"] > 5
    assert tables.verdict(row) == "1.02, met"


def test_a_control_that_stays_off_spends_the_budget_and_is_unresolved(run_crews):
    row, spent = run_crews(1000, control=lambda crew: 1.02)
    assert 900 < spent < 1010  # the first warm-up is outside the budget
    assert tables.verdict(row) == "1.02, unresolved"


def test_backward_and_the_sync_point_are_charged_to_the_checked_calls():
    row = {
        "name": "step",
        "rounds": 4,
        "checked_calls": 4,
        "launch_targets": {"portable defer": 4},
        "counts": {"stock": {"syncs": 2, "launches": 40}, "portable defer": {"syncs": 3, "launches": 57}},
        "variants": {"stock": {"seconds": 0.002}, "control": between(1, 1), "portable defer": between(1.1, 1.3)},
    }
    (cells,) = tables.costs(row)
    assert (cells["Syncs"], cells["Launches for each call"], cells["Target"]) == ("2 +1", "4.25", "4, **missed**")
    assert cells["Host time for each call"] == "100 µs (50.0 µs to 150 µs)"


@pytest.mark.parametrize(("portable", "expected"), [(43, "met"), (45, "**missed**")])
def test_a_cold_compile_is_judged_on_the_slower_path(portable, expected):
    cells = tables.compiling({"seconds": {"stock": 40, "native": 20, "portable": portable}, "target": 1.1})
    assert (cells["Target"], cells["Native"]) == (f"1.10, {expected} in one run", "0.50")


@pytest.mark.parametrize(("native", "expected"), [(12, "0.2, met"), (22, "0.2, **missed**")])
def test_the_gate_is_judged_by_what_it_adds_over_what_the_portable_checks_add(native, expected):
    times = {"stock": 10, "control": 10, "native async": native, "portable async": 50}
    samples = {name: [[time] * 2] * 3 for name, time in times.items()}
    results = {name: resolution.estimate(crews, samples["stock"]) for name, crews in samples.items()}
    cells = tables.gate({"name": "lookups", "rounds": 2, "target": 0.2, "samples": samples, "variants": results})
    assert (cells["Target"], float(cells["Gate over portable"].split()[0])) == (expected, (native - 10) / 40)


def test_every_mode_that_a_group_asks_for_has_its_setting_and_its_column():
    for name in (*variants.in_each_mode("native")[1:], *variants.in_each_mode("portable")[1:]):
        assert variants.SETTINGS[name]["SAFEOPS_MODE"] == name.split()[1]
        assert name.split()[1] in tables.HEADINGS[name]


def test_a_process_with_no_tracer_cannot_pass_for_one_that_traces(monkeypatch):
    monkeypatch.setattr(state, "status", {("torch", "index"): None})
    with pytest.raises(RuntimeError, match="trace ran with no tracer"):
        variants.verify("trace", "torch")


def test_steps_of_a_gpus_size_run_unasked_only_on_cuda():
    on_cpu, on_cuda = (groups.Run(device, False, 1) for device in ("cpu", "cuda:1"))
    assert {*groups.chosen(None, on_cuda)} - {*groups.chosen(None, on_cpu)} == {*groups.chosen(["gpu"], on_cpu)}
    assert groups.chosen(["gpu-dlrm"], on_cpu) == ["gpu-dlrm"]


@pytest.mark.parametrize(
    ("device", "framework", "portable_only", "expected"),
    [
        ("cpu", "torch", False, ["native", "portable"]),
        ("cuda:1", "torch", False, ["native", "portable"]),
        ("cpu", "torch", True, ["portable"]),
        ("npu", "torch", False, ["native", "portable"]),
        ("cpu", "paddle", False, ["portable"]),
    ],
)
def test_the_native_path_is_measured_where_there_is_one(device, framework, portable_only, expected):
    assert groups.Run(device, False, 1, portable_only).paths(framework) == expected


def test_durations_take_a_readable_unit():
    written = [tables.duration(seconds) for seconds in (2.5, 0.18, 7e-3, 3.21e-6, -2e-3)]
    assert written == ["2.5 s", "180 ms", "7.0 ms", "3.2 µs", "-2.0 ms"]


def test_a_table_keeps_zeros_and_drops_empty_columns():
    rows = [{"a": 0, "b": None, "c": None}, {"a": 1, "b": "x", "c": None}]
    assert tables.markdown(rows) == "| a | b |\n| --- | --- |\n| 0 |  |\n| 1 | x |"


def test_every_op_that_torch_checks_is_measured_at_three_sizes():
    unchecked = {"nonzero", "masked_select", "schedule", "gather_nd", "multiclass_nms", "matrix_nms"}
    assert collections.Counter(case.name for case in ops.guarded("cpu")) == dict.fromkeys({*catalog.OPS} - unchecked, 3)


def test_the_rivals_really_check():
    with modes.Checker(), pytest.raises(IndexError, match=r"outside \[-3, 2\]"):
        torch.zeros(3)[torch.tensor([0, 3])]
    with pytest.raises(AssertionError):
        variants.call_of("assert", Case("bad", lambda: None, lambda: False))()


def test_a_process_that_once_enabled_safeops_cannot_pass_for_stock():
    safeops.enable()
    safeops.disable()
    with (
        pytest.raises(RuntimeError, match="stock ran with the wrong guards"),
        variants.in_force("stock", "torch", "cpu"),
    ):
        pass


@pytest.mark.parametrize(
    ("reason", "real", "pretended", "complaint"),
    [
        (None, "native defer", "portable", "portable ran on the native path"),
        ("no compiler", "portable", "native defer", r"native defer ran on the portable path \(no compiler\)"),
    ],
)
def test_one_path_cannot_pass_for_the_other(monkeypatch, reason, real, pretended, complaint):
    monkeypatch.setattr(state, "status", {("torch", "index"): None, ("torch", "native checks"): reason})
    variants.verify(real, "torch")
    with pytest.raises(RuntimeError, match=complaint):
        variants.verify(pretended, "torch")


def test_a_failed_group_is_reported_and_fails_the_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(children, "python_of", lambda framework: str(tmp_path / "absent"))
    assert main(["--only", "paddle", "--results", str(tmp_path)]) == 1
    assert "absent is missing" in capsys.readouterr().err
    assert not json.loads((tmp_path / "paddle.json").read_text())["complete"]


def test_a_quick_run_gives_a_table_its_rounds_and_a_chart(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SAFEOPS_MODE", "off")  # the caller's settings must not reach the workers
    options = ["--quick", "--portable-only", "--results", str(tmp_path), "--chart", str(tmp_path / "chart.svg")]
    assert main(["--only", "dlrm", *options]) == 0
    (row,) = json.loads((tmp_path / "dlrm.json").read_text())["rows"]
    samples = row["samples"]
    assert {name: len(crews[0]) for name, crews in samples.items()} == dict.fromkeys(
        ["stock", "control", "portable", "assert", "dispatch mode"], row["rounds"]
    )
    assert row["variants"]["portable"] == resolution.estimate(samples["portable"], samples["stock"])
    assert row["intercepted_calls"] > 26
    printed = capsys.readouterr().out
    assert "Python 3." in printed.splitlines()[0]
    assert f"| DLRM, 26 embedding bags | {row['intercepted_calls']} | " in printed
    assert tables.spread(row["variants"]["portable"]) in printed
    assert ", unresolved |" in printed
    assert "DLRM, 26 embedding bags" in (tmp_path / "chart.svg").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_quick_run_gives_the_costs_of_each_mode(tmp_path, capsys):
    assert main(["--quick", "--only", "costs", "--results", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    for mode, syncs in ("raise", 8), ("async", 1), ("defer", 1), ("skip", 1):
        assert f"| A step of lookups and losses | 8 | `{mode}` | 0 +{syncs} | " in printed


@pytest.mark.slow
@pytest.mark.parametrize("group", groups.SETS["gpu"])
def test_a_step_of_a_gpus_size_runs_small_on_the_cpu(group):
    module, _, function = groups.GROUPS[group].args[0].partition(":")
    (case,) = getattr(importlib.import_module(f"benchmarks.workloads.torch.gpu.{module}"), function)("cpu")
    updated = []
    safeops.enable()
    with register_optimizer_step_post_hook(lambda optimizer, *_: updated.extend(optimizer.param_groups[0]["params"])):
        tokens = case.call()
    if tokens is None:
        gradients = [weight.grad.to_dense() for weight in updated if weight.grad is not None]
        assert 0 < torch.nn.utils.get_total_norm(gradients) < torch.inf
    else:
        assert tokens.shape == (4, 32 + 16)
    assert not safeops.events()
