"""`defer` and `skip`: how many syncs they add, and that a bad batch leaves no trace."""

import contextlib
import copy
import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import to_tensor as T

import safeops
from safeops._backends.paddle import adapter
from safeops._backends.paddle.bindings import negatives
from safeops._core.runtime import records
from tests.backends.paddle.calls import AUTOCASTS, CALLS, table
from tests.contract.drivers.paddle import Model

pytestmark = pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning", "ignore:When training")

GOOD, OTHER = ([1, 2, 3, 4], [0, 1, 2, 0]), ([9, 2, 0, 7], [2, 1, 1, 0])
BAD_LABEL, BAD_ID = ([5, 6, 7, 8], [0, 3, 2, 0]), ([5, 6, 10, 8], [0, 1, 2, 0])


def many_guarded_calls():
    for call in CALLS.values():
        call.function(table(), 2)
    F.binary_cross_entropy(F.sigmoid(table()), paddle.ones([3, 3]))
    paddle.multinomial(table())


@pytest.mark.parametrize("name", [name for name in CALLS if "with weights" not in name])
def test_raise_reads_the_device_once_for_a_call_and_never_for_a_host_index(device, reads, name):
    with safeops.guard():
        CALLS[name].function(table(), 2)
    assert len(reads) == (0 if "list" in name or "array" in name else 1)


def test_a_large_index_is_tested_where_it_is(device, monkeypatch):
    ids = paddle.zeros([100_000], "int64")
    monkeypatch.setattr(adapter.BACKEND, "to_numpy", None)
    with safeops.guard():
        assert F.embedding(ids, table()).shape == [100_000, 3]


def test_defer_reads_the_device_once_for_a_step(device, reads):
    safeops.enable(mode="defer")
    many_guarded_calls()
    assert not reads
    safeops.check()
    safeops.check()
    assert len(reads) == 1


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_nothing_is_read_while_a_graph_is_captured(device, reads, monkeypatch, mode):
    safeops.enable(mode=mode)
    many_guarded_calls()
    reads.clear()
    monkeypatch.setattr(adapter, "_is_capturing", lambda: True)  # only a CUDA build can capture
    many_guarded_calls()
    safeops.check()
    assert not reads


@pytest.mark.parametrize("bad_at", [0, 4, 9])
def test_folded_checks_keep_the_first_fault(device, monkeypatch, bad_at):
    monkeypatch.setattr(records, "_MOST_CHECKS", 6)
    with pytest.raises(safeops.BadValueError) as caught, safeops.guard(mode="defer"):
        for call in range(12):
            F.binary_cross_entropy(T([0.5, 0.5 if call < bad_at else 2.0 + call]), paddle.ones([2]))
    assert (caught.value.value, caught.value.position) == (2.0 + bad_at, (1,))


def test_a_deferred_fault_names_its_line_and_leaves_the_device_usable(simulate):
    name = simulate().name
    paddle.gather_nd(table(), T([[7]]))
    with pytest.raises(OSError, match="CustomDevice error"):
        adapter.BACKEND.synchronize(name)
    simulate()
    safeops.enable(mode="defer")
    paddle.gather_nd(table(), T([[7]]))
    adapter.BACKEND.synchronize(name)
    with pytest.raises(safeops.BadIndexError, match=r"index 7 at index\[0, 0\].*\n  at .*test_modes.py"):
        safeops.check()


def test_async_checks_at_once_since_paddles_reads_cannot_all_be_seen(device):
    safeops.enable(mode="async")
    with pytest.raises(safeops.BadIndexError):
        paddle.gather(table(), T([7]))


def test_skip_raises_for_labels_that_are_remapped_outside_a_step(anywhere):
    safeops.enable(mode="skip")
    with pytest.raises(safeops.BadIndexError, match="could outlive the step"):
        T([0, 1, 2])[T([1, 3])]


def test_skip_raises_for_a_model_in_eval_mode(anywhere):
    safeops.enable(mode="skip")
    layer = paddle.nn.Embedding(3, 2)
    layer.eval()
    with pytest.raises(safeops.BadIndexError, match="in eval mode"):
        layer(T([3]))


@pytest.mark.parametrize("mode", ["defer", "skip"])
def test_a_write_to_a_weight_raises_before_it_is_made(anywhere, mode):
    safeops.enable(mode=mode)
    weight = paddle.nn.Embedding(3, 2).weight
    before = weight.numpy()
    with pytest.raises(safeops.BadIndexError, match="writes to a weight"), paddle.no_grad():
        weight[T([3])] = 1.0
    np.testing.assert_equal(weight.numpy(), before)


def test_a_stand_in_replaces_only_what_is_bad(anywhere):
    safeops.enable(mode="defer")
    table = T([10, 11, 12])
    for last in (2, -1) if negatives.wraps("index", table) else (2,):
        assert table[T([last, 9, 1])].numpy()[::2].tolist() == [12, 11]


def test_skip_drops_a_step_whose_gradient_is_not_finite(anywhere):
    safeops.enable(mode="skip")
    layer = paddle.nn.Linear(2, 2, bias_attr=False)
    optimizer, before = adam(layer), layer.weight.numpy()
    layer(paddle.zeros([1, 2])).square().sum().sqrt().backward()
    optimizer.step()
    np.testing.assert_equal(layer.weight.numpy(), before)
    assert f"{layer.weight.name}.grad[0, 0] is not finite" in safeops.events()[-1].message


def test_a_rank_with_a_deferred_fault_raises_before_its_backward_pass(anywhere, monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    safeops.enable(mode="defer")
    layer = paddle.nn.Embedding(3, 2)
    loss = layer(T([3])).sum()
    with pytest.raises(safeops.BadIndexError):
        loss.backward()
    assert layer.weight.grad is None


def test_patched_methods_copy_as_before():
    safeops.enable(mode="skip")
    scaler = paddle.amp.GradScaler(enable=False)
    assert [copy.deepcopy(method).__name__ for method in (scaler.step, T(1.0).backward)] == ["step", "backward"]


class OwnRule(paddle.optimizer.SGD):
    """A user's optimizer, which never calls its base class."""

    def step(self):
        for parameter in self._parameter_list:
            if parameter.grad is not None:
                parameter.set_value((parameter - 0.1 * parameter.grad - 0.01).numpy())


def adam(model):
    return paddle.optimizer.Adam(0.1, parameters=model.parameters())


def stepping(make):
    def loop(model):
        optimizers = make(model)

        def update(loss):
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.clear_grad()

        return optimizers, update

    return loop


def minimizing(model):
    optimizer = adam(model)
    return [optimizer], lambda loss: (loss.backward(), optimizer.minimize(loss), optimizer.clear_grad())


def without_backward(model):
    optimizer, trainable = adam(model), [value for value in model.parameters() if not value.stop_gradient]

    def update(loss):
        for parameter, gradient in zip(trainable, paddle.grad(loss, trainable)):
            parameter.grad = gradient
        optimizer.step()

    return [optimizer], update


LOOPS = {
    "paddle.grad": without_backward,
    "Adam": stepping(lambda model: [adam(model)]),
    "AdamW with groups": stepping(lambda model: [paddle.optimizer.AdamW(parameters=[{"params": model.parameters()}])]),
    "LookAhead": stepping(lambda model: [paddle.incubate.LookAhead(adam(model), k=2)]),
    "a user's class": stepping(lambda model: [OwnRule(parameters=model.parameters())]),
    "two optimizers": stepping(lambda model: [adam(model.body), adam(model.head)]),
    "minimize": minimizing,
}


def trained(loop, batches, caught=()):
    """Everything that training leaves behind: weights, BatchNorm's statistics and the optimizers' state."""
    paddle.seed(0)
    model = Model()
    optimizers, update = loop(model)
    for ids, labels in batches:
        with contextlib.suppress(*caught):
            update(F.cross_entropy(model(T(ids)), T(labels)))
    state = [value for optimizer in optimizers for value in optimizer.state_dict().values()]
    return [value.numpy() for value in (*model.state_dict().values(), *state)]


def skips():
    return sum(event.count for event in safeops.events() if event.kind == "skip")


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_skip_trains_as_if_the_bad_batches_were_not_there(anywhere, loop):
    expected = trained(loop, [GOOD, OTHER, GOOD])
    safeops.enable(mode="skip")
    np.testing.assert_equal(trained(loop, [BAD_ID, GOOD, BAD_LABEL, OTHER, GOOD]), expected)
    assert skips() == 2


def test_an_optimizer_class_that_is_defined_later_is_a_sync_point_too():
    safeops.enable(mode="defer")

    class Late(paddle.optimizer.SGD):
        def step(self):
            raise AssertionError("it stepped")

    F.embedding(T([3]), table())
    with pytest.raises(safeops.BadIndexError):
        Late(parameters=Model().parameters()).step()


def scaling(through):
    def loop(model):
        optimizer, scaler = paddle.optimizer.SGD(0.1, model.parameters()), paddle.amp.GradScaler(init_loss_scaling=64)
        assert scaler.is_enable()

        def update(loss):
            scaled = scaler.scale(loss)
            scaled.backward()
            if through == "minimize":
                scaler.minimize(optimizer, scaled)
            else:
                scaler.step(optimizer)
                scaler.update()
            optimizer.clear_grad()

        return [optimizer], update

    return loop


@pytest.mark.parametrize("through", ["step", "minimize"])
def test_skip_works_through_a_grad_scaler(device, through):
    expected = trained(scaling(through), [GOOD, OTHER])
    safeops.enable(mode="skip")
    np.testing.assert_equal(trained(scaling(through), [GOOD, BAD_LABEL, OTHER]), expected)
    assert skips() == 1


@pytest.mark.parametrize("through", ["step", "minimize"])
def test_a_grad_scaler_still_unscales_after_a_deferred_fault(device, through):
    def weights(batches):
        state = trained(scaling(through), batches, caught=[safeops.BadIndexError])
        return state[0], state[-1]  # the table and the head, without the statistics that `defer` does not restore

    expected = weights([GOOD, OTHER])
    safeops.enable(mode="defer")
    np.testing.assert_equal(weights([GOOD, BAD_LABEL, OTHER]), expected)


def accumulating(model):
    optimizer, losses = adam(model), []

    def update(loss):
        loss.backward()
        losses.append(loss)
        if len(losses) % 2 == 0:
            optimizer.step()
            optimizer.clear_grad()

    return [optimizer], update


@pytest.mark.parametrize("amp", AUTOCASTS.values(), ids=AUTOCASTS)
def test_skip_restores_statistics_to_the_bit_under_autocast(device, amp):
    layer = paddle.nn.BatchNorm1D(3)
    optimizer = paddle.optimizer.SGD(0.1, layer.parameters())

    def statistics_after(label):
        with paddle.amp.auto_cast(**amp):
            scores = layer(table() / 7)
        F.cross_entropy(scores.astype("float32"), T([0, 1, label])).backward()
        optimizer.step()
        return [layer._mean.numpy(), layer._variance.numpy()]

    safeops.enable(mode="skip")
    before = statistics_after(2)
    np.testing.assert_equal(statistics_after(3), before)
    assert not np.array_equal(statistics_after(2), before)


def test_skip_drops_every_batch_of_an_accumulated_step():
    expected = trained(accumulating, [GOOD, OTHER])
    safeops.enable(mode="skip")
    np.testing.assert_equal(trained(accumulating, [OTHER, BAD_ID, GOOD, OTHER, BAD_LABEL, GOOD]), expected)


def test_skip_drops_a_step_whose_loss_is_not_finite(anywhere):
    def loop(model):
        optimizers, update = LOOPS["Adam"](model)
        factors = iter(scales)
        return optimizers, lambda loss: update(safeops.safe_loss(lambda: loss * next(factors))())

    scales = [1, 1]
    expected = trained(loop, [GOOD, GOOD])
    scales = [1, math.inf, 1]
    safeops.enable(mode="skip")
    np.testing.assert_equal(trained(loop, [GOOD, OTHER, GOOD]), expected)


def test_skip_works_in_model_fit():
    def fitted(batches):
        paddle.seed(0)
        model = paddle.Model(Model())
        model.prepare(adam(model), paddle.nn.CrossEntropyLoss())
        samples = [(np.int64(i), np.int64(label)) for ids, labels in batches for i, label in zip(ids, labels)]
        model.fit(paddle.io.Subset(samples, range(len(samples))), batch_size=4, shuffle=False, verbose=0)
        return [value.numpy() for value in model.network.state_dict().values()]

    expected = fitted([GOOD, OTHER])
    safeops.enable(mode="skip")
    np.testing.assert_equal(fitted([GOOD, BAD_LABEL, OTHER]), expected)


def test_skip_raises_at_once_in_evaluation():
    safeops.enable(mode="skip")
    with pytest.raises(safeops.BadIndexError), paddle.no_grad():
        Model()(T(BAD_ID[0]))


def test_skip_raises_and_says_why_on_ranks_that_cannot_vote(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    safeops.enable(mode="skip")
    with pytest.raises(safeops.BadIndexError, match="its ranks cannot vote before"):
        Model()(T(BAD_ID[0]))


@pytest.mark.parametrize("batch", [BAD_ID, BAD_LABEL], ids=["fault before", "fault after"])
def test_skip_drops_a_step_that_ran_a_static_graph(batch):
    def loop(model):
        paddle.jit.to_static(model.norm, full_graph=True)
        return LOOPS["Adam"](model)

    expected = trained(loop, [GOOD, GOOD])
    safeops.enable(mode="skip")
    np.testing.assert_equal(trained(loop, [GOOD, batch, GOOD]), expected)


@pytest.mark.parametrize("mode", ["defer", "skip"])
def test_a_fault_in_a_closure_raises_before_any_weight_moves(mode):
    model = Model()
    before = model.head.weight.numpy()

    def closure():
        loss = F.cross_entropy(model(T(BAD_LABEL[0])), T(BAD_LABEL[1]))
        loss.backward()
        return loss

    safeops.enable(mode=mode)
    with pytest.raises(safeops.BadIndexError, match="running its closure"):
        paddle.optimizer.LBFGS(parameters=model.head.parameters()).step(closure)
    np.testing.assert_equal(model.head.weight.numpy(), before)
