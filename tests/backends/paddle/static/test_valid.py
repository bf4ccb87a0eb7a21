"""safeops does not get in the way of a valid static program. The folder `static` tests the checks in one."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import to_tensor as T
from paddle.static import InputSpec

import safeops
from tests.backends.paddle.calls import BOXES

each_compiler = pytest.mark.parametrize("full_graph", [True, False], ids=["source", "bytecode"])


class Lookup(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.table = paddle.nn.Embedding(5, 4)

    def forward(self, ids):
        rows = self.table(ids)
        return paddle.gather(rows, ids)[ids] + F.one_hot(ids, 4)


class Guarded(Lookup):
    @safeops.guard(fallback="gather")
    def forward(self, ids):
        return self.table(ids)


class Block(Lookup):
    def forward(self, ids):
        with safeops.guard():
            return self.table(ids)


def loss(logits, labels):
    return F.cross_entropy(logits, labels)


checked_loss = safeops.safe_loss(labels="labels", num_classes=4)(loss)


class Trained(Lookup):
    def forward(self, ids):
        return checked_loss(self.table(ids), ids)


class Direct(Lookup):
    """It calls a kernel itself, as PaddleDetection does."""

    def forward(self, ids):
        return (
            paddle._C_ops.gather(self.table(ids), ids, 0) if paddle.in_dynamic_mode() else self.table(ids).gather(ids)
        )


each_layer = pytest.mark.parametrize("layer", [Lookup, Guarded, Block, Trained, Direct])


@each_layer
@each_compiler
def test_to_static_gives_the_eager_result_and_gradient(layer, full_graph):
    def run(model):
        result = model(T([0, 2, 1]))
        result.sum().backward()
        return result.numpy(), model.table.weight.grad.numpy()

    expected = run(layer())
    safeops.enable()
    np.testing.assert_equal(run(paddle.jit.to_static(layer(), full_graph=full_graph)), expected)


@each_layer
def test_a_saved_model_gives_the_eager_result(layer, tmp_path):
    safeops.enable()
    model = layer()
    expected = model(T([0, 2, 1])).numpy()
    paddle.jit.save(model, str(tmp_path / "model"), [InputSpec([None], "int64")])
    np.testing.assert_equal(paddle.jit.load(str(tmp_path / "model"))(T([0, 2, 1])).numpy(), expected)


def broken_in_two(table, ids):
    rows = table[ids]
    if rows.numpy().any():  # the compiler stops here, and runs what follows eagerly or as a second graph
        rows = paddle.gather(rows[ids], ids)
    return rows[paddle.nonzero(ids)[:, 0]]


@pytest.mark.parametrize("mode", ["raise", "defer", "skip"])
def test_to_static_survives_a_graph_break(mode):
    arguments = paddle.rand([3, 2]), T([0, 2, 1])
    expected = broken_in_two(*arguments).numpy()
    safeops.enable(mode=mode)
    np.testing.assert_equal(paddle.jit.to_static(broken_in_two, full_graph=False)(*arguments).numpy(), expected)


def test_safe_loss_inside_a_function_breaks_the_bytecode_graph_and_checks():
    model = paddle.jit.to_static(Trained(), full_graph=False)
    model(T([0, 2, 1]))
    with pytest.raises(safeops.BadIndexError, match=r"safe_loss: label 4 at labels\[1\]"):
        model(T([0, 4, 1]))


@each_compiler
def test_safe_loss_around_a_compiled_function_checks_its_input(full_graph):
    compiled = safeops.safe_loss(paddle.jit.to_static(loss, full_graph=full_graph), labels="labels", num_classes=4)
    assert compiled(paddle.ones([1, 4]), T([3])).item() == pytest.approx(np.log(4))
    with pytest.raises(safeops.BadIndexError, match=r"safe_loss: label 4 at labels\[0\]"):
        compiled(paddle.ones([1, 4]), T([4]))


def test_nms_can_be_saved(tmp_path):
    safeops.enable(fallback="nms")
    detect = paddle.jit.to_static(suppress, [InputSpec([None, 4]), InputSpec([None])], full_graph=True)
    paddle.jit.save(detect, str(tmp_path / "nms"))
    assert paddle.jit.load(str(tmp_path / "nms"))(T(BOXES), T([0.8, 0.9, 0.5, 0.1])).tolist() == [1, 2]


def test_nms_can_be_compiled_from_bytecode():
    safeops.enable(fallback="nms")
    assert paddle.jit.to_static(suppress, full_graph=False)(T(BOXES), T([0.8, 0.9, 0.5, 0.1])).tolist() == [1, 2]


def suppress(boxes, scores):
    return paddle.vision.ops.nms(boxes, 0.5, scores)


def test_a_static_program_trains():
    safeops.enable(mode="skip")
    paddle.enable_static()
    try:
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            ids = paddle.static.data("ids", [3], "int64")
            cost = loss(paddle.nn.Embedding(5, 4)(ids), ids)
            paddle.optimizer.SGD(1.0).minimize(cost)
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        first, second = (executor.run(main, {"ids": np.array([0, 2, 1])}, [cost])[0] for _ in range(2))
    finally:
        paddle.disable_static(paddle.CPUPlace())
    assert second < first
