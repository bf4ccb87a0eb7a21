"""`safeops.scan`, `safeops.without` and finite gradients, on MindSpore."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import dataset as ds
from mindspore import nn, ops

import safeops


class Table:
    def __len__(self):
        return 32

    def __getitem__(self, row):
        features = np.full(4, np.nan if row == 20 else int(row) / (int(row) != 9), "float32")
        return features, np.array(7 if row in (3, 31) else row % 3, "int32")


def classifier():
    model = nn.SequentialCell(nn.Dense(4, 3), nn.BatchNorm1d(3)).set_train()
    return model, lambda batch: ops.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize("backward", [False, True])
def test_a_shuffled_pipeline_gives_indices_into_its_source(backward):
    model, step = classifier()
    source = ds.GeneratorDataset(Table(), ["x", "y"], shuffle=True)
    pipeline = source.map(lambda x: x * 2, "x").shuffle(8).batch(10, drop_remainder=True)
    bad = safeops.scan(pipeline, step, backward=backward)
    assert list(bad) == [3, 9, 20, 31]
    assert (bad[3].value, bad[9].op) == (7, "loading")
    assert model[1].moving_mean.asnumpy().tolist() == [0, 0, 0]
    rest = safeops.without(pipeline, bad)
    assert (type(rest), pipeline.get_dataset_size()) == (type(pipeline), 3)
    assert [bool(ops.isfinite(step(batch))) for batch in rest.create_tuple_iterator(num_epochs=1)] == [True] * 2


def test_a_row_of_a_stream_is_its_position():
    stream = ds.GeneratorDataset(lambda: (Table()[row] for row in range(10, 32)), ["x", "y"])
    assert list(safeops.scan(stream.batch(8), classifier()[1])) == [10, 21]


def test_a_step_raises_before_a_nan_reaches_a_weight():
    safeops.enable(gradients="finite")
    model = nn.Dense(4, 1)
    optimizer = nn.SGD(model.trainable_params(), 0.1)
    gradients = ms.grad(lambda x: model(x).sum(), None, optimizer.parameters)(ms.Tensor(Table()[20][0][None]))
    with pytest.raises(safeops.BadValueError, match=r"weight\.grad"):
        optimizer(gradients)
    assert np.isfinite(model.weight.asnumpy()).all()
