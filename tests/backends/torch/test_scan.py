"""`safeops.scan` finds every bad row and no other, and `safeops.without` leaves them out.

The tests marked `portable` are about the search for rows, which begins only once Python has the fault.
"""

import copy
import gc
import json
import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import safeops
from safeops._cli import main
from safeops._core.runtime.state import state
from tests import warm
from tests.backends.torch.test_samples import BAD, CLASSES, table, train
from tests.process import ROOT, environment, output_of, run_python

BAD_ROWS = [3, 4, 37, 63]


@pytest.fixture(autouse=True)
def frozen_heap_stays_hidden(monkeypatch):
    """Each scan would search the millions of objects that the suite's libraries hold, and find no model there."""
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 0)


def classifier(device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, CLASSES)).to(device)
    return model, lambda batch: F.cross_entropy(model(batch[0].to(device)), batch[1].to(device))


def scan(dataset, batch_size=8, **options):
    return safeops.scan(DataLoader(dataset, batch_size, **options), classifier()[1])


def test_each_bad_row_gets_its_own_error_and_the_summary_groups_them(place, capsys):
    dataset = table(BAD_ROWS)
    dataset.tensors[1][5] = -1
    bad = safeops.scan(DataLoader(dataset, 10, shuffle=True, drop_last=True), classifier(place)[1])
    assert {row: (error.value, error.samples) for row, error in bad.items()} == {
        row: (-1 if row == 5 else BAD, (row,)) for row in sorted([*BAD_ROWS, 5])
    }
    assert isinstance(bad[37], safeops.BadIndexError) and "from dataset[37]" in str(bad[37])
    assert capsys.readouterr().err.splitlines() == [
        "safeops scan read 64 rows, and found 5 bad.",
        "  4 rows: label 7 is outside [0, 3) (cross_entropy); see 3, 4, 37, 63",
        "  1 row: label -1 is outside [0, 3) (cross_entropy); see 5",
    ]
    assert safeops.events() == []


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.portable
def test_any_mix_of_faults_is_found_exactly(seed):
    """One fault may hide another: a bad label is refused before the loss shows another row's NaN."""

    class Failing(TensorDataset):
        def __getitem__(self, index):
            return 1 / 0 if kinds.get(index) == "loading" else super().__getitem__(index)

    choices = random.Random(seed)
    rows = choices.sample(range(64), choices.choice([1, 6, 30]))
    kinds = {row: choices.choice(["cross_entropy", "scan", "loading"]) for row in rows}
    features, labels = table([row for row in rows if kinds[row] == "cross_entropy"]).tensors
    features[[row for row in rows if kinds[row] == "scan"], 1] = torch.nan
    bad = scan(Failing(features, labels), choices.choice([2, 5, 16, 64]))
    assert {row: error.op for row, error in bad.items()} == kinds


@pytest.mark.portable
def test_a_block_of_bad_rows_at_the_start_is_not_taken_for_a_broken_model():
    assert list(scan(table(range(48)), 4)) == list(range(48))


def test_a_statistic_that_needs_several_rows_blames_none_for_that():
    def step(batch):
        return F.cross_entropy(batch[0][:, :CLASSES] / batch[0].std(), batch[1]) / batch[0][:, 0].std()

    assert list(safeops.scan(DataLoader(table(BAD_ROWS), 8), step)) == BAD_ROWS


@pytest.mark.current
def test_a_nan_gets_the_op_in_which_it_was_born_and_a_gradient_only_with_backward(capsys):
    model, dataset = nn.Linear(1, 1, bias=False), torch.ones(16, 1)
    dataset[5], dataset[9] = -1, 0
    nn.init.ones_(model.weight)
    loader = DataLoader(dataset, 4)
    forward, both = (safeops.scan(loader, lambda x: model(x).sqrt().sum(), backward=flag) for flag in (False, True))
    assert (list(forward), list(both)) == ([5], [5, 9])
    assert (forward[5].origin.op, forward[5].origin.backward) == ("sqrt", False)
    assert (both[9].argument, both[9].origin.op, both[9].origin.backward) == ("weight.grad", "sqrt", True)
    assert "value NaN is not finite (scan, born at " in capsys.readouterr().err


def test_a_fault_of_every_batch_ends_the_scan_early(capsys):
    seen = []
    with pytest.raises(
        safeops.BadIndexError, match=r"(?s)no row's doing.*in the model or the step.*5 batches in a row"
    ):
        safeops.scan(DataLoader(range(10**6), 4), lambda rows: F.one_hot(seen.append(rows) or rows * 0 + 3, 3))
    assert len(seen) < 500
    assert "stopped after 20 rows, and found none bad" in capsys.readouterr().err
    with pytest.raises(safeops.BadInputError, match=r"(?s)step: KeyError: 'x'\n  at .*test_scan.py.*no row's doing"):
        safeops.scan(DataLoader(range(4), 4), lambda rows: {}["x"])


def test_a_fault_of_a_combination_is_said_to_be_so_and_the_scan_goes_on(capsys):
    def step(rows):
        return torch.tensor(torch.nan if {9, 10} <= set(rows.tolist()) or 30 in rows else 0.0)

    assert list(safeops.scan(DataLoader(range(32), 4), step)) == [30]
    assert "1 batch failed through no row's doing" in (said := capsys.readouterr().err)
    assert "the cause is their combination" in said


@pytest.mark.parametrize("mode", [None, "skip"])
@pytest.mark.parametrize("backward", [False, True])
def test_models_random_streams_the_loader_and_the_settings_stay_as_they_were(backward, mode):
    def snapshot():
        gradients = [weight.grad for weight in model.parameters()]
        tensors = (
            model.state_dict(),
            gradients,
            table_.weight.data,
            torch.get_rng_state(),
            loader.generator.get_state(),
        )
        others = (random.getstate(), np.random.get_state()[1].tolist(), list(state.lingering), state.outside)
        return copy.deepcopy(tensors), others

    def noisy(batch):
        return step(batch) + table_(batch[1] % 3).sum() * random.random() * np.random.rand()

    if mode:
        safeops.enable(mode=mode)
    (model, step), table_, dataset = classifier(), nn.Embedding(3, 8, max_norm=0.1), table(BAD_ROWS)
    dataset.tensors[0][20] = torch.nan
    loader = DataLoader(dataset, 8, shuffle=True, generator=torch.Generator())
    model[0].weight.grad = torch.ones(8, 4)
    tensors, others = snapshot()
    assert list(safeops.scan(loader, noisy, backward=backward)) == sorted([*BAD_ROWS, 20])
    torch.testing.assert_close(snapshot()[0], tensors, rtol=0, atol=0)
    assert snapshot()[1] == others


class Bucketed(data.Sampler):
    def __init__(self):
        self.epoch, self.drop_last = 0, True

    def __iter__(self):
        self.epoch += 1
        return iter([range(start, min(start + 10, 64)) for start in range(0, 60 if self.drop_last else 64, 10)])


def test_it_covers_what_the_sampler_can_give():
    dataset, buckets = table(BAD_ROWS), Bucketed()
    assert list(scan(dataset, sampler=data.WeightedRandomSampler([0] * 4 + [1] * 60, 2))) == [4, 37, 63]
    assert list(scan(dataset, sampler=data.SubsetRandomSampler(range(30, 50)))) == [37]
    assert list(scan(data.Subset(dataset, range(30, 64)))) == [37, 63]
    assert list(scan(dataset, None, sampler=data.BatchSampler(range(64), 10, drop_last=True))) == BAD_ROWS
    assert (list(scan(dataset, 1, batch_sampler=buckets)), buckets.epoch) == (BAD_ROWS, 0)


class Files(data.Dataset):
    opened_by = None

    def __init__(self, folder):
        self.samples, self.table = [folder / f"{row}.png" for row in range(64)], table(BAD_ROWS)
        for path in self.samples:
            path.touch()

    def __len__(self):
        return 64

    def __getitem__(self, row):
        assert self.opened_by == os.getpid()
        return self.table[int(self.samples[row].stem)] if row != 20 else (self.samples[row] / "gone").open()


def open_in_worker(_):
    data.get_worker_info().dataset.opened_by = os.getpid()


def test_workers_are_set_up_as_the_loaders_and_each_row_has_its_file(tmp_path):
    bad = scan(Files(tmp_path), num_workers=2, worker_init_fn=open_in_worker)
    assert list(bad) == sorted([*BAD_ROWS, 20])
    assert all(str(error).endswith(f"from dataset[{row}] ({tmp_path / str(row)}.png)") for row, error in bad.items())
    assert str(bad[20]).startswith("loading: NotADirectoryError")
    assert torch.multiprocessing.active_children() == []


class Stream(data.IterableDataset):
    def __iter__(self):
        return zip(*table(BAD_ROWS).tensors)


def test_a_row_of_a_stream_is_its_position():
    bad = scan(Stream(), 10, drop_last=True)
    assert list(bad) == BAD_ROWS
    assert scan(safeops.without(Stream(), bad)) == {}
    assert len(list(safeops.without(Stream(), bad))) == 60


def test_a_row_that_mosaics_spoil_now_and_then_is_not_blamed():
    class Mosaic(TensorDataset):
        def __getitem__(self, row):
            return self.tensors[0][row], max(self.tensors[1][[row, random.randrange(64)]])

    random.seed(0)
    assert list(scan(Mosaic(*table().tensors), 16)) == [37]


def test_ctrl_c_keeps_what_was_found_and_restores_the_model(tmp_path, capsys):
    (model, step), dataset = classifier(), table(BAD_ROWS)

    def interrupted(batch):
        if batch[0].min() > 0.7:
            raise KeyboardInterrupt
        return step(batch)

    with pytest.raises(KeyboardInterrupt):
        safeops.scan(DataLoader(dataset, 8), interrupted, report=tmp_path / "bad.jsonl")
    assert safeops.without(dataset, tmp_path / "bad.jsonl").indices == sorted(set(range(64)) - {3, 4, 37})
    assert "was interrupted after 48 rows, and found 3 bad" in capsys.readouterr().err
    assert model[1].num_batches_tracked == 0


@pytest.mark.portable
def test_a_model_that_was_made_before_gc_freeze_is_restored_too(monkeypatch):
    monkeypatch.undo()
    model, step = classifier()
    gc.freeze()
    safeops.scan(DataLoader(table(BAD_ROWS), 8), step)
    assert model[1].num_batches_tracked == 0 and gc.get_freeze_count()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.portable
def test_a_report_gives_the_rows_of_its_last_scan_however_it_was_saved(encoding, tmp_path, capsys):
    path = tmp_path / "bad.jsonl"
    for rows in (BAD_ROWS, [7, 9]):
        safeops.scan(DataLoader(table(rows), 8), classifier()[1], report=path)
    path.write_bytes((path.read_text().replace("\n", "\r\n") + '{"format": 1, "ki').encode(encoding))
    assert safeops.without(list(range(64)), str(path)) == [row for row in range(64) if row not in (7, 9)]
    with pytest.raises(safeops.ConfigError, match="made for a dataset of 64 rows, and this one has 63"):
        safeops.without(list(range(63)), path)
    capsys.readouterr()
    assert main(["explain", str(path)]) == 0
    assert "2 bad rows of 64:\n  2 rows: label 7 is outside [0, 3) (cross_entropy); see 7, 9" in capsys.readouterr().out


def test_an_edited_report_loses_no_row_in_silence(tmp_path, capsys):
    path = tmp_path / "bad.jsonl"
    safeops.scan(DataLoader(table(), 8), classifier()[1], report=path)
    began, fault = (json.dumps(json.loads(line), sort_keys=True) for line in path.read_text().splitlines())
    path.write_text(f"# checked\n{began}\n{fault}\n")
    assert main(["explain", str(path)]) == 0
    assert "1 bad row of 64" in capsys.readouterr().out
    path.write_text(f"{began}\n{fault},\n")
    with pytest.raises(safeops.ConfigError, match="line 2 of the report is not JSON"):
        safeops.without(table(), path)


@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
def test_the_report_of_a_skip_run_leads_to_a_clean_one(tmp_path, capsys):
    path, subset = tmp_path / "run.jsonl", data.Subset(table(BAD_ROWS), range(4, 64))
    safeops.enable(mode="skip", report=path)
    train(DataLoader(subset, 8), "cpu")
    assert main(["explain", str(path)]) == 0
    assert "3 steps dropped: 0, 4, 7\n3 bad rows of 64:" in capsys.readouterr().out
    rest = safeops.without(subset, path)
    assert (type(rest), rest.dataset, len(rest), len(subset)) == (data.Subset, subset.dataset, 57, 60)
    assert scan(rest) == {}


def test_a_report_of_the_first_release_states_no_length_and_is_accepted(tmp_path):
    old = ROOT / "tests" / "samples" / "report-format-1.jsonl"
    line = json.loads(old.read_text().splitlines()[0])
    (tmp_path / "old.jsonl").write_text(json.dumps({**line, "samples": [1]}))
    assert (safeops.without([5, 6, 7], old), safeops.without((5, 6, 7), tmp_path / "old.jsonl")) == ([5, 6, 7], (5, 7))
    assert main(["explain", str(old)]) == 0


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: safeops.scan([1, 2], print), "expected torch's or Paddle's DataLoader"),
        (lambda: safeops.scan(DataLoader([1]), None), "step must be a function"),
        (lambda: safeops.scan(DataLoader([1]), lambda _: None, backward=True), "step must return a loss"),
        (lambda: safeops.without([1], [1]), "1 is no index into a dataset of 1 rows"),
        (lambda: safeops.without(DataLoader([1]), []), "Pass a loader's `.dataset`"),
        (lambda: safeops.without([1], "absent.jsonl"), "cannot be read"),
        (lambda: safeops.without([1], __file__), "is not a safeops report"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(call, said):
    with pytest.raises(safeops.ConfigError, match=said):
        call()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.portable
def test_the_trainers_loader_and_its_dataset_keeps_its_type(tmp_path):
    datasets, transformers = pytest.importorskip("datasets"), pytest.importorskip("transformers")
    tokens = [[5] * 7 + [50 if row in BAD_ROWS else 6] for row in range(64)]
    dataset = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens, "text": ["a"] * 64})
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1))
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], dataloader_drop_last=True)
    loader = transformers.Trainer(model, arguments, train_dataset=dataset).get_train_dataloader()
    bad = safeops.scan(loader, lambda batch: model(**batch).loss, report=tmp_path / "bad.jsonl")
    rest = safeops.without(dataset, tmp_path / "bad.jsonl")
    assert (list(bad), bad[3].module, type(rest), len(rest)) == (BAD_ROWS, "transformer.wte", datasets.Dataset, 60)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.portable
def test_pygs_loader_and_an_edge_that_leaves_its_graph():
    graphs, loaders = pytest.importorskip("torch_geometric.data"), pytest.importorskip("torch_geometric.loader")
    ends = [1000 if row in BAD_ROWS else 1 for row in range(64)]
    rows = [graphs.Data(x=torch.ones(3, 4), edge_index=torch.tensor([[0], [end]])) for end in ends]
    assert list(safeops.scan(loaders.DataLoader(rows, 16), lambda batch: batch.x[batch.edge_index[1]])) == BAD_ROWS


RANK = """
import torch, torch.distributed as dist, safeops
from torch.utils import data
from tests.backends.torch.test_scan import BAD_ROWS, table

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)))
dataset, seen = table(BAD_ROWS), set()

def step(batch):
    seen.update(batch[0][:, 0].tolist() if len(batch[0]) == 8 else ())
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

loader = data.DataLoader(dataset, 8, sampler=data.DistributedSampler(dataset))
assert list(safeops.scan(loader, step, backward=True, report="bad.jsonl")) == BAD_ROWS
assert len(seen) == 32 and len(safeops.without(dataset, "bad.jsonl")) == 60
model(torch.rand(2, 4)).sum().backward()  # the ranks are still in step
dist.destroy_process_group()
"""


@pytest.mark.current
@pytest.mark.portable
def test_each_rank_scans_its_share_and_all_get_the_whole_answer(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    rank = ["--no-python", warm.python(environment(), dynamo=True), "rank.py"]
    process = run_python(*launcher, "--rdzv-endpoint=127.0.0.1:0", *rank, cwd=tmp_path, timeout=200)
    output_of(process)
    assert process.stderr.count("safeops scan read 64 rows, and found 4 bad.") == 1
