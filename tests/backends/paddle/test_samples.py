"""An error names the sample of Paddle's DataLoader that holds the offender."""

import numpy as np
import paddle
import pytest
from paddle.io import DataLoader

import safeops
from safeops._causes.rows import batches
from tests.process import output_of, run_script


class Table(paddle.io.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return np.full(4, index, "float32"), np.array(7 if index == 37 else index % 3, "int64"), np.array([7], "int64")


def refusal(loader):
    model = paddle.nn.Linear(4, 3)
    optimizer = paddle.optimizer.SGD(0.001, model.parameters())
    with pytest.raises(safeops.BadIndexError) as caught:
        for features, labels, _ in loader:
            paddle.nn.functional.cross_entropy(model(features), labels).backward()
            optimizer.step()
    return caught.value


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_a_shuffled_bad_label_is_named_through_a_subset(mode, anywhere):
    safeops.enable(mode=mode)
    error = refusal(DataLoader(paddle.io.Subset(Table(), list(range(10, 50))), batch_size=8, shuffle=True))
    assert error.samples == (37,)
    assert "from dataset[37]" in str(error)


def test_persistent_workers_are_followed_from_one_epoch_to_the_next():
    safeops.enable()
    loader = DataLoader(Table(), batch_size=8, shuffle=True, num_workers=2, persistent_workers=True)
    for _ in range(2):
        rows = [[int(index) for index in batch[0].numpy()[:, 0]] for batch in loader]
        assert [batch.draw.keys(batch.feed.loaders) for batch in batches.recent().batches()[-8:]] == rows
    assert refusal(loader).samples == (37,)


def test_an_iterable_dataset_gives_the_batch_and_the_row():
    class Stream(paddle.io.IterableDataset):
        def __iter__(self):
            return map(Table().__getitem__, range(64))

    safeops.enable()
    error = refusal(DataLoader(Stream(), batch_size=8))
    assert error.samples == ()
    assert "from row 5 of batch 4" in str(error)


def test_a_valid_program_draws_the_same_batches():
    def run():
        np.random.seed(0)
        return [batch[0].tolist() for batch in DataLoader(Table(), batch_size=8, shuffle=True)], np.random.rand()

    plain = run()
    assert batches.recent().batches() == []
    safeops.enable()
    assert run() == plain
    assert len(batches.recent().batches()) == 8


@pytest.mark.parametrize("workers", [0, 1])
def test_a_row_is_named_through_random_changes_and_a_collate_function_that_sorts(workers):
    class Augmented(Table):
        def __getitem__(self, index):
            assert (paddle.io.get_worker_info() is not None) == bool(workers)
            features, *rest = super().__getitem__(index)
            return features + np.random.rand(4).astype("float32"), *rest

    def by_label(rows):
        return paddle.io.dataloader.collate.default_collate_fn(sorted(rows, key=lambda row: int(row[1])))

    safeops.enable()
    loader = DataLoader(Augmented(), batch_size=8, shuffle=True, collate_fn=by_label, num_workers=workers)
    assert refusal(loader).samples == (37,)


def test_the_default_mode_leaves_a_users_optimizer_class_alone_and_no_mode_gets_into_its_pickle(tmp_path):
    source = """
        import pickle, paddle, safeops.auto

        def step(self):
            return paddle.optimizer.SGD.step(self)

        class Own(paddle.optimizer.SGD):
            step = step
            __eq__ = lambda self, other: True

        optimizer = Own(0.1, paddle.nn.Linear(1, 1).parameters())
        optimizer.step()
        print(vars(Own)["step"] is step)
        safeops.enable(mode="skip")
        optimizer.step()
        print(vars(Own)["step"] is step, b"safeops" in pickle.dumps(vars(Own)["step"]))
    """
    assert output_of(run_script(tmp_path, source)).split() == ["True", "False", "False"]


def test_a_fault_that_no_row_shows_has_candidates_unless_rows_are_random_and_paddles_stream_is_put_back():
    class Noisy(Table):
        def __getitem__(self, index):
            return paddle.rand([4]).numpy(), *super().__getitem__(index)[1:]

    def refuse(dataset):
        for _, labels, _ in DataLoader(paddle.io.Subset(dataset, [0, 1]), batch_size=2):
            paddle.seed(0)
            with pytest.raises(safeops.BadIndexError) as caught:
                paddle.nn.functional.cross_entropy(paddle.ones([2, 3]), labels + 5)
        return str(caught.value), paddle.rand([1]).item()

    safeops.enable()
    (plain, first), (noisy, second) = refuse(Table()), refuse(Noisy())
    assert "Candidates, from the batch: dataset indices 0, 1" in plain
    assert "loaded with random changes" in noisy
    assert first == second
