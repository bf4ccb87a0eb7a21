"""What `guard` and `safe_loss` do to the things they wrap. NumPy arrays stand for tensors."""

import asyncio
import copy
import functools
import gc
import inspect
import pickle
import threading

import numpy as np
import pytest

import safeops
from safeops._core.runtime.state import state

SCORES = np.ones(3)
GOOD, BAD = np.array([0, 1]), np.array([0, 2])


def checking():
    scope = state.current()
    return scope is not None and scope.checks


def plain(scores: np.ndarray, labels, scale: float = 1.0) -> float:
    """Sum the scores."""
    return scores.sum() * scale


@safeops.safe_loss(labels="labels", num_classes=2)
def decorated(scores: np.ndarray, labels, scale: float = 1.0) -> float:
    """Sum the scores."""
    return scores.sum() * scale


class PlainLoss:
    classes = 2

    def __call__(self, scores, labels):
        return scores.sum()


@safeops.safe_loss(labels="labels", num_classes=lambda self: self.classes)
class DecoratedClass(PlainLoss):
    pass


class Layer:
    def __call__(self, *args, **kwargs):
        return self.forward(*args, **kwargs)

    def forward(self, scores, labels):
        return scores.sum()


class Methods:
    @safeops.safe_loss(labels="labels", num_classes=2)
    def method(self, scores, labels):
        return scores.sum()

    @safeops.safe_loss(labels="labels", num_classes=2)
    @staticmethod
    def static(scores, labels):
        return scores.sum()

    @safeops.safe_loss(labels=lambda p, t: t, num_classes=2)
    @classmethod
    def of_class(cls, scores, labels):
        return scores.sum()


def wrapped(target):
    return safeops.safe_loss(target, labels="labels", num_classes=2)


FORMS = {
    "function": lambda: decorated,
    "function under another name": lambda: wrapped(plain),
    "class": DecoratedClass,
    "object": lambda: wrapped(PlainLoss()),
    "layer": lambda: wrapped(Layer()),
    "partial": lambda: wrapped(functools.partial(plain, scale=1.0)),
    "method": lambda: Methods().method,
    "static method": lambda: Methods.static,
    "class method": lambda: Methods.of_class,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("trip", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_every_form_checks_and_survives_pickling_and_copying(form, trip):
    loss = trip(FORMS[form]())
    assert loss(SCORES, GOOD) == 3
    with pytest.raises(safeops.BadIndexError, match=r"label 2 at labels\[1\]"):
        loss(SCORES, labels=BAD)


def test_wrapping_leaves_the_original_and_the_base_class_alone():
    wrapped(plain), wrapped(Layer())
    assert plain(SCORES, BAD) == PlainLoss()(SCORES, BAD) == Layer()(SCORES, BAD) == 3


@pytest.mark.parametrize("function", [decorated, safeops.guard(plain), safeops.guard(mode="defer")(plain)])
def test_the_signature_and_docstring_are_kept(function):
    assert inspect.signature(function) == inspect.signature(plain)
    assert (function.__doc__, function.__annotations__) == (plain.__doc__, plain.__annotations__)


@pytest.mark.parametrize(
    "labels",
    [
        lambda scores, batch: batch["cls"],
        lambda self, scores, batch: batch["cls"],
        lambda p, b: b["cls"],
        lambda me, p, b: b["cls"],
        lambda batch: batch["cls"],
        lambda *args: args[1]["cls"],
    ],
)
def test_a_callable_may_take_the_arguments_in_any_natural_way(labels):
    class Loss:
        @safeops.safe_loss(labels=labels, num_classes=2)
        def compute(self, scores, batch):
            return scores.sum()

    assert Loss().compute(SCORES, {"cls": GOOD}) == 3
    with pytest.raises(safeops.BadIndexError):
        Loss().compute(SCORES, {"cls": BAD})


def test_labels_may_be_plain_lists():
    with pytest.raises(safeops.BadIndexError, match=r"label 5 at labels\[1\]\[0\]"):
        decorated(SCORES, [[0, 1], [5]])


def test_labels_that_are_not_numbers_are_an_error_rather_than_unchecked():
    with pytest.raises(safeops.ConfigError, match="labels gave a str"):
        decorated(SCORES, "cat")


def test_nested_inputs_are_named_by_their_path_and_infinity_is_allowed():
    loss = safeops.safe_loss(lambda batch: 1.0)
    assert loss({"logits": [np.array([-np.inf, 0])]}) == 1
    with pytest.raises(safeops.BadValueError, match=r"batch\['logits'\]\[0\]\[1\]"):
        loss({"logits": [np.array([0, np.nan])]})


def test_each_part_of_a_result_must_be_finite():
    with pytest.raises(safeops.BadValueError, match=r"inf at result\['box'\]"):
        safeops.safe_loss(lambda: {"class": np.float32(1), "box": np.float32("inf")})()
    with pytest.raises(safeops.BadValueError, match=r"NaN at result\[1\]"):
        safeops.safe_loss(lambda: (np.float32(1), float("nan")))()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"labels": "lables"}, "Did you mean 'labels'"),
        ({"num_classes": 3}, "need labels"),
        ({"labels": "labels", "num_classes": 0}, "1 or more"),
        ({"labels": 1}, "name or a callable"),
        ({"mode": "rase"}, "Did you mean 'raise'"),
    ],
)
def test_a_wrong_use_fails_where_it_is_written(options, said):
    with pytest.raises(safeops.ConfigError, match=said):
        safeops.safe_loss(**options)(plain)


def test_a_scope_checks_only_its_own_thread_and_only_while_it_is_open():
    seen = []
    with safeops.guard():
        thread = threading.Thread(target=lambda: seen.append(checking()))
        thread.start()
        thread.join()
        seen.append(checking())
    assert [*seen, checking()] == [False, True, False]


def test_a_guard_object_can_be_entered_again():
    scope = safeops.guard()
    with scope:
        with scope:
            pass
        assert checking()
    assert not checking()


def test_a_generator_is_guarded_while_it_runs_but_its_consumer_is_not():
    @safeops.guard
    def steps():
        sent = yield checking()
        yield sent, checking()

    run = steps()
    assert (next(run), checking(), run.send("x"), list(run)) == (True, False, ("x", True), [])


def test_a_coroutine_is_guarded_across_awaits():
    @safeops.guard
    async def serve():
        await asyncio.sleep(0)
        return checking()

    assert inspect.iscoroutinefunction(serve)
    assert asyncio.run(serve())


def test_a_deferred_fault_raises_when_the_outermost_scope_ends():
    reached = []
    with pytest.raises(safeops.BadIndexError), safeops.guard(mode="defer"):
        decorated(SCORES, BAD)
        reached.append(True)
    assert reached
    safeops.check()


class Criterion:
    ignore_index = 255

    def forward(self, target):
        return 0.0

    def __call__(self, target):
        return self.forward(target)


def test_decorating_again_replaces_the_options():
    for loss in (Criterion(), lambda target: 0.0):
        for count in (2, 3, 5):
            loss = safeops.safe_loss(loss, labels="target", num_classes=count)
        loss([4])
        with pytest.raises(safeops.BadIndexError, match=r"outside \[0, 5\)"):
            loss([5])


def test_a_decorator_without_labels_clears_those_of_a_layer_and_keeps_those_of_a_function():
    checked = safeops.safe_loss(labels="target", num_classes=3)
    assert safeops.safe_loss(checked(Criterion()))([7]) == Criterion()([7])
    with pytest.raises(safeops.BadIndexError):
        safeops.safe_loss(checked(lambda target: 0.0))([7])


@pytest.mark.parametrize("labels", [("kinds", "sides"), (lambda kinds: kinds, lambda sides: sides)])
def test_decorators_for_different_labels_all_hold(labels):
    @safeops.safe_loss(labels=labels[0], num_classes=5)
    @safeops.guard
    @safeops.safe_loss(labels=labels[1], num_classes=2)
    def loss(kinds, sides):
        return 0.0

    for stacked in (loss, safeops.safe_loss(loss.__wrapped__.__wrapped__, labels=labels[0], num_classes=5)):
        stacked([4], [1])
        for bad in (([5], [1]), ([4], [2])):
            with pytest.raises(safeops.BadIndexError):
                stacked(*bad)


def test_a_losss_own_ignore_index_is_honoured():
    checked = safeops.safe_loss(labels="target", num_classes=3)
    function = checked(lambda target, ignore_index=255: 0.0)
    for call in (checked(Criterion()), checked(type("Sub", (Criterion,), {}))(), function):
        call([0, 255])
        with pytest.raises(safeops.BadIndexError, match="not the ignored 255"):
            call([0, -100])
    function([0, -100], ignore_index=-100)


def test_a_scopes_own_report_is_forgotten_once_nothing_refers_to_it(tmp_path):
    kept = safeops.guard(lambda: None, report=tmp_path / "decorated")
    kept()
    for request in range(50):
        with safeops.guard(report=tmp_path / f"request-{request}"):
            pass
    gc.collect()
    with pytest.warns(safeops.SafeOpsWarning):
        safeops.ops.nms([[0, 0, 1, float("nan")]], [1.0], 0.5)
    # The last one's backward pass could still follow.
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["decorated", "request-49"]
    assert len(state.policies) == 2 and len(state.lingering) == 1
