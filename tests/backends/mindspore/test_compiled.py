"""`safe_loss` and `guard` where MindSpore compiles the function, and so would drop an ordinary wrapper."""

import copy
import pickle

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import safeops
from tests.backends.mindspore.calls import floats, ints, table
from tests.process import output_of, run_script

checked = safeops.safe_loss(labels=lambda scores, targets: targets[:, 1], num_classes=2, ignore=(-1,))
SCORES = np.arange(6).reshape(3, 2) / 4


def targets(*classes, box=0.5):
    return floats([[0, label, box if row == 1 else 0.25] for row, label in enumerate(classes)])


def detection_loss(scores, targets):
    """Like a detector's, it takes any class id and any box without complaint."""
    wanted = ops.one_hot(targets[:, 1].astype(ms.int32), 2, ops.ones((), ms.float32), ops.zeros((), ms.float32))
    return ((scores - wanted) ** 2).sum() + (scores[:, 0] * targets[:, 2]).sum()


class Loss(nn.Cell):
    classes = 2

    def construct(self, scores, targets):
        return detection_loss(scores, targets)


def called_from_compiled_code(loss):
    def step(scores, targets):
        return loss(scores * 1, targets)

    return ms.jit(step)


def named():
    def loss(scores, targets):
        return detection_loss(scores, targets)

    return loss


def decorated_class():
    @checked
    class Decorated(Loss):
        def construct(self, scores, targets):
            return super().construct(scores, targets)

    return Decorated()


def method_with_callbacks_on_self():
    class Decorated(Loss):
        @safeops.safe_loss(labels=lambda targets: targets[:, 1], num_classes=lambda self: self.classes, ignore=-1)
        def construct(self, scores, targets, scale=1):
            return detection_loss(scores, targets) * scale

    return Decorated()


def compiled_method():
    class Decorated(Loss):
        @ms.jit
        @checked
        def construct(self, scores, targets):
            return detection_loss(scores, targets)

    return Decorated()


FORMS = {
    "above jit": lambda: checked(ms.jit(named())),
    "below jit": lambda: ms.jit(checked(named())),
    "a module's function": lambda: checked(detection_loss),
    "jit of a module's function": lambda: ms.jit(checked(detection_loss)),
    "class": decorated_class,
    "instance": lambda: checked(Loss()),
    "copied instance": lambda: copy.deepcopy(checked(Loss())),
    "method": method_with_callbacks_on_self,
    "compiled method": compiled_method,
    "twice": lambda: ms.jit(safeops.safe_loss(checked(named()))),
}


@pytest.mark.parametrize("nested", [False, True], ids=["called from Python", "called from compiled code"])
@pytest.mark.parametrize("form", FORMS)
def test_every_way_to_decorate_a_loss_checks_it(form, nested, graph_mode):
    loss = called_from_compiled_code(FORMS[form]()) if nested else FORMS[form]()
    scores, padded = floats(SCORES), targets(0, 1, -1)
    expected = detection_loss(scores, padded).asnumpy()
    assert loss(scores, padded).asnumpy() == expected

    with pytest.raises(safeops.BadIndexError) as caught:
        loss(scores, targets(-1, 2, 7))
    error = caught.value
    assert (error.argument, error.value, error.position, error.count, error.valid) == ("labels", 2, (1,), 2, (0, 2))
    assert "test_compiled.py:" in error.where
    with pytest.raises(safeops.BadValueError, match=r"NaN at targets\[1, 2\]"):
        loss(scores, targets(0, 1, -1, box=np.nan))
    assert loss(scores, padded).asnumpy() == expected


def test_undecorated_the_same_loss_takes_a_bad_class_and_a_nan_box():
    loss = called_from_compiled_code(detection_loss)
    assert np.isfinite(loss(floats(SCORES), targets(0, 2, 7)).asnumpy())
    assert np.isnan(loss(floats(SCORES), targets(0, 1, 1, box=np.nan)).asnumpy())


def test_fractions_and_infinite_results_are_refused_in_compiled_code():
    loss = called_from_compiled_code(checked(named()))
    with pytest.raises(safeops.BadIndexError, match=r"0\.5 at labels\[2\]"):
        loss(floats(SCORES), targets(0, 1, 0.5))
    with pytest.raises(safeops.BadValueError, match="inf at result is not finite"):
        loss(floats(SCORES), targets(0, 1, 0, box=np.inf))


def test_tensors_inside_containers_are_named():
    @safeops.safe_loss(labels="labels", num_classes=lambda levels: levels[0].shape[-1])
    def loss(levels, labels, *, scale=2.0):
        return levels[0].sum() * scale + levels[1][0].sum(), {"first": labels["cls"][0]}["first"]

    @ms.jit
    def step(first, second, labels):
        return loss((first, [second]), {"cls": labels})[0]

    assert step(table(), table(), ints([0, 2])).asnumpy() == 108
    with pytest.raises(safeops.BadIndexError, match=r"label 3 at labels\['cls'\]\[1\]"):
        step(table(), table(), ints([0, 3]))
    with pytest.raises(safeops.BadValueError, match=r"NaN at levels\[1\]\[0\]\[0, 0\]"):
        step(table(), table() / table(), ints([0, 2]))


def test_of_several_faults_in_one_graph_the_first_is_raised_once():
    first, second = checked(named()), safeops.safe_loss(named(), labels=lambda targets: targets[:, 0], num_classes=1)

    @ms.jit
    def step(scores, targets, others):
        return first(scores, targets) + second(scores, others)

    good, two_images = targets(0, 1, 0), floats([[0, 0, 0], [0, 0, 0], [1, 0, 0]])
    for inputs, problem in [
        ((targets(0, 1, 5), good), "label 5"),
        ((good, two_images), "label 1"),
        ((targets(0, 1, 5), two_images), "label 5"),
        ((targets(0, 1, 5, box=np.nan), good), "NaN"),
    ]:
        with pytest.raises(safeops.BadInputError, match=problem):
            step(floats(SCORES), *inputs)
        step(floats(SCORES), good, good)


def test_a_built_in_loss_never_sees_the_bad_label():
    loss = safeops.safe_loss(nn.CrossEntropyLoss(), labels="labels", num_classes=lambda logits: logits.shape[1])
    with pytest.raises(safeops.BadIndexError) as caught:
        called_from_compiled_code(loss)(table(), ms.Tensor([0, 2**31 - 1, 1], ms.int32))
    assert (caught.value.value, caught.value.position) == (2**31 - 1, (1,))


def test_a_dynamic_shape_gives_the_position_too(graph_mode):
    class Step(nn.Cell):
        def __init__(self):
            super().__init__()
            self.loss = safeops.safe_loss(nn.MSELoss())

        def construct(self, values):
            return self.loss(values, values)

    step = Step()
    step.set_inputs(ms.Tensor(shape=[None, 3], dtype=ms.float32))
    assert step(table()).asnumpy() == 0
    with pytest.raises(safeops.BadValueError, match=r"NaN at logits\[1, 1\] .*1 of 6"):
        step(floats([[0, 0, 0], [0, np.nan, 0]]))


def trainer(loss):
    network = nn.Dense(2, 2, weight_init=floats([[1, 0.3], [0.7, 2]]), bias_init="zeros")
    return network, nn.TrainOneStepCell(nn.WithLossCell(network, loss), nn.SGD(network.trainable_params(), 0.01))


def test_a_training_step_is_bit_identical_and_a_bad_batch_moves_nothing(mode):
    (stock, stock_step), (network, step) = trainer(Loss()), trainer(checked(Loss()))
    for bad in (targets(0, 2, 1), targets(0, 1, 1, box=np.nan)):
        for run in (stock_step, step):
            run(floats(SCORES), targets(0, 1, -1))
        with pytest.raises(safeops.BadInputError, match=r"in (_loss_fn \()?Loss|on cpu"):
            step(floats(SCORES), bad)
        np.testing.assert_array_equal(network.weight.asnumpy(), stock.weight.asnumpy())
    assert list(step.parameters_dict()) == list(stock_step.parameters_dict())


def test_a_compiled_loss_under_an_eager_gradient():
    expected = ms.grad(detection_loss)(floats(SCORES), targets(0, 1, -1)).asnumpy()
    gradient = ms.grad(called_from_compiled_code(checked(named())))
    with pytest.raises(safeops.BadIndexError):
        gradient(floats(SCORES), targets(0, 1, 2))
    np.testing.assert_array_equal(gradient(floats(SCORES), targets(0, 1, -1)).asnumpy(), expected)


@pytest.mark.parametrize("order", [lambda step: checked(ms.jit(step)), lambda step: ms.jit(checked(step))])
def test_a_decorated_whole_step_is_refused_before_it_runs(order):
    steps = ms.Parameter(floats([0]), name="steps")

    def step(scores, targets):
        return ops.depend(detection_loss(scores, targets), ops.assign_add(steps, ops.ones((1,), ms.float32)))

    step = order(step)
    step(floats(SCORES), targets(0, 1, -1))
    with pytest.raises(safeops.BadIndexError):
        step(floats(SCORES), targets(0, 1, 2))
    assert steps.asnumpy() == 1


def test_an_exported_model_holds_nothing_of_ours(tmp_path, graph_mode):
    network = nn.WithLossCell(nn.Dense(2, 2), checked(Loss()))
    inputs = floats(SCORES), targets(0, 1, -1)
    expected = network(*inputs).asnumpy()
    ms.export(network, *inputs, file_name=str(tmp_path / "model"), file_format="MINDIR")
    assert b"safeops_record" not in (tmp_path / "model.mindir").read_bytes()
    assert nn.GraphCell(ms.load(str(tmp_path / "model.mindir")))(*inputs).asnumpy() == expected


def test_a_decorated_layer_still_pickles():
    loss = pickle.loads(pickle.dumps(safeops.safe_loss(Loss())))
    with pytest.raises(safeops.BadValueError):
        loss(floats(SCORES), targets(0, 1, 1, box=np.nan))


def test_off_compiles_no_checks():
    loss = called_from_compiled_code(safeops.safe_loss(named(), mode="off"))
    assert np.isnan(loss(floats(SCORES), targets(0, 1, 1, box=np.nan)).asnumpy())


def test_a_lambda_with_no_source_is_refused_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a failed compile leaves files behind
    loss = safeops.safe_loss(named(), labels=eval("lambda scores, targets: targets[:, 1]"))
    with pytest.raises(safeops.ConfigError, match="has no source"):
        called_from_compiled_code(loss)(floats(SCORES), targets(0, 1, -1))


def test_guarded_ops_compile_to_the_same_results():
    def program(values, rows):
        values = values * 1
        values[rows] = values.gather(rows, 0) * 2
        spread = rows.reshape(1, 2).broadcast_to((3, 2))
        return ops.cross_entropy(values[rows], rows) + values.scatter(1, spread, values[:, :2]).sum()

    inputs = table(), ints([0, 2])
    expected = program(*inputs).asnumpy()
    safeops.enable()
    assert ms.jit(program)(*inputs).asnumpy() == expected


if hasattr(ms, "mint"):  # the releases whose `jit` has capture modes

    def test_a_traced_function_says_that_it_cannot_be_checked(tmp_path):
        # In a script, because the tracer fails on frames that have no source, as those of `python -m`.
        source = """
            import mindspore as ms, safeops
            loss = ms.jit(safeops.safe_loss(lambda values: values * 2), capture_mode="trace")
            print(loss(ms.Tensor([4.0])), loss(ms.Tensor([5.0])))
        """
        process = run_script(tmp_path, source, cold=True)
        assert output_of(process).endswith("[8.] [10.]\n")
        assert "captures by trace is not checked" in process.stderr

    def test_the_ops_in_a_function_captured_from_bytecode_are_said_to_be_unchecked(notices):
        safeops.enable()
        ms.jit(named(), capture_mode="bytecode")
        (notice,) = notices()
        assert 'capture_mode="bytecode" runs without checks' in notice

    def test_a_function_captured_from_bytecode_is_checked():
        loss = ms.jit(checked(named()), capture_mode="bytecode")
        for _ in range(2):
            loss(floats(SCORES), targets(0, 1, -1))
        with pytest.raises(safeops.BadIndexError):
            loss(floats(SCORES), targets(0, 1, 2))
