"""`guard` and `safe_loss` in and around a program, and the settings that decide what a program gets."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle import to_tensor as T

import safeops
from tests.backends.paddle.static import ways
from tests.backends.paddle.static.ways import refusal

pytestmark = ways.rewritten


def masked_loss(logits, labels):
    if logits.sum() > 0:  # only a converted function can branch on a value
        logits = logits * 2
    return (logits.sum(1) * labels.astype("float32")).log().sum()


checked_loss = safeops.safe_loss(labels="labels", num_classes=lambda logits: logits.shape[1])(masked_loss)


class Loss(paddle.nn.Layer):
    def forward(self, logits, labels):
        return masked_loss(logits, labels)


class DecoratedLoss(paddle.nn.Layer):
    @safeops.safe_loss(labels="labels", num_classes=4)
    def forward(self, logits, labels):
        return masked_loss(logits, labels)


def calls_a_function(logits, labels):
    return checked_loss(logits, labels)


LOSSES = {
    "function": lambda: checked_loss,
    "inner function": lambda: calls_a_function,
    "method": DecoratedLoss,
    "inner method": lambda: ways.Holder(DecoratedLoss()),
    "inner layer": lambda: ways.Holder(safeops.safe_loss(Loss(), labels="labels", num_classes=4)),
}


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("full_graph", [True, False], ids=["source", "bytecode"])
def test_safe_loss_inside_needs_no_enable(kind, full_graph):
    target = LOSSES[kind]()
    compiled = paddle.jit.to_static(target, full_graph=full_graph)

    def loss(logits, labels):
        arguments = logits, T(labels)
        return compiled(arguments) if isinstance(target, ways.Holder) else compiled(*arguments)

    ones = paddle.ones([2, 4])
    assert loss(ones, [1, 3]).item() == masked_loss(ones, T([1, 3])).item()
    error = refusal(loss, ones, [1, 4], match=r"safe_loss: label 4 at labels\[1\] is outside \[0, 4\)")
    assert "static/" in error.where
    refusal(loss, ones * float("nan"), [1, 3], match=r"safe_loss: value NaN at logits\[0, 0\]")
    refusal(loss, ones, [0, 3], match="safe_loss: value -inf at result is not finite")


@safeops.guard
def guarded_lookup(x, i):
    return paddle.gather(x, i)


@safeops.guard(disable="gather")
def excused_lookup(x, i):
    return paddle.gather(x, i)


def lookups(x, i):
    return guarded_lookup(x, i[0]) + excused_lookup(x, i[1]) + paddle.gather(x, i[2])


def test_a_guard_inside_covers_its_own_ops_with_its_own_options():
    compiled = paddle.jit.to_static(lookups, full_graph=True)

    def is_ours(position):
        with pytest.raises(IndexError) as caught:
            compiled(paddle.ones([3]), T([[9 * (row == position)] for row in range(3)]))
        return isinstance(caught.value, safeops.BadIndexError)

    assert list(map(is_ours, range(3))) == [True, False, False]
    safeops.enable()
    assert list(map(is_ours, range(3))) == [True, False, True]


def lookup(x, i):
    return paddle.gather(x, i)


def test_one_compiled_function_follows_the_settings_of_each_call():
    compiled = paddle.jit.to_static(lookup, full_graph=True)

    def is_ours(**options):
        with pytest.raises(IndexError) as caught, safeops.guard(**options):
            compiled(paddle.ones([3]), T([3]))
        return isinstance(caught.value, safeops.BadIndexError)

    others = [{"mode": "off"}, {"disable": "compiled"}, {"disable": "gather"}, {"devices": "cuda"}]
    assert [is_ours(**options) for options in [*others, {}, *others, {"mode": "defer"}]] == 2 * [*[False] * 4, True]


def with_logits(x):
    return F.binary_cross_entropy_with_logits(x, x)


def test_a_check_that_is_for_losses_alone_follows_safe_loss():
    compiled = paddle.jit.to_static(with_logits, full_graph=True)
    safeops.enable()
    compiled(T([2.0]))
    assert not safeops.events()
    with pytest.warns(safeops.SafeOpsWarning, match=r"value 2.0 at label\[0\] is outside \[0, 1\]"):
        safeops.safe_loss(lambda x: compiled(x))(T([2.0]))


def test_a_copy_of_a_program_keeps_its_safe_loss():
    program = paddle.static.Program()
    plain = safeops.safe_loss(lambda labels: labels.astype("float32").sum(), labels="labels", num_classes=4)
    with ways.static_mode(), paddle.static.program_guard(program):
        plain(paddle.static.data("labels", [1], "int64"))
        refusal(paddle.static.Executor().run, program.clone(), {"labels": [4]}, match="safe_loss: label 4")


class Gather(paddle.nn.Layer):
    def forward(self, i):
        return paddle.gather(paddle.ones([3]), i)


class Pair(paddle.nn.Layer):
    def __init__(self, full_graph):
        super().__init__()
        self.first, self.second = (paddle.jit.to_static(Gather(), full_graph=full_graph) for _ in range(2))

    def forward(self, i, j):
        return self.first(i) + self.second(j)


@pytest.mark.parametrize("full_graph", [True, False], ids=["source", "bytecode"])
def test_layers_that_share_a_program_are_told_apart(full_graph):
    safeops.enable()
    model = Pair(full_graph)
    assert [refusal(model, T([i]), T([j])).module for i, j in ((0, 3), (3, 0))] == ["second", "first"]
