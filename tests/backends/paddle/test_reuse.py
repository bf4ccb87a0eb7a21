"""A forward pass that had a fault trains nothing, however long the loop keeps it. Other passes go on training."""

import numpy as np
import paddle
import pytest

import safeops

pytestmark = pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")

BAD = 9


class Table:
    def __init__(self, mode, compiled=False):
        safeops.enable(mode=mode)
        self.layer = paddle.nn.Sequential(paddle.nn.Embedding(5, 2))
        self.optimizer = paddle.optimizer.SGD(0.1, self.layer.parameters())
        if compiled:
            self.layer = paddle.jit.to_static(self.layer, full_graph=True)

    def __call__(self, row):
        return self.layer(paddle.to_tensor([row]))

    def moves_by(self, result, retain_graph=True):
        before = self.layer[0].weight.numpy()
        self.optimizer.clear_grad()
        result.sum().backward(retain_graph=retain_graph)
        self.optimizer.step()
        return not np.array_equal(before, self.layer[0].weight.numpy())


def test_a_kept_pass_never_trains(anywhere):
    table = Table("skip")
    older = table(2)
    assert table.moves_by(older)
    kept = table(BAD)
    for _ in range(3):
        assert not table.moves_by(kept)
        assert not table.moves_by(kept + table(1))
        assert table.moves_by(table(1) + older)


def test_a_kept_loss_never_trains_although_its_fault_had_no_gradient(anywhere):
    table, weights = Table("skip"), paddle.ones([3])
    kept = safeops.safe_loss(lambda rows: (rows * weights[paddle.to_tensor([BAD])]).sum())(table(1))
    assert [table.moves_by(kept) for _ in range(3)] == [False] * 3
    assert table.moves_by(table(1))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_loop_that_computes_ahead_loses_two_steps(compiled):
    """The first is the step that is under way when the bad pass is made."""
    table = Table("skip", compiled)
    ready, moved = [table(1), table(1)], []
    for row in (1, BAD, 1, 1, 1, 1):
        ready.append(table(row))
        moved.append(table.moves_by(ready.pop(0), retain_graph=False))
    assert moved == [True, False, True, False, True, True]


def test_a_loop_that_catches_the_error_cannot_train_on_that_pass(anywhere):
    table = Table("defer")
    before, kept = table.layer[0].weight.numpy(), table(BAD)
    with pytest.raises(safeops.BadIndexError):
        safeops.check()
    for _ in range(2):
        with pytest.raises(safeops.BadIndexError, match=r"(?s)id 9.*later backward pass"):
            table.moves_by(kept)
    np.testing.assert_equal(table.layer[0].weight.numpy(), before)
    assert table.moves_by(table(1))
