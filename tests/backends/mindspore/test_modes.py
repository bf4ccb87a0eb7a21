"""What the contract suite does not reach of `defer` and `skip`."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import safeops
from safeops._backends.mindspore import internals
from tests.backends.mindspore import calls
from tests.backends.mindspore.calls import CLASSIC, floats, ints, table
from tests.contract.drivers.mindspore import Trainer, cross_entropy

pytestmark = pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
GOOD = (ints([1, 2, 3, 4]), ints([0, 1, 2, 0]))
BAD = (ints([5, 6, 7, 8]), ints([0, 3, 2, 0]))


def state(*cells):
    return {name: value.asnumpy().copy() for cell in cells for name, value in cell.parameters_and_names()}


def test_defer_checks_at_once_and_says_so():
    with safeops.guard(mode="defer"), pytest.raises(safeops.BadIndexError, match="Mode defer raises at once"):
        CLASSIC["ops.gather"][2](table(), 3)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_optimizer_step_is_a_sync_point(compiled):
    safeops.enable(mode="defer")
    weight = ms.Parameter(floats([1]), name="weight")
    optimizer = nn.SGD([weight], 0.5)

    def step(gradient):
        return optimizer((gradient,))

    safeops.safe_loss(np.sum)(np.array([np.nan]))  # a NumPy check does wait
    with pytest.raises(safeops.BadValueError):
        (ms.jit(step) if compiled else step)(floats([1]))
    assert weight.asnumpy() == 1


def test_skip_under_train_one_step_cell_leaves_weights_optimizer_and_statistics_alone():
    safeops.enable(mode="skip")
    model = Trainer().model
    optimizer = nn.Adam(model.trainable_params(), [0.1, 0.2])
    step = nn.TrainOneStepCell(nn.WithLossCell(model, nn.CrossEntropyLoss()), optimizer).set_train()
    step(*GOOD)
    before = state(step)
    step(*BAD)
    np.testing.assert_equal(state(step), before)
    step(*GOOD)
    assert optimizer.global_step.asnumpy() == 2
    assert all(not np.array_equal(value, before[name]) for name, value in state(step).items() if "moving" in name)


def test_skip_under_model_train():
    def trained(*batches):
        model = Trainer().model
        columns = tuple(np.stack([batch[part].asnumpy() for batch in batches]) for part in (0, 1))
        optimizer = nn.SGD(model.trainable_params(), 0.1, momentum=0.9)
        ms.Model(model, nn.CrossEntropyLoss(), optimizer).train(
            1, ms.dataset.NumpySlicesDataset(columns, shuffle=False)
        )
        return state(model, optimizer)

    expected = trained(GOOD, GOOD)
    safeops.enable(mode="skip")
    np.testing.assert_equal(trained(GOOD, BAD, GOOD), expected)


def test_skip_drops_all_of_an_accumulated_step_for_every_optimizer():
    safeops.enable(mode="skip")
    trainer = Trainer()
    weights = trainer.optimizer.parameters
    optimizers = nn.SGD(weights[:1], 0.1), nn.SGD(weights[1:], 0.1)

    def step(*batches):
        gradients = [sum(parts) for parts in zip(*(trainer.gradients(*batch) for batch in batches))]
        optimizers[0](tuple(gradients[:1]))
        optimizers[1](tuple(gradients[1:]))

    before = state(trainer.model)
    step(GOOD, BAD, GOOD)
    np.testing.assert_equal(state(trainer.model), before)
    assert [event.count for event in safeops.events() if event.kind == "skip"] == [1]
    step(GOOD)
    assert not np.array_equal(weights[0].asnumpy(), before["body.table.embedding_table"])
    assert not np.array_equal(weights[-1].asnumpy(), before["head.bias"])


def test_skip_restores_statistics_that_a_compiled_forward_pass_moved():
    trainer = Trainer()
    model = trainer.model

    @ms.jit
    def forward(ids):
        return model(ids)

    @safeops.safe_loss(mode="skip")
    def loss(logits, scale):
        return cross_entropy(logits, GOOD[1]) / scale

    def total(ids, scale):
        return loss(forward(ids), scale)

    before = state(model)
    trainer.optimizer(ms.grad(total, None, trainer.optimizer.parameters)(GOOD[0], floats(0)))
    np.testing.assert_equal(state(model), before)


@pytest.mark.parametrize("affine", [True, False])
def test_skip_restores_whatever_a_norm_layer_keeps(affine):
    class Counting(nn.BatchNorm1d):
        def __init__(self):
            super().__init__(3, affine=affine)
            self.calls = ms.Parameter(ints(0), name="calls", requires_grad=False)
            self.rows = ms.Parameter(ints(0), name="rows", requires_grad=False)
            self.seen = ms.Parameter(ints([0, 0, 0]), name="seen", requires_grad=False)

        def construct(self, values):
            for counter, amount in ((self.calls, 1), (self.rows, 3), (self.seen, 2)):
                ms.ops.assign(counter, counter + amount)
            return super().construct(values)

    safeops.enable(mode="skip")
    layer, weight = Counting().set_train(), ms.Parameter(floats([1]), name="weight")
    optimizer = nn.SGD([weight], 0.1)

    def state_after(label):
        def loss(labels):
            return cross_entropy(layer(table() * weight), labels)

        optimizer(ms.grad(loss, None, optimizer.parameters)(ints([0, 1, label])))
        return state(layer)

    before = state_after(2)
    np.testing.assert_equal(state_after(3), before)
    assert state_after(2)["calls"] == 2


def test_skip_replaces_a_bad_python_index_too():
    def total(values):
        return values[[0, 3]].sum()

    safeops.enable(mode="skip")
    weight = ms.Parameter(table(), name="weight")
    nn.SGD([weight], 0.1)((ms.grad(total)(table()),))
    np.testing.assert_array_equal(weight.asnumpy(), table().asnumpy())


def test_skip_raises_in_evaluation_even_after_training():
    safeops.enable(mode="skip")
    trainer = Trainer()
    trainer.step(*GOOD)
    with pytest.raises(safeops.BadIndexError):
        trainer.loss(*BAD)


def test_skip_on_a_loss_inside_a_graph_drops_the_step(graph_mode):
    network = nn.Dense(3, 3)
    loss = safeops.safe_loss(nn.CrossEntropyLoss(), labels="labels", num_classes=3, mode="skip")
    step = nn.TrainOneStepCell(nn.WithLossCell(network, loss), nn.SGD(network.trainable_params(), 0.1))
    before = state(step)
    step(table(), ints([0, 1, 3]))
    np.testing.assert_equal(state(step), before)
    assert "safe_loss: label 3" in safeops.events()[-1].message


def test_skip_holds_back_a_compiled_optimizer_after_an_eager_fault():
    safeops.enable(mode="skip")
    trainer = Trainer()
    optimizer = trainer.optimizer

    @ms.jit
    def apply(gradients):
        return optimizer(gradients)

    before = state(trainer.model)
    apply(ms.mutable(trainer.gradients(*BAD)))
    np.testing.assert_equal(state(trainer.model), before)
    apply(ms.mutable(trainer.gradients(*GOOD)))
    assert not np.array_equal(state(trainer.model)["head.bias"], before["head.bias"])


@pytest.mark.parametrize("name", ["ops.scatter_update", "ops.scatter_nd_add", "ops.scatter_max", "ops.index_add"])
def test_in_skip_a_refused_write_to_a_parameter_changes_nothing(name, monkeypatch):
    target = ms.Parameter(table(), name="target", requires_grad=False)
    monkeypatch.setattr(calls, "weight", lambda _: target)

    def total(values):
        CLASSIC[name][2](table() + 100, 3)
        return values.sum()

    with safeops.guard(mode="skip"):
        nn.SGD([ms.Parameter(table(), name="weight")], 0.1)((ms.grad(total)(table()),))
    assert safeops.step_was_dropped()
    np.testing.assert_array_equal(target.asnumpy(), table().asnumpy())


def test_skip_raises_with_the_reason_on_several_ranks(monkeypatch):
    monkeypatch.setattr(internals, "has_peers", lambda: True)
    with pytest.raises(safeops.BadIndexError, match="only if one graph holds"), safeops.guard(mode="skip"):
        Trainer().step(*BAD)


@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
def test_skip_drops_a_step_whose_gradient_is_not_finite():
    safeops.enable(mode="skip")
    layer = nn.Dense(2, 2, has_bias=False)
    optimizer, before = nn.SGD(layer.trainable_params(), 0.1), layer.weight.asnumpy().copy()
    gradient = ms.grad(lambda x: ms.ops.sqrt(ms.ops.square(layer(x)).sum()), None, optimizer.parameters)
    optimizer(gradient(ms.Tensor(np.zeros((1, 2), np.float32))))
    np.testing.assert_equal(layer.weight.asnumpy(), before)
    assert "weight.grad[0, 0] is not finite" in safeops.events()[-1].message
