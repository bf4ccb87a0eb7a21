"""After a fault, rows are loaded again: safely, by a deadline, and believed only as far as that proves anything."""

import collections
import contextlib
import os
import random
import sqlite3
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils import data
from torch.utils.data import DataLoader

import safeops
from safeops._backends.torch.training.loader import LOADERS
from safeops._causes.rows import blame, draws
from tests.backends.torch.test_samples import BAD, CLASSES, candidates, refusal, sampled_loss, table

# Rows are loaded again only once Python has the fault, whichever check found it.
pytestmark = pytest.mark.portable


class Rows(data.Dataset):
    def __init__(self):
        self.table = table()

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return self.table[index]


class Augmented(Rows):
    def __getitem__(self, index):
        features, label = self.table[index]
        return features + torch.rand(4) + random.random() + np.random.rand(), label


def streams():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


def test_a_row_with_random_changes_is_named_and_the_random_streams_are_put_back():
    safeops.enable()
    features, labels = next(iter(DataLoader(Augmented(), 8, sampler=range(32, 40))))
    assert refusal([(features, labels)], "cpu").samples == ()  # nothing keeps a dataset alive for its errors
    dataset = Augmented()
    features, labels = next(iter(DataLoader(dataset, 8, sampler=range(32, 40))))
    before = streams()
    with pytest.raises(safeops.BadIndexError) as caught:
        F.cross_entropy(features[:, :CLASSES], labels)
    assert (caught.value.samples, streams()) == ((37,), before)


def test_a_list_is_found_again_after_its_loader_has_gone():
    safeops.enable()
    rows = list(table())
    assert refusal([next(iter(DataLoader(rows, 64)))], "cpu").samples == (37,)


def test_refusals_that_have_nothing_to_do_with_a_loader_soon_stop_reading_its_dataset():
    class Counted(Rows):
        def __getitem__(self, index):
            reads[-1] += 1
            return self.table[index]

    safeops.enable()
    reads, dataset = [0], Counted()
    next(iter(DataLoader(dataset, 8)))
    for _ in range(6):
        reads.append(0)
        with pytest.raises(safeops.BadIndexError):
            F.one_hot(torch.arange(5), 2)
    assert [count > 0 for count in reads[1:]] == [True] * 3 + [False] * 3


class Mosaic(Rows):
    """Each sample takes the labels of three more rows: any, or like a cache, some of those loaded lately."""

    def __init__(self, cache, generator):
        super().__init__()
        self.cache, self.recent, self.random = cache, [], generator

    def __getitem__(self, index):
        self.recent = [*self.recent, index][-(self.cache or 1) :]
        return self.table.tensors[1][[index, *self.random.choices(self.recent if self.cache else range(64), k=3)]]


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("batch_size", [2, 8])
@pytest.mark.parametrize("cache", [0, 2, 16])
def test_a_mosaic_gets_no_innocent_row_named_and_no_candidates(cache, batch_size, own_generator):
    def loss(model, batch, device):
        return sampled_loss(model, batch["labels"], device)

    safeops.enable()
    for seed in range(8):
        random.seed(seed), torch.manual_seed(seed)
        dataset = Mosaic(cache, random.Random(seed) if own_generator else random)
        loader = DataLoader(dataset, batch_size, shuffle=True, collate_fn=lambda rows: {"labels": torch.cat(rows)})
        error = refusal(loader, "cpu", loss)
        assert error.samples == (37,) or "loaded with random changes" in str(error), (seed, str(error))


def test_candidates_are_not_listed_if_the_call_may_have_used_any_batch():
    def loss(model, batch, device):
        return F.cross_entropy(model(batch[0]), batch[1] + BAD)

    safeops.enable()
    loader = DataLoader(table([]), 2)
    assert "may have used any batch" in str(refusal(list(loader), "cpu", loss))


def test_a_loop_that_gathers_its_batches_has_them_all_as_candidates():
    safeops.enable()
    optimizer, gathered = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1), []
    with pytest.raises(safeops.BadIndexError) as caught:
        for indices in DataLoader(range(64), 4):
            gathered.append(indices)
            if len(gathered) == 3:
                while gathered:
                    F.one_hot((gathered.pop(0) == 13).long() * BAD, CLASSES)
                optimizer.step()
    assert candidates(caught.value) == list(range(12, 24))


def open_in_worker(_):
    data.get_worker_info().dataset.opened_by = os.getpid()


class OnlyForWorkers(Rows):
    opened_by = None

    def __getitem__(self, index):
        assert self.opened_by == os.getpid()
        return self.table[index]


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.thorough)])
def test_a_loader_with_workers_is_read_again_by_a_process_that_is_set_up_like_them(method, monkeypatch):
    monkeypatch.setattr(blame, "SECONDS", 300)  # on a busy machine, a spawned process is slow to start
    safeops.enable()
    options = {"num_workers": 1, "worker_init_fn": open_in_worker, "multiprocessing_context": method}
    loader = DataLoader(OnlyForWorkers(), 8, persistent_workers=True, **options)
    assert refusal(loader, "cpu").samples == (37,)
    assert loader.dataset.opened_by is None
    loader._iterator._shutdown_workers()
    assert torch.multiprocessing.active_children() == []


def test_a_dataset_that_belongs_to_its_thread_is_read_there():
    class Query(Rows):
        def __getitem__(self, index):
            return self.table[database.execute("select ?", [index]).fetchone()[0]]

    database = sqlite3.connect(":memory:")
    safeops.enable()
    assert refusal(DataLoader(Query(), 8), "cpu").samples == (37,)
    database.close()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_hangs_costs_one_deadline_and_the_error_still_comes(workers, monkeypatch):
    class Hanging(Rows):
        def __getitem__(self, index):
            if threading.current_thread().name == "safeops":
                released.wait()
            return self.table[index]

    released = threading.Event()
    monkeypatch.setattr(blame, "SECONDS", 0.3)
    safeops.enable()
    iterator = iter(DataLoader(Hanging(), 8, sampler=[*range(32, 40)] * 2, num_workers=workers))
    assert "loading it again takes over 0.3 s" in str(refusal(iterator, "cpu"))
    released.set()
    assert "loading it again takes over 0.3 s" in str(refusal(iterator, "cpu"))
    assert list(iterator) == []


@pytest.mark.parametrize("failure", [OSError("gone\x1b[2J"), SystemExit(3)], ids=["an error", "an exit"])
def test_a_dataset_that_fails_the_second_time_costs_only_the_row(failure):
    class Once(Rows):
        def __getitem__(self, index):
            if index in read:
                raise failure
            read.add(index)
            return self.table[index]

    read = set()
    safeops.enable()
    text = str(refusal(DataLoader(Once(), 8), "cpu"))
    assert type(failure).__name__ in text.partition("loading it again failed with")[2]
    assert "\x1b" not in text


def test_a_prefetching_thread_and_the_search_never_read_the_dataset_together():
    class Exclusive(Rows):
        def __getitem__(self, index):
            with contextlib.ExitStack() as stack:
                if reading.acquire(blocking=False):
                    stack.callback(reading.release)
                else:
                    clashes.append(index)
                if index == 40:  # the next batch is under way as the fault comes
                    under_way.set()
                    threading.Event().wait(0.2)
                return self.table[index]

    reading, under_way, clashes = threading.Lock(), threading.Event(), []
    safeops.enable()
    iterator = iter(DataLoader(Exclusive(), 8, sampler=range(32, 48)))
    batch, thread = next(iterator), threading.Thread(target=next, args=[iterator])
    thread.start()
    under_way.wait()
    error = refusal([batch], "cpu")
    thread.join()
    assert (error.samples, clashes) == ((37,), [])


class Files(Rows):
    """`samples` lists the files, and `rows` says which of them make up each sample."""

    def __init__(self, folder, rows):
        super().__init__()
        self.samples = [(folder / f"{index}.png", index) for index in range(64)]
        self.rows = rows
        for path, _ in self.samples:
            path.touch()

    def __getitem__(self, index):
        return self.table[[self.samples[row][1] for row in self.rows(index)][0]]  # noqa: RUF015 - it reads them all


def test_a_file_is_named_only_if_the_row_is_loaded_from_it_alone(tmp_path):
    safeops.enable()
    backwards = Files(tmp_path, lambda index: [63 - index])
    assert f"from dataset[26] ({tmp_path / '37.png'})" in str(refusal(DataLoader(backwards, 8), "cpu"))
    assert type(backwards.samples) is list
    pairs = Files(tmp_path, lambda index: [63 - index, index])
    assert "from dataset[26], at" in str(refusal(DataLoader(pairs, 8), "cpu"))


@pytest.mark.parametrize("form", [list, torch.tensor, np.array], ids=["list", "tensor", "array"])
def test_one_row_is_found_in_a_vast_batch(form):
    safeops.enable()
    loader = DataLoader(table([70_001], 2**17), None, sampler=[form(range(2**17 - 1, -1, -1))])
    assert refusal(loader, "cpu").samples == (70_001,)


@pytest.mark.parametrize("form", [np.int64, torch.tensor, str], ids=["numpy", "tensor", "text"])
def test_keys_of_other_types_are_followed(form):
    class Keyed(Rows):
        def __getitem__(self, key):
            return self.table[int(key)]

    safeops.enable()
    loader = DataLoader(Keyed(), 8, sampler=list(map(form, range(64))))
    assert refusal(loader, "cpu").samples == ("37" if form is str else 37,)


def test_a_stream_with_a_collate_function_of_its_own_gives_the_batch_and_no_row():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return zip(*table().tensors)

    safeops.enable()
    loader = DataLoader(Stream(), 8, collate_fn=lambda rows: data.default_collate(rows[::-1]))
    assert "from batch 4, at batch[1][2]" in str(refusal(loader, "cpu"))


def test_large_draws_that_reuse_memory_keep_their_own_keys():
    kept = collections.deque(maxlen=3)
    for start in range(8):
        kept.append((start, draws.keep(LOADERS, torch.arange(start, start + 10_000), batched=False)))
        assert all(draw.keys(LOADERS) == list(range(first, first + 10_000)) for first, draw in kept)
