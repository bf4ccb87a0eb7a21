"""Training steps that are compiled whole: a bad batch moves nothing, in every mode."""

import gc
import weakref

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import safeops
from tests.backends.mindspore.calls import floats, ints
from tests.contract.drivers.mindspore import Trainer

pytestmark = [
    pytest.mark.usefixtures("graph_mode", "in_empty_folder"),
    pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning"),
]
IDS, LABELS = ints([1, 2, 3, 4]), ints([0, 1, 2, 0])
GOOD, BAD_ID, BAD_LABEL = (IDS, LABELS), (ints([5, 10, 7, 8]), LABELS), (ints([5, 6, 7, 8]), ints([0, 3, 2, 0]))
STOCKS_STATES = {}


def state(*cells):
    return {name: value.asnumpy().tobytes() for cell in cells for name, value in cell.parameters_and_names()}


def one_step_cell(model, optimizer):
    return nn.TrainOneStepCell(nn.WithLossCell(model, nn.CrossEntropyLoss()), optimizer).set_train()


def loss_scale(model, optimizer):
    """As MindYOLO's step does. `TrainOneStepWithLossScaleCell` has no kernels for the CPU."""
    network, scaler = nn.WithLossCell(model, nn.CrossEntropyLoss()), ms.amp.StaticLossScaler(8)

    def scaled(ids, labels):
        return scaler.scale(network(ids, labels))

    both = ms.value_and_grad(scaled, None, optimizer.parameters)

    @ms.jit
    def step(ids, labels):
        loss, gradients = both(ids, labels)
        gradients = scaler.unscale(gradients)
        if ops.isfinite(gradients[0]).all():
            loss = ops.depend(loss, optimizer(gradients))
        return loss

    return step


def recomputed(model, optimizer):
    model.body.recompute()
    return one_step_cell(model, optimizer)


def mixed_precision(model, optimizer):
    return ms.amp.build_train_network(
        model, optimizer, nn.CrossEntropyLoss(), "O2", loss_scale_manager=None
    ).set_train()


class WithAverage(nn.Cell):
    """As MindCV's step does, it accumulates gradients and keeps an average of the weights."""

    def __init__(self, model, optimizer):
        super().__init__()
        self.network, self.optimizer = nn.WithLossCell(model, nn.CrossEntropyLoss()), optimizer
        self.weights, self.map = optimizer.parameters, ops.HyperMap()
        self.sums, self.average = self.weights.clone("sum", "zeros"), self.weights.clone("average", "zeros")
        self.both = ms.value_and_grad(self.network, None, self.weights)
        self.steps = ms.Parameter(ints(0), name="steps")

    def follow(self):
        return self.map(ops.assign_add, self.average, self.weights)

    def construct(self, ids, labels):
        loss, gradients = self.both(ids, labels)
        self.map(ops.assign_add, self.sums, gradients)
        self.steps += 1
        loss = ops.depend(loss, self.optimizer(gradients))
        return ops.depend(loss, self.follow())


def jit_function(model, optimizer):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    both = ms.value_and_grad(nn.WithLossCell(model, nn.CrossEntropyLoss()), None, optimizer.parameters)

    def apply(update, gradients):
        return update(gradients)

    @ms.jit
    def step(ids, labels):
        loss, gradients = both(ids, labels)
        return ops.depend(loss, apply(optimizer, gradients))

    return step


def jit_under_eager_gradient(model, optimizer):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    network = nn.WithLossCell(model, nn.CrossEntropyLoss())

    @ms.jit
    def forward(ids, labels):
        return network(ids, labels)

    gradients = ms.grad(forward, None, optimizer.parameters)
    return lambda ids, labels: optimizer(gradients(ids, labels))


def two_graphs(model, optimizer):
    gradients = ms.grad(nn.WithLossCell(model, nn.CrossEntropyLoss()), None, optimizer.parameters)

    @ms.jit
    def backward(ids, labels):
        return gradients(ids, labels)

    @ms.jit
    def update(found):
        return optimizer(found)

    return lambda ids, labels: update(ms.mutable(backward(ids, labels)))


def built(make=one_step_cell):
    model = Trainer().model
    optimizer = nn.Adam(model.trainable_params(), [0.1, 0.2, 0.3, 0.4], weight_decay=0.1)
    step = make(model, optimizer)
    return step, lambda: state(model, optimizer, *[step] * isinstance(step, nn.Cell))


def after_two_good_steps(make):
    step, state_of = built(make)
    step(*GOOD), step(*GOOD)
    STOCKS_STATES[make] = state_of()
    return STOCKS_STATES[make]


def stocks_state(make):
    """Compiling a step takes a second, so a test reuses what an earlier one has found."""
    return STOCKS_STATES.get(make) or after_two_good_steps(make)


STEPS = [one_step_cell, loss_scale, recomputed, mixed_precision, WithAverage, jit_function, jit_under_eager_gradient]


@pytest.mark.parametrize("make", STEPS)
def test_bad_batches_leave_the_state_that_stock_reaches_without_them(make, notices, capfd):
    expected = after_two_good_steps(make)
    stocks_warnings = capfd.readouterr().err.count("by mistake")
    safeops.enable()
    step, state_of = built(make)
    step(*GOOD)
    with pytest.raises(safeops.BadIndexError, match=r"embedding: id 10 at ids\[1\]"):
        step(*BAD_ID)
    with pytest.raises(safeops.BadIndexError, match=r"cross_entropy: label 3 at target\[1\]"):
        step(*BAD_LABEL)
    step(*GOOD)
    assert state_of() == expected
    assert notices() == []
    assert capfd.readouterr().err.count("by mistake") <= stocks_warnings


@pytest.mark.parametrize("make", [one_step_cell, WithAverage, two_graphs])
def test_skip_drops_the_step_and_goes_on(make):
    expected = stocks_state(make)
    safeops.enable(mode="skip", max_skipped=1)
    step, state_of = built(make)
    dropped = []
    for batch in (GOOD, BAD_ID, BAD_LABEL, GOOD):
        step(*batch)
        dropped.append(safeops.step_was_dropped())
    assert dropped == [False, True, True, False]
    assert state_of() == expected
    assert sum(event.count for event in safeops.events() if event.kind == "skip") == 2


def test_skip_drops_a_step_whose_gradient_is_not_finite():
    safeops.enable(mode="skip", max_skipped=1)
    layer = nn.Dense(2, 2, has_bias=False)
    network = nn.SequentialCell([layer, nn.ReLU()])
    step = nn.TrainOneStepCell(nn.WithLossCell(network, nn.RMSELoss()), nn.SGD(layer.trainable_params(), 0.1))
    before = state(step)
    step(floats([[np.inf, 0]]), floats([[0, 0]]))
    assert state(step) == before
    assert "weight.grad.sum() is not finite" in safeops.events()[-1].message


def test_defer_raises_at_the_step():
    safeops.enable(mode="defer")
    step, state_of = built()
    before = state_of()
    with pytest.raises(safeops.BadIndexError, match="label 3"):
        step(*BAD_LABEL)
    assert state_of() == before


def test_async_reads_nothing_until_python_does_and_no_later_step_moves_anything(monkeypatch):
    expected = stocks_state(one_step_cell)
    safeops.enable(mode="async", disable="schedule")
    step, state_of = built()
    step(*GOOD)
    reads, read = [], ms.Tensor.asnumpy
    with monkeypatch.context() as patched:
        patched.setattr(ms.Tensor, "asnumpy", lambda self: reads.append(self) or read(self))
        losses = [step(*batch) for batch in (GOOD, BAD_LABEL, BAD_ID, GOOD)]
    assert reads == []
    with pytest.raises(safeops.BadIndexError, match="label 3"):
        print(losses[-1])
    assert state_of() == expected
    assert np.isfinite(step(*GOOD).asnumpy())
    assert state_of() != expected


@pytest.mark.parametrize(("mode", "sink"), [("raise", False), ("async", True), ("skip", False)])
def test_model_train(mode, sink):
    """On a CPU, MindSpore turns the data sink off again."""
    safeops.enable(mode=mode)
    model = Trainer().model
    optimizer = nn.Momentum(model.trainable_params(), [0.1] * 4, 0.9)
    rows = [(ids.asnumpy(), labels.asnumpy()) for ids, labels in (GOOD, GOOD, BAD_ID, GOOD)]
    data = ms.dataset.NumpySlicesDataset(tuple(map(np.stack, zip(*rows))), shuffle=False)
    trainer = ms.Model(model, nn.CrossEntropyLoss(), optimizer)
    if mode == "skip":
        trainer.train(1, data, dataset_sink_mode=sink)
    else:
        with pytest.raises(safeops.BadIndexError, match=r"id 10 .*\n.*body\.table \(Embedding\)"):
            trainer.train(1, data, dataset_sink_mode=sink)
    assert optimizer.global_step.asnumpy().item() == 2 + (mode == "skip")


@pytest.mark.parametrize("mode", ["raise", "skip"])
def test_in_a_run_of_several_steps_none_after_the_bad_one_is_taken(mode):
    """This is the nearest thing to a data sink that a CPU has."""
    safeops.enable(mode=mode)
    layer = nn.Embedding(10, 3)
    optimizer = nn.SGD(layer.trainable_params(), [0.1] * 4)
    step = one_step_cell(layer, optimizer)

    @ms.jit
    def run(batches, k, count):
        while k < count:
            k = ops.depend(k + 1, step(ops.gather(batches, k, 0), LABELS))
        return k

    with pytest.raises(safeops.BadIndexError, match="several steps" if mode == "skip" else "id 10"):
        run(ops.stack((IDS, IDS, BAD_ID[0], IDS)), ints(0), ints(4))
    assert optimizer.global_step.asnumpy().item() == 2


def test_a_model_is_freed_with_its_step():
    safeops.enable()
    model = Trainer().model
    step = WithAverage(model, nn.SGD(model.trainable_params(), 0.1))
    step(*GOOD)
    reference = weakref.ref(model)
    del model, step
    gc.collect()
    assert reference() is None


def test_a_step_with_nothing_to_check_is_stocks_graph(kernels):
    layer = nn.Dense(2, 2)
    step = nn.TrainOneStepCell(nn.WithLossCell(layer, nn.MSELoss()), nn.SGD(layer.trainable_params(), 0.1))
    step(floats([[1, 2]]), floats([[0, 0]]))
    expected = sorted(kernels(step))
    safeops.enable()
    step(floats([[1, 2]]), floats([[0, 0]]))
    assert sorted(kernels(step)) == expected
