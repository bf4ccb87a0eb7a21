"""An error names the samples that hold the offender, and never an innocent one."""

import gc
import json
import os
import pickle
import queue
import random
import re
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import safeops
from safeops._causes.rows import batches
from safeops._cli import main
from safeops._core.evidence import summary
from safeops._core.runtime.state import state
from safeops._training import steps

CLASSES, BAD = 3, 7
MODES = ["raise", "async", "defer", "debug"]


def table(bad=(37,), size=64):
    features, labels = torch.linspace(0, 1, size * 4).view(size, 4), torch.arange(size) % CLASSES
    labels[list(bad)] = BAD
    return TensorDataset(features, labels)


def shuffled(dataset, batch_size=8, **options):
    return DataLoader(dataset, batch_size, shuffle=True, generator=torch.Generator().manual_seed(1), **options)


def classify(model, batch, device):
    features, labels = batch[:2]
    return F.cross_entropy(model(features.to(device)), labels.to(device))


def train(loader, device, loss=classify):
    model = nn.Linear(4, CLASSES).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in loader:
        optimizer.zero_grad()
        loss(model, batch, device).backward()
        optimizer.step()


def refusal(*arguments, **options):
    with pytest.raises(safeops.BadInputError) as caught:
        train(*arguments, **options)
    return caught.value


def candidates(error):
    assert error.samples == ()
    assert "from dataset" not in str(error)
    return [int(index) for index in re.search(r"Candidates, .*: dataset indices (.*)", str(error))[1].split(", ")]


def ahead(loader, depth):
    waiting = []
    for batch in loader:
        waiting.append(batch)
        if len(waiting) > depth:
            yield waiting.pop(0)
    yield from waiting


def in_background(loader):
    waiting = queue.Queue()
    thread = threading.Thread(target=lambda: [waiting.put(batch) for batch in loader] + [waiting.put(None)])
    thread.start()
    thread.join()
    return iter(waiting.get, None)


@pytest.mark.parametrize("mode", MODES)
def test_a_shuffled_bad_label_is_named_in_each_mode(mode, place):
    safeops.enable(mode=mode)
    error = refusal(shuffled(table()), place)
    assert error.samples == (37,)
    assert f"from dataset[37], at batch[1][{error.position[0]}]" in str(error)
    assert pickle.loads(pickle.dumps(error)).samples == steps.decode(steps.encode(error), 1).samples == (37,)


def test_every_bad_row_of_the_batch_is_named(device):
    safeops.enable(mode="defer")
    assert refusal(DataLoader(table([17, 21, 40]), 8), device).samples == (17, 21)


@pytest.mark.parametrize("options", [{}, {"in_order": False}], ids=["in order", "out of order"])
def test_workers_are_followed_across_epochs_and_a_break(options, device):
    if options and "in_order" not in DataLoader.__init__.__code__.co_varnames:
        pytest.skip("this torch's workers always answer in order")
    safeops.enable(mode="defer")
    loader = shuffled(table(), num_workers=2, persistent_workers=True, **options)
    next(iter(loader))
    assert [refusal(loader, device).samples for _ in range(3)] == [(37,)] * 3
    loader._iterator._shutdown_workers()  # left to the garbage collector, each would take five seconds


def test_a_workers_error_does_not_shift_the_later_batches(device):
    class Failing(TensorDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) if index != 3 else 1 / 0

    safeops.enable()
    iterator = iter(DataLoader(Failing(*table().tensors), 8, num_workers=1, multiprocessing_context="fork"))
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert refusal(iterator, device).samples == (37,)
    iterator._shutdown_workers()


def test_subsets_and_a_distributed_sampler_lead_to_the_index_in_the_whole_dataset(device):
    safeops.enable(mode="defer")
    subset = data.Subset(data.Subset(table(), torch.arange(63, 0, -1)), np.arange(10, 50))
    named = []
    for rank in range(2):
        try:
            train(DataLoader(subset, 4, sampler=data.DistributedSampler(subset, 2, rank)), device)
        except safeops.BadIndexError as error:
            named += error.samples
    assert named == [37]


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("prefetch", [lambda loader: ahead(loader, 1), lambda loader: ahead(loader, 4), in_background])
def test_a_prefetcher_does_not_move_the_blame(prefetch, mode, device):
    safeops.enable(mode=mode)
    assert refusal(prefetch(DataLoader(table([19, 26]), 8)), device).samples == (19,)


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda labels: labels.flatten(),
        lambda labels: labels[:, 1:].flatten(),
        lambda labels: F.pad(labels, (0, 1), value=-100)[:, 1:].flatten(),
        lambda labels: labels.t().flatten(),
        lambda labels: labels[:, 7].float().long(),
    ],
    ids=["flat", "shifted", "shifted and padded", "time first", "a column"],
)
def test_rearranged_labels_are_followed_past_tokens_with_the_same_number(arrange, mode, device):
    def loss(model, batch, device):
        labels = arrange(batch[1]).to(device)
        return F.cross_entropy(model(torch.ones(len(labels), 4, device=device)), labels)

    labels = torch.zeros(32, 10, dtype=torch.long)
    labels[18, 7] = BAD
    safeops.enable(mode=mode)
    error = refusal(shuffled(TensorDataset(torch.full((32, 10), BAD), labels), 4), device, loss)
    assert error.samples == (18,)
    assert re.search(r"at batch\[1\]\[\d, 7\]", str(error))


@pytest.mark.parametrize("mode", [pytest.param("raise", marks=pytest.mark.portable), "defer"])
@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_no_innocent_row_is_ever_named(mode, batch_size, device):
    """Other fields are full of the same number, and half of the time the bad label is made after loading."""
    safeops.enable(mode=mode)
    named = 0
    for seed in range(20):
        generator = torch.Generator().manual_seed(seed)
        features, labels = table([], 32).tensors
        guilty, is_made = 8 + seed, seed % 2
        labels[guilty] = 100 if is_made else BAD
        lengths = torch.where(torch.rand(32, generator=generator) < 0.3, BAD, 1)

        def loss(model, batch, device):
            batch[1].clamp_(max=BAD)
            return classify(model, batch, device)

        loader = DataLoader(TensorDataset(features, labels, lengths, torch.arange(32)), batch_size)
        error = refusal(ahead(loader, 2) if seed % 3 == 0 else loader, device, loss)
        assert error.samples == (guilty,) or guilty in candidates(error), (seed, str(error))
        named += bool(error.samples)
    assert named >= 8


def test_labels_that_count_from_one_and_are_shifted_in_place_are_not_mistaken(place):
    def loss(model, batch, device):
        return classify(model, (batch["x"], batch["labels"].sub_(1)), device)

    safeops.enable(mode="defer")
    rows = [{"x": torch.ones(4), "labels": label} for label in (1, CLASSES, 2, CLASSES + 1)]
    assert candidates(refusal(DataLoader(rows, 4), place, loss)) == [0, 1, 2, 3]


def test_a_batch_that_is_overwritten_before_the_sync_point_is_still_traced(device):
    def loss(model, batch, device):
        result = classify(model, (batch[0], batch[1].clone()), device)
        batch[1].fill_(BAD)
        return result

    safeops.enable(mode="defer")
    assert refusal(shuffled(table()), device, loss).samples == (37,)


def test_a_fault_that_no_sample_shows_lists_the_batch_as_candidates(device):
    def loss(model, batch, device):
        return classify(model, (batch[0], batch[1] + 5 * (batch[2] == 20)), device)

    safeops.enable()
    dataset = TensorDataset(*table([]).tensors, torch.arange(64))
    assert candidates(refusal(DataLoader(dataset, 8), device, loss)) == list(range(16, 24))
    safeops.disable()
    safeops.enable()
    assert candidates(refusal(ahead(DataLoader(dataset, 8), 1), device, loss)) == list(range(16, 32))


def test_a_batch_that_serves_several_steps_is_still_named(device):
    safeops.enable(mode="defer")
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)

    def loss(model, batch, device):
        for _ in range(5):
            optimizer.step()
        return classify(model, batch, device)

    assert refusal(shuffled(table()), device, loss).samples == (37,)


def test_a_finished_loop_is_no_candidate_for_a_later_fault(device):
    safeops.enable()
    train(shuffled(table([])), device)
    with pytest.raises(safeops.BadIndexError) as caught:
        F.embedding(torch.tensor([2], device=device), torch.ones(2, 2, device=device))
    assert "dataset" not in str(caught.value)


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_another_loader_whose_label_is_valid_is_not_blamed(mode, device):
    safeops.enable(mode=mode)
    wide = DataLoader(data.Subset(table([61], 128), range(24, 88)), 8)  # its 7 comes at the same step and place
    error = refusal((batch for batch, _ in zip(DataLoader(table(), 8), wide)), device)
    assert {37, 61} <= {int(index) for index in re.findall(r"\d+", str(error).partition("Candidates")[2])}
    assert error.samples == ()
    safeops.disable()
    safeops.enable(mode=mode)
    other = DataLoader(table([34]), 8)
    assert refusal((batch for batch, _ in zip(DataLoader(table(), 8), other)), device).samples == (37,)


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_each_thread_is_told_of_its_own_loader(mode, device):
    safeops.enable(mode=mode)
    barrier, named = threading.Barrier(2, timeout=60), {}

    def loss(model, batch, device):
        barrier.wait()
        return classify(model, batch, device)

    def work(first):
        loader = DataLoader(data.Subset(table([first + 13], 128), range(first, first + 16)), 8)
        named[first] = refusal(loader, device, loss).samples

    threads = [threading.Thread(target=work, args=(first,)) for first in (0, 48)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert named == {0: (13,), 48: (61,)}


def by_length(samples):
    return sorted(samples, key=lambda sample: -float(sample[0][0]))


class Sorting:
    def __call__(self, samples):
        return data.default_collate(by_length(samples))


def refilling(samples):
    good = [sample for sample in samples if sample is not None]
    return data.default_collate(good + good[: len(samples) - len(good)])


class ReadsInOrder(TensorDataset):
    """As h5py demands."""

    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


class ReadsWholeBatches(TensorDataset):
    def __getitem__(self, indices):
        return super().__getitem__(sorted(indices))


def with_gaps():
    return [None if index % 10 == 0 else sample for index, sample in enumerate(table())]


REORDERING = {
    "collate sorts": lambda: DataLoader(table(), 8, shuffle=True, collate_fn=Sorting()),
    "collate reverses": lambda: DataLoader(table(), 8, shuffle=True, collate_fn=lambda s: refilling(s[::-1])),
    "collate refills": lambda: DataLoader(with_gaps(), 16, shuffle=True, collate_fn=refilling),
    "dataset sorts": lambda: DataLoader(ReadsInOrder(*table().tensors), 8, shuffle=True),
    "dataset sorts a whole batch": lambda: DataLoader(
        ReadsWholeBatches(*table().tensors), None, sampler=data.BatchSampler(data.RandomSampler(range(64)), 8, False)
    ),
}


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("name", REORDERING)
def test_the_row_is_named_however_its_batch_was_reordered(name, mode, device):
    safeops.enable(mode=mode)
    for seed in range(5):
        torch.manual_seed(seed)
        assert refusal(REORDERING[name](), device).samples == (37,)


def test_a_collate_function_that_cannot_take_one_row_leaves_candidates(device):
    safeops.enable()
    loader = DataLoader(table(), 8, collate_fn=lambda samples: data.default_collate(samples[1:]))
    assert candidates(refusal(loader, device)) == list(range(32, 40))


def test_a_square_batch_with_time_first_gives_the_sample_and_not_the_time_step(device):
    def loss(model, batch, device):
        return F.embedding(batch.to(device), model.weight).sum()

    rows = torch.zeros(16, 4, dtype=torch.long)
    rows[9, 3] = BAD
    safeops.enable()
    loader = DataLoader(list(rows), 4, collate_fn=lambda samples: nn.utils.rnn.pad_sequence(samples))
    assert refusal(loader, device, loss).samples == (9,)


def annotations(bad):
    counts = [1 + index % 3 for index in range(12)]
    targets = [{"labels": torch.ones(count, dtype=torch.long), "image_id": torch.tensor([BAD])} for count in counts]
    targets[bad]["labels"][-1] = BAD
    return [(torch.ones(3, 5, 5), target) for target in targets]


def sampled_loss(model, labels, device):
    drawn = labels.repeat(3).flip(0).to(device)
    return F.cross_entropy(model(torch.ones(len(drawn), 4, device=device)), drawn)


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize("bad", [1, 10])
def test_a_detectors_list_of_targets_is_searched_by_key(bad, batch_size, mode, device):
    def loss(model, batch, device):
        return sampled_loss(model, torch.cat([target["labels"] for target in batch[1]]), device)

    safeops.enable(mode=mode)
    loader = DataLoader(annotations(bad), batch_size, collate_fn=lambda samples: tuple(zip(*samples)))
    assert refusal(loader, device, loss).samples == (bad,)


def test_joined_labels_are_not_taken_for_rows_when_they_are_as_many(device):
    def collate(samples):
        return {"labels": torch.cat(samples)}

    safeops.enable()
    rows = [torch.tensor(labels, dtype=torch.long) for labels in ([1, BAD], [], [1], [2])]
    error = refusal(DataLoader(rows, 4, collate_fn=collate), device, lambda m, b, d: sampled_loss(m, b["labels"], d))
    assert error.samples == (0,)


def test_an_iterable_dataset_gives_the_batch_and_the_row(device):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return zip(*table().tensors)

    safeops.enable(mode="defer")
    error = refusal(DataLoader(Stream(), 8), device)
    assert error.samples == ()
    assert "from row 5 of batch 4" in str(error)


def test_a_sampler_of_whole_batches_is_followed(device):
    safeops.enable()
    sampler = data.BatchSampler(range(64), 8, drop_last=False)
    assert refusal(DataLoader(table(), None, sampler=sampler), device).samples == (37,)


def test_an_image_folders_path_is_shown_inert(tmp_path, device):
    folders = pytest.importorskip("torchvision.datasets")
    odd = "b" if os.name == "nt" else "b\x1b[2J\n"
    for name in ("0/a", "1/a", "2/a", f"3/{odd}"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.png").touch()
    safeops.enable()
    dataset = data.ConcatDataset([list(zip(torch.ones(2, 4), [0, 1])), folders.ImageFolder(tmp_path, loader=_ones)])
    error = refusal(shuffled(dataset), device)
    assert error.samples == (5,)
    assert f"from dataset[5] ({tmp_path / '3' / ascii(odd)[1:-1]}.png)" in str(error)


def _ones(path):
    return torch.ones(4)


@safeops.safe_loss
def squared(output):
    return output.square().mean()


def regress(model, batch, device):
    return squared(model(batch[0].to(device).flatten(1)[:, :4]))


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("width", [4, 20_000])
def test_a_nan_that_came_from_the_data_is_named(width, mode, device):
    features = torch.ones(32, width)
    features[[13, 18], 2] = torch.nan
    safeops.enable(mode=mode)
    error = refusal(ahead(DataLoader(TensorDataset(features), 8), 1), device, regress)
    assert error.samples == (13,)
    assert "The batch was already not finite: batch[0][5, 2] is NaN." in str(error)


def test_a_nan_that_the_model_made_clears_the_batch(device):
    safeops.enable()
    error = refusal(DataLoader(table([]), 8), device, lambda model, batch, device: squared(model.weight * torch.nan))
    assert candidates(error) == list(range(8))
    assert "The batch was finite" in str(error)


def test_missing_values_that_the_program_handles_are_not_blamed(device):
    def loss(model, batch, device):
        output = model(batch[0].nan_to_num().to(device))
        return squared(output * (torch.nan if 40 in batch[1] else 1))

    features = torch.ones(64, 4)
    features[1::8] = torch.nan
    safeops.enable()
    error = refusal(DataLoader(TensorDataset(features, torch.arange(64)), 8), device, loss)
    assert candidates(error) == list(range(40, 48))
    assert "The batch was" not in str(error)


def test_a_nan_that_the_loop_wrote_into_the_batch_is_not_blamed_on_its_row(device):
    def loss(model, batch, device):
        batch[0][3] = torch.nan
        return regress(model, batch, device)

    safeops.enable()
    error = refusal(DataLoader(TensorDataset(torch.ones(8, 20_000)), 8), device, loss)
    assert candidates(error) == list(range(8))
    assert "The batch was finite" in str(error)


@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
@pytest.mark.parametrize("depth", [0, 2])
def test_skip_reports_and_lists_the_samples_that_it_dropped_steps_for(depth, place, tmp_path):
    dataset = table([3, 11, 37])
    dataset.tensors[0][50, 1] = torch.nan
    safeops.enable(mode="skip", report=tmp_path / "report.jsonl")
    loader = DataLoader(dataset, 8)
    for _ in range(2):
        train(ahead(loader, depth) if depth else loader, place)
    lines = [json.loads(line) for line in (tmp_path / "report.jsonl").read_text().splitlines()]
    dropped = [line["samples"] for line in lines if line["kind"] == "skip"]
    assert [samples[0] for samples in dropped] == [3, 11, 37, 50] * 2
    text = summary._text(safeops.events())
    assert "steps were dropped for these dataset indices: [3, 11, 37, 50]" in text
    assert "SAFEOPS_MODE" not in text


@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
def test_a_long_run_in_skip_drops_for_guilty_rows_alone(device):
    def loss(model, batch, device):
        return classify(model, (batch[0], batch[1].clamp(max=BAD)), device)

    features, labels = table(range(41, 400, 53), 400).tensors
    labels[67::53] = 100  # these become the bad label only after loading
    lengths = torch.where(torch.rand(400, generator=torch.Generator().manual_seed(0)) < 0.2, BAD, 1)
    safeops.enable(mode="skip")
    train(ahead(DataLoader(TensorDataset(features, labels, lengths), 4), 1), device, loss)
    assert list(state.history.dropped) == list(range(41, 400, 53))


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_the_dump_holds_the_samples_and_the_batch(mode, device, tmp_path, capsys):
    safeops.enable(mode=mode, dump=tmp_path)
    refusal(DataLoader(table(), 8), device)
    with np.load(tmp_path / "dump-01.npz") as dump:
        manifest = json.loads(dump["manifest.json"])
        saved = next(dump[entry["array"]] for entry in manifest["inputs"] if entry["name"] == "batch[0]")
    assert manifest["samples"] == [37]
    assert np.array_equal(saved, table().tensors[0][32:40])
    assert main(["replay", str(tmp_path / "dump-01.npz")]) == 1
    assert re.search(r"samples +dataset indices \[37\]", capsys.readouterr().out)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_valid_program_is_unchanged(workers):
    def run():
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        loader = DataLoader(table([]), 8, shuffle=True, num_workers=workers)
        iterator = iter(loader)
        seen = [features.tolist() for features, _ in iterator]
        with pytest.raises(NotImplementedError):
            pickle.dumps(iterator)
        copy = pickle.loads(pickle.dumps(loader))
        return seen, sorted(vars(iterator)), sorted(vars(copy)), torch.rand(()), random.random(), np.random.rand()

    plain = run()
    safeops.enable()
    assert run() == plain
    assert len(batches.recent().batches()) == 8
    next(iter(DataLoader(table(), 8)))[1].resize_(1000)


def test_what_is_kept_is_bounded_and_forgotten():
    safeops.enable()
    for _ in DataLoader(range(batches.MOST_BATCHES * 2)):
        pass
    assert len(batches.recent().batches()) == batches.MOST_BATCHES
    for _ in DataLoader(torch.ones(1), None, sampler=[torch.zeros(2**17, dtype=torch.long)] * 9):
        pass
    assert [(batch.size, batch.copies) for batch in batches.recent().batches()] == [(2**20, [])] * 4
    safeops.disable()
    list(DataLoader(range(3)))
    assert batches.recent().batches() == []


def test_no_device_memory_dataset_or_iterator_is_kept_alive(device):
    safeops.enable()
    dataset = data.Subset([torch.ones(2, device=device)], [0])
    iterator = iter(DataLoader(dataset, None))
    references = [weakref.ref(each) for each in (next(iterator), dataset, iterator)]
    del dataset, iterator
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert len(batches.recent().batches()) == 1


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it counts descriptors as Linux lists them")
def test_no_shared_memory_or_descriptor_of_a_worker_is_held():
    def held():
        count = sum(1 for _ in DataLoader(TensorDataset(torch.ones(40, 2), torch.ones(40, 2**17)), num_workers=1))
        gc.collect()
        with open("/proc/self/maps") as maps:
            return count, maps.read().count("/dev/shm/torch_")

    plain = held()
    safeops.enable()
    assert held() == plain
    assert len(batches.recent().batches()) == 40
