"""A real model, trained through `Model.train` with and without safeops."""

import mindcv
import mindspore as ms
import numpy as np

import safeops


def trained(decorate):
    network = mindcv.create_model("squeezenet1_1", num_classes=3)
    random = np.random.default_rng(0)
    for weight in network.trainable_params():
        weight.set_data(ms.Tensor(random.normal(0, 0.1, weight.shape), ms.float32))
    first = network.trainable_params()[0].asnumpy().copy()
    for _, layer in network.cells_and_names():
        if isinstance(layer, ms.nn.Dropout):  # its seed moves on with each new graph
            layer.keep_prob, layer.p = 1, 0
    rates = mindcv.create_scheduler(3, "cosine_decay", lr=0.01, decay_epochs=1, num_epochs=1, min_lr=0.001)
    optimizer = mindcv.create_optimizer(network.trainable_params(), "momentum", lr=rates, weight_decay=1e-4)
    loss = decorate(mindcv.create_loss("CE"))
    columns = {
        "image": random.normal(size=(3, 2, 3, 32, 32)).astype(np.float32),
        "label": random.integers(3, size=(3, 2), dtype=np.int32),
    }
    ms.Model(network, loss, optimizer).train(1, ms.dataset.NumpySlicesDataset(columns, shuffle=False))
    assert not np.array_equal(network.trainable_params()[0].asnumpy(), first)
    return {value.name: value.asnumpy() for value in optimizer.get_parameters()}


def test_a_mindcv_model_trains_to_the_same_weights(mode):
    expected = trained(lambda loss: loss)
    safeops.enable()
    np.testing.assert_equal(trained(safeops.safe_loss(labels="labels", num_classes=3)), expected)
    assert all(np.isfinite(value).all() for value in expected.values())
    assert not safeops.events()
