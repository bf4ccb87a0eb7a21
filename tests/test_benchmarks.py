"""The benchmarks' arithmetic and bookkeeping. Nothing here asserts a speed."""

import collections
import itertools
import json

import pytest

import safeops
from benchmarks import children, tables, timing, variants
from benchmarks.__main__ import main
from benchmarks.workloads import Case
from benchmarks.workloads.torch import modes, ops
from safeops._core import catalog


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


@pytest.mark.parametrize(
    "ratio, control, expected",
    [
        (1.02, 1, "1.02, met"),
        (1.0201, 1, "1.02, **missed**"),
        (1.015, 0.99, "1.02, met, within noise"),
        (1.04, 1.01, "1.02, **missed**"),
    ],
)
def test_a_target_is_judged_on_the_worst_unrounded_ratio(ratio, control, expected):
    row = {
        "target": 1.02,
        "variants": {"off": {"ratio": 1}, "safeops": {"ratio": ratio}, "control": {"ratio": control}},
    }
    assert tables.verdict(row, "off", "safeops") == expected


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
    import torch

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


def test_a_failed_group_is_reported_and_fails_the_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(children, "python_of", lambda framework: str(tmp_path / "absent"))
    assert main(["--only", "paddle", "--results", str(tmp_path)]) == 1
    assert "absent is missing" in capsys.readouterr().err
    assert not json.loads((tmp_path / "paddle.json").read_text())["complete"]


def test_a_quick_run_gives_a_table_its_rounds_and_a_chart(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SAFEOPS_MODE", "off")  # the caller's settings must not reach the workers
    assert main(["--quick", "--only", "dlrm", "--results", str(tmp_path), "--chart", str(tmp_path / "chart.svg")]) == 0
    (row,) = json.loads((tmp_path / "dlrm.json").read_text())["rows"]
    samples = row["samples"]
    assert {name: len(times) for name, times in samples.items()} == dict.fromkeys(
        ["stock", "control", "safeops", "assert", "dispatch mode"], row["rounds"]
    )
    assert row["variants"]["safeops"] == timing.summarize(samples["safeops"], samples["stock"])
    assert row["guarded_calls"] > 26
    printed = capsys.readouterr().out
    assert "Python 3." in printed.splitlines()[0]
    assert f"| DLRM, 26 embedding bags | {row['guarded_calls']} | 1.20, " in printed
    assert tables.spread(row["variants"]["safeops"]) in printed
    assert "DLRM, 26 embedding bags" in (tmp_path / "chart.svg").read_text(encoding="utf-8")
