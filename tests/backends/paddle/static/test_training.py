"""A bad step moves nothing, in any mode."""

import contextlib
import gc
import weakref

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle import to_tensor as T

import safeops
from tests.backends.paddle.static import ways
from tests.backends.paddle.static.ways import exactly, refusal

GOOD, OTHER = (np.array([0, 2, 1]), np.array([1, 0, 2])), (np.array([4, 3, 1]), np.array([2, 2, 0]))
BAD_ID, BAD_LABEL = (np.array([0, 2**40, 1]), GOOD[1]), (GOOD[0], np.array([1, 0, 3]))


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.body = nn.LayerDict({"table": nn.Embedding(5, 4)})
        self.norm, self.head = nn.BatchNorm1D(4), nn.Linear(4, 3)

    def forward(self, ids, labels):
        return F.cross_entropy(self.head(self.norm(self.body["table"](ids))), labels)


class BrokenInTwo(Model):
    def forward(self, ids, labels):
        hidden = self.norm(self.body["table"](ids))
        paddle.jit.sot.psdb.breakgraph()
        return F.cross_entropy(self.head(hidden), labels)


@contextlib.contextmanager
def compiled(kind=Model, full_graph=True):
    """Gives a step, and a function for all that training leaves behind."""
    model = paddle.jit.to_static(kind(), full_graph=full_graph)
    optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())

    def step(ids, labels):
        model(T(ids), T(labels)).backward()
        optimizer.step()
        optimizer.clear_grad()

    yield step, lambda: exactly([*model.state_dict().values(), *optimizer.state_dict().values()])


@contextlib.contextmanager
def executed(make_optimizer=None):
    main, startup = paddle.static.Program(), paddle.static.Program()
    with ways.static_mode(), paddle.utils.unique_name.guard():
        with paddle.static.program_guard(main, startup):
            loss = Model()(*(paddle.static.data(name, [-1], "int64") for name in ("ids", "labels")))
            clipped = paddle.optimizer.AdamW(0.1, grad_clip=nn.ClipGradByGlobalNorm(1.0))
            (make_optimizer() if make_optimizer else clipped).minimize(loss)
        executor, scope = paddle.static.Executor(), paddle.static.global_scope()
        executor.run(startup)
        names = sorted(value.name for value in main.list_vars() if value.persistable)
        yield (
            lambda ids, labels: executor.run(main, {"ids": ids, "labels": labels}, [loss]),
            lambda: exactly(scope.find_var(name).get_tensor() for name in names),
        )


TRAINERS = {"source": compiled, "bytecode": lambda: compiled(BrokenInTwo, False), "Executor": executed}
each_trainer = pytest.mark.parametrize("trainer", TRAINERS)


@pytest.fixture(scope="module")
def stock():
    results = {}

    def after_good_steps(trainer):
        if trainer not in results:
            with TRAINERS[trainer]() as (step, everything):
                step(*GOOD), step(*OTHER)
                results[trainer] = everything()
        return results[trainer]

    return after_good_steps


@each_trainer
@pytest.mark.parametrize("mode", ["raise", "async", "defer"])
def test_a_bad_step_raises_and_moves_nothing(trainer, mode, stock):
    expected = stock(trainer)
    safeops.enable(mode=mode)
    with TRAINERS[trainer]() as (step, everything):
        step(*GOOD)
        error = refusal(step, *BAD_ID, match=r"embedding: id 1099511627776 at x\[1\] is outside \[0, 5\)")
        assert "test_training.py" in error.where and (ways.IS_OLD or error.module == "body.table")
        refusal(step, *BAD_LABEL, match=r"cross_entropy: label 3 at label\[2\]")
        step(*OTHER)
        assert everything() == expected


def test_the_eager_parts_of_a_call_move_no_statistic_either(monkeypatch):
    class SmallGraphs(Model):
        def forward(self, ids, labels):
            return F.cross_entropy(self.head(self.norm(self.body["table"](ids))), labels)

    monkeypatch.setenv("MIN_GRAPH_SIZE", "1000")
    safeops.enable()
    with compiled(SmallGraphs, False) as (step, everything):
        before = everything()
        refusal(step, *BAD_LABEL)
        assert everything() == before


@pytest.mark.parametrize("trainer", ["source", "bytecode", pytest.param("Executor", marks=ways.rewritten)])
@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
def test_skip_drops_the_bad_steps_and_goes_on(trainer, stock):
    expected = stock(trainer)
    safeops.enable(mode="skip")
    with TRAINERS[trainer]() as (step, everything):
        dropped = [(step(*batch), safeops.step_was_dropped())[1] for batch in (GOOD, BAD_ID, BAD_LABEL, OTHER)]
        assert dropped == [False, True, True, False] and everything() == expected


@ways.rewritten
@pytest.mark.parametrize("kind", ["SGD", "Momentum", "RMSProp", "Lamb", "Adagrad"])
def test_the_executor_holds_back_any_optimizer_and_keeps_its_schedule(kind):
    def trained(*batches):
        schedule = paddle.optimizer.lr.ExponentialDecay(0.1, 0.5)
        with executed(lambda: getattr(paddle.optimizer, kind)(schedule)) as (step, everything):
            for batch in batches:
                with pytest.raises(safeops.BadIndexError) if batch is BAD_ID else contextlib.nullcontext():
                    step(*batch)
                    schedule.step()
            return everything()

    expected = trained(GOOD, OTHER)
    safeops.enable()
    assert trained(GOOD, BAD_ID, OTHER) == expected


@ways.rewritten
@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
def test_skip_drops_a_step_of_the_executor_whose_gradient_is_not_finite():
    safeops.enable(mode="skip")
    main, startup = paddle.static.Program(), paddle.static.Program()
    with ways.static_mode():
        with paddle.static.program_guard(main, startup):
            layer = nn.Linear(2, 1)
            paddle.optimizer.SGD(0.1).minimize(layer(paddle.static.data("x", [1, 2])).sum())
        executor = paddle.static.Executor()
        executor.run(startup)
        weight = paddle.static.global_scope().find_var(layer.weight.name).get_tensor()
        before = np.array(weight)
        executor.run(main, {"x": np.array([[1, np.inf]], np.float32)})
        assert safeops.step_was_dropped() and (np.array(weight) == before).all()
        executor.run(main, {"x": np.ones((1, 2), np.float32)})
        assert not safeops.step_was_dropped() and (np.array(weight) != before).all()


def test_skip_raises_and_says_why_in_an_evaluation():
    safeops.enable(mode="skip")
    model = paddle.jit.to_static(Model(), full_graph=True)
    model.eval()
    refusal(model, *map(T, BAD_ID), match="Mode skip raises at once here: the model is in eval mode")


class Cached(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", paddle.zeros([3, 2]))

    def forward(self, given, rows, position):
        self.cache[rows] = 1.0
        given[position] = 2.0
        return self.cache.sum() + given.sum()


@ways.rewritten
@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_a_refused_write_spoils_no_buffer_and_no_input(mode):
    safeops.enable(mode=mode)
    model, given = paddle.jit.to_static(Cached(), full_graph=True), paddle.zeros([3, 2])
    model(given, T([0]), T(0))
    for rows, position in (([7], 1), ([1], 7)):
        waits = mode == "defer" and rows == [7]
        with contextlib.nullcontext() if waits else pytest.raises(safeops.BadIndexError):
            model(given, T(rows), T(position))
        assert (model.cache[:, 0].tolist(), given[:, 0].tolist()) == ([1, 0, 0], [2, 0, 0])
        if waits:
            refusal(safeops.check, match="index_put: index 7")


def total(x, i):
    return paddle.gather(x, i).sum()


@ways.rewritten
@pytest.mark.parametrize("read", [paddle.Tensor.tolist, float, str, np.array, lambda x: x.item(), lambda x: x.cpu()])
def test_async_adds_no_wait_and_raises_at_the_next_read(simulate, reads, read):
    safeops.enable(mode="async")
    lookup = paddle.jit.to_static(total, full_graph=True)
    table = paddle.ones([3])
    results = [lookup(table, T([i])) for i in (0, 3, 4)]
    assert reads == []
    refusal(read, results[1], match=r"gather: index 3 at(.|\n)*on simdev:0")
    assert lookup(table, T([2])).item() == 1


@ways.rewritten
def test_raise_waits_once_for_all_of_a_program(simulate, reads):
    safeops.enable()
    paddle.jit.to_static(Model(), full_graph=True)(*map(T, GOOD))
    assert reads == ["numpy"]


@ways.rewritten
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_mixed_precision_gives_stocks_bytes(level):
    def trained(bad=None):
        model = paddle.jit.to_static(Model(), full_graph=True)
        with paddle.amp.auto_cast(level=level, dtype="bfloat16"):
            if bad:
                refusal(model, *map(T, bad))
            loss = model(*map(T, GOOD))
        loss.backward()
        return exactly([loss, model.head.weight.grad, *model.state_dict().values()])

    expected = trained()
    safeops.enable()
    assert trained(BAD_LABEL) == expected


class Rows(paddle.io.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, row):
        return np.int64(77 if row == 7 else row % 5), np.int64(row % 3)


def test_the_error_and_a_scan_name_the_datasets_row():
    safeops.enable()
    model, loader = paddle.jit.to_static(Model(), full_graph=True), paddle.io.DataLoader(Rows(), batch_size=3)
    assert list(refusal(lambda: [model(*batch) for batch in loader]).samples) == [7]
    assert list(safeops.scan(loader, lambda batch: model(*batch))) == [7]


def test_a_guarded_model_is_freed_as_an_unguarded_one_is():
    def is_freed():
        model = paddle.jit.to_static(Model(), full_graph=True)
        model(*map(T, GOOD)).backward()
        weight = weakref.ref(model.head.weight)
        del model
        gc.collect(), gc.collect()
        return weight() is None

    stock = is_freed()
    safeops.enable()
    assert is_freed() == stock
