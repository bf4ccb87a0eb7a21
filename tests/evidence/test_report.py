"""`SAFEOPS_REPORT`: which lines it gets, and that they stay whole."""

import collections
import os
import subprocess
import sys
import threading

import filelock
import numpy as np
import pytest
import torch

import safeops
from safeops._core.evidence import report as writer
from safeops._core.runtime.state import state
from tests.evidence.kit import PRELUDE, SAMPLES, lines_of, refuse, strict_json, suspect
from tests.process import environment, output_of, run_script

pytestmark = pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")


def columns(report, *names):
    return [tuple(line.get(name) for name in names) for line in lines_of(report)]


def test_every_fault_and_suspect_has_a_line_with_its_own_step_and_value(report):
    safeops.enable(report=report)
    state.rank = 3
    for state.step in (4, 9):
        refuse(np.array([0, state.step]))
        suspect()
    assert columns(report, "format", "rank", "step", "kind", "count", "value", "position") == [
        (1, 3, 4, "fault", 1, 4, [1]),
        (1, 3, 4, "suspect", 1, "NaN", [0, 3]),
        (1, 3, 9, "fault", 2, 9, [1]),
        (1, 3, 9, "suspect", 2, "NaN", [0, 3]),
    ]


@pytest.mark.parametrize("enabled", [False, True])
def test_each_dropped_step_is_in_its_scopes_report_with_its_step_value_and_dump(report, folder, device, enabled):
    if enabled:
        safeops.enable(mode="skip")
    table = torch.nn.Embedding(5, 2).to(device)
    optimizer = torch.optim.SGD(table.parameters(), 0.1)
    for last in (0, 7, 0, 0, 8):
        with safeops.guard(mode="skip", report=report, dump=folder):
            loss = table(torch.tensor([1, last]).to(device)).sum()
        loss.backward()
        optimizer.step()
    told = [row for row in columns(report, "kind", "step", "value", "dump") if row[0] != "rewrite"]
    assert told == [
        *[("fault", 1, 7, str(folder / "dump-01.npz")), ("skip", 1, 7, None)],
        *[("fault", 4, 8, str(folder / "dump-02.npz")), ("skip", 4, 8, None)],
    ]


def test_infinities_and_numpy_scalars_are_valid_json(report):
    refuse(np.array([-np.inf]), report=report, ignore=np.array([255]))
    with pytest.raises(safeops.BadValueError):
        safeops.safe_loss(lambda: np.float16("inf"), report=report)()
    assert columns(report, "value", "valid") == [("-Infinity", [0, 3]), ("Infinity", ["-Infinity", "Infinity"])]


def test_a_busy_remedy_writes_its_first_time_and_its_total(report, device):
    safeops.enable(report=report, fallback="nonzero")
    ones = torch.ones(2, device=device)
    for _ in range(500):
        ones.nonzero()
    ones.nonzero()
    assert columns(report, "count") == [(1,), (1,)]
    safeops.disable()
    safeops.disable()
    assert columns(report, "kind", "count", "total") == [("fallback", 1, None)] * 2 + [("fallback", 500, True)]


def test_each_scope_has_its_own_report_even_at_one_call_site(tmp_path, device):
    safeops.enable(report=tmp_path / "process", fallback="nonzero")
    for name in ("a", "b", "b"):
        with safeops.guard(report=tmp_path / name):
            torch.ones(2, device=device).nonzero()
    refuse(np.array([3]))
    safeops.disable()
    assert columns(tmp_path / "a", "count") == [(1,)]
    assert columns(tmp_path / "b", "count") == [(1,), (2,)]
    assert columns(tmp_path / "process", "kind") == [("fault",)]


@pytest.mark.parametrize("enabled", [False, True])
def test_a_scopes_report_gets_the_events_of_its_backward_pass(report, simulate, enabled):
    if enabled:
        safeops.enable()
    weights = torch.ones(4, device="npu", requires_grad=True)
    with safeops.guard(report=report):
        total = weights[torch.tensor([1, 1]).to("npu")].sum()
    assert not report.exists()
    total.backward()
    assert columns(report, "kind", "op") == [("rewrite", "index_put")]


def test_a_scopes_paths_apply_to_a_sync_point_after_it_and_after_disable(report, folder, device):
    safeops.enable(mode="defer")
    with safeops.guard(report=report, dump=folder):
        torch.ones(3, device=device).gather(0, torch.tensor([8]).to(device))
    safeops.disable()
    with pytest.raises(safeops.BadIndexError):
        safeops.check()
    assert columns(report, "value", "dump") == [(8, str(folder / "dump-01.npz"))]


def test_the_variable_applies_to_safeops_ops_without_enable(report, monkeypatch):
    monkeypatch.setenv("SAFEOPS_REPORT", str(report))
    suspect()
    assert columns(report, "kind", "op") == [("suspect", "nms")]


def test_a_torn_last_line_does_not_swallow_the_next(report):
    refuse(np.array([3]), report=report)
    with report.open("a") as file:
        file.write('{"format": 1, "ti')
    refuse(np.array([4]), report=report)
    first, torn, second = report.read_text().splitlines()
    assert (strict_json(first)["value"], torn, strict_json(second)["value"]) == (3, '{"format": 1, "ti', 4)


def test_a_report_that_was_moved_away_starts_again(report):
    refuse(np.array([3]), report=report)
    report.rename(report.with_suffix(".old"))
    refuse(np.array([4]), report=report)
    assert columns(report, "value") == [(4,)]


def test_a_writer_stuck_with_the_lock_does_not_stop_the_others(report, monkeypatch):
    monkeypatch.setattr(writer, "_PATIENCE", 0.02)
    report.parent.mkdir()
    report.touch()
    with filelock.FileLock(report.with_name(".events.jsonl.lock")), writer._turn(str(report)) as alone:
        assert not alone
        refuse(np.array([3]), report=report)
    assert columns(report, "value") == [(3,)]


def test_a_report_is_written_where_its_lock_cannot_be_made(report):
    report.with_name(".events.jsonl.lock").mkdir(parents=True)
    refuse(np.array([3]), report=report)
    assert columns(report, "value") == [(3,)]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no named pipes in folders")
def test_a_report_that_is_a_pipe_gets_its_lines_and_no_lock_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        refuse(np.array([3]), report=tmp_path / "pipe")
        assert strict_json(reader.read())["value"] == 3
    assert os.listdir(tmp_path) == ["pipe"]


def test_threads_share_a_report(report):
    safeops.enable(report=report)
    threads = [threading.Thread(target=lambda: [suspect() for _ in range(25)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(lines_of(report)) == safeops.events()[0].count == 100


def test_ranks_share_a_report_and_a_dump_cap_and_killing_them_leaves_every_line_whole(tmp_path, report, folder):
    script = tmp_path / "train.py"
    script.write_text(
        f"{PRELUDE}print(flush=True); input()\nfor n in range(3, 10**9):\n fault(n)\n if n == 60: print()"
    )
    variables = {"SAFEOPS_REPORT": str(report), "SAFEOPS_DUMP": str(folder)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-u", script]
    ranks = [subprocess.Popen(command, env=environment(RANK=str(n), **variables), **pipes) for n in range(4)]
    try:
        assert all(rank.stdout.readline() for rank in ranks)
        for rank in ranks:
            rank.stdin.write(b"\n")
            rank.stdin.flush()
        assert all(rank.stdout.readline() for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    values, dumps = collections.defaultdict(list), []
    for text in report.read_text().splitlines():
        if text.endswith("}"):  # a kill may tear the line being written, which would leave a gap if it were earlier
            line = strict_json(text)
            values[line["rank"]].append(line["value"])
            dumps += [line["dump"]] if "dump" in line else []
    assert sorted(values) == [0, 1, 2, 3]
    assert all(seen == list(range(3, max(seen[-1], 60) + 1)) for seen in values.values())
    assert sorted(dumps) == sorted(map(str, folder.iterdir())) and len(dumps) == 20


WORKERS = """
    import multiprocessing
    import safeops.auto
    import torch

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, item):
            for _ in range(3):
                torch.ops.aten.index_put(torch.ones(2), [torch.tensor([0])], torch.tensor(1.0))
            try:
                return torch.ones(3)[torch.tensor([10 + item])]
            except IndexError:
                return item

    if __name__ == "__main__":
        Data()[50]
        for method, workers in [("fork", 2), ("spawn", 1)]:
            if method in multiprocessing.get_all_start_methods():
                loader = torch.utils.data.DataLoader(Data(), num_workers=workers, multiprocessing_context=method)
                print(workers, len(list(loader)))
"""
PATCH = 'summary = "x"\nframework = "torch"\nops = ["index_put"]\ndevices = ["cpu"]\nremedy = "rewrite"\n'


@pytest.mark.portable  # Python writes every record, on either path
def test_forked_and_spawned_dataloader_workers_each_report_their_own_events_once(tmp_path, report):
    (tmp_path / "cpu.toml").write_text(PATCH)
    process = run_script(tmp_path, WORKERS, cold=True, SAFEOPS_REPORT=str(report), SAFEOPS_PATCHES="cpu.toml")
    loaders = [int(line.split()[0]) for line in output_of(process).splitlines()]
    lines = lines_of(report)
    faults = [line["value"] for line in lines if line["kind"] == "fault"]
    assert sorted(faults) == sorted([60, *[10, 11, 12, 13] * len(loaders)])
    totals = [line["count"] for line in lines if line.get("total")]
    assert sorted(totals) == sorted([3, *(12 // workers for workers in loaders for _ in range(workers))])
    assert process.stderr.count("safeops summary") == len({line["pid"] for line in lines}) == 1 + sum(loaders)
    assert process.stderr.count(", worker ") == sum(loaders)


def test_a_worker_that_imports_safeops_after_it_starts_ends_with_one_summary(tmp_path):
    (tmp_path / "work.py").write_text(PRELUDE)
    script = """
        import multiprocessing

        def job():
            import work
            work.fault()

        if __name__ == "__main__":
            for method in multiprocessing.get_all_start_methods():
                worker = multiprocessing.get_context(method).Process(target=job)
                worker.start()
                worker.join()
                print(worker.exitcode)
    """
    process = run_script(tmp_path, script)
    assert process.stdout.split() == ["0"] * process.stderr.count("safeops summary") != []


def test_the_stored_sample_reads_whole_and_todays_lines_keep_its_fields(report, folder, device):
    sample = lines_of(SAMPLES / "report-format-1.jsonl")
    assert [(line["format"], line["kind"], line["count"], line.get("value")) for line in sample] == [
        (1, "fallback", 1, None),
        (1, "suspect", 1, "NaN"),
        (1, "fault", 1, 80),
        (1, "fallback", 3, None),
    ]
    safeops.enable(report=report, dump=folder, fallback="nonzero")
    for _ in range(3):
        torch.ones(2, device=device).nonzero()
    suspect()
    refuse(np.array([80]))
    safeops.disable()
    assert len(lines_of(report)) == len(sample)
    for old, new in zip(sample, lines_of(report)):
        assert (new["format"], new["kind"], new["count"]) == (old["format"], old["kind"], old["count"])
        assert {name: type(new[name]) for name in old} == {name: type(value) for name, value in old.items()}
