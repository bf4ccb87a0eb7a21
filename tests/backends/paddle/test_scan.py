"""`safeops.scan`, `safeops.without` and finite gradients, on Paddle."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle.io import DataLoader

import safeops


class Table(paddle.io.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, row):
        features = np.full(4, np.nan if row == 20 else row / (row != 9), "float32")
        return features, np.array(7 if row in (3, 63) else row % 3, "int64")


class Stream(paddle.io.IterableDataset):
    def __iter__(self):
        return (Table()[row] for row in range(10, 64))


def classifier():
    model = paddle.nn.Sequential(paddle.nn.Linear(4, 3), paddle.nn.BatchNorm1D(3), paddle.nn.Dropout())
    return model, lambda batch: F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize(("workers", "backward"), [(0, False), (0, True), (2, False)])
def test_every_bad_row_is_found_and_the_model_stays_as_it_was(workers, backward):
    model, step = classifier()
    before = {name: value.numpy().tolist() for name, value in model.state_dict().items()}
    loader = DataLoader(Table(), batch_size=10, shuffle=True, drop_last=True, num_workers=workers)
    paddle.seed(0)
    bad, drawn = safeops.scan(loader, step, backward=backward), paddle.rand([1]).item()
    assert {row: each.op for row, each in bad.items()} == {
        3: "cross_entropy",
        9: "loading",
        20: "scan",
        63: "cross_entropy",
    }
    assert {name: value.numpy().tolist() for name, value in model.state_dict().items()} == before
    assert [weight.grad for weight in model[0].parameters()] == [None, None]
    paddle.seed(0)
    assert drawn == paddle.rand([1]).item()
    rest = safeops.without(Table(), bad)
    assert (type(rest), len(rest), safeops.scan(DataLoader(rest, batch_size=10), step)) == (paddle.io.Subset, 60, {})


def test_a_row_of_a_stream_is_its_position():
    bad = safeops.scan(DataLoader(Stream(), batch_size=8), classifier()[1])
    assert list(bad) == [10, 53]
    assert sum(1 for _ in safeops.without(Stream(), bad)) == 52


def test_a_step_raises_before_a_nan_reaches_a_weight():
    safeops.enable(gradients="finite")
    model, step = classifier()
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    with pytest.raises(safeops.BadValueError, match=r"\.grad") as caught:
        for batch in DataLoader(paddle.io.Subset(Table(), list(range(10, 30))), batch_size=4):
            step(batch).backward()
            optimizer.step()
    assert caught.value.samples == (20,)
    assert np.isfinite(model[0].weight.numpy()).all()
