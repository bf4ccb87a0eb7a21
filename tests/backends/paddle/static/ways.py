"""Each way to run a function of tensors as a static program."""

import contextlib
import os
import types

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import safeops
from safeops._core.runtime import programs

IS_OLD = paddle.__version__.startswith("2.")
rewritten = pytest.mark.skipif(IS_OLD, reason="the programs of Paddle 2 are not rewritten")


class Holder(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, arguments):
        return self.function(*arguments)


@contextlib.contextmanager
def static_mode():
    place = paddle.get_device()
    paddle.enable_static()
    paddle.set_device(place)
    try:
        with paddle.static.scope_guard(paddle.static.Scope()):
            yield
    finally:
        paddle.disable_static()
        paddle.set_device(place)


def specs(arrays, dynamic=False):
    return [InputSpec([None] * array.ndim if dynamic else array.shape, array.dtype.name) for array in arrays]


def _with_gradients(call):
    """The results, and the gradient of the first argument."""

    def run(*arrays):
        tensors = [paddle.to_tensor(array, stop_gradient=position > 0) for position, array in enumerate(arrays)]
        results = call(tensors)
        sum((each * each).sum() for each in results if not each.stop_gradient).backward()
        return [each.numpy() for each in (*results, tensors[0].grad)]

    return run


def eager(function, *_):
    return _with_gradients(lambda tensors: function(*tensors))


def source(function, arrays, _):
    return _with_gradients(paddle.jit.to_static(Holder(function), full_graph=True))


def dynamic(function, arrays, _):
    """The first dimension of each argument varies."""
    varying = [InputSpec([None, *array.shape[1:]], array.dtype.name) for array in arrays]
    return _with_gradients(paddle.jit.to_static(Holder(function), [varying], full_graph=True))


def bytecode(function, arrays, _):
    fresh = types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    compiled = paddle.jit.to_static(fresh, full_graph=False)
    return _with_gradients(lambda tensors: compiled(*tensors))


def executor(function, arrays, _):
    program = paddle.static.Program()
    with static_mode(), paddle.static.program_guard(program):
        inputs = [paddle.static.data(f"x{at}", array.shape, array.dtype.name) for at, array in enumerate(arrays)]
        inputs[0].stop_gradient = False
        results = function(*inputs)
        total = paddle.add_n([(each * each).sum() for each in results if not each.stop_gradient])
        wanted = [*results, *paddle.static.gradients(total, inputs[0])]
        runner, scope = paddle.static.Executor(paddle.CPUPlace()), paddle.static.Scope()

    def run(*given):
        with static_mode():
            return runner.run(program, {f"x{at}": array for at, array in enumerate(given)}, wanted, scope=scope)

    return run


def save(function, arrays, folder):
    path = str(folder / "model")
    paddle.jit.save(Holder(function), path, [specs(arrays)])
    return path


def loaded(function, arrays, folder):
    layer = paddle.jit.load(save(function, arrays, folder))
    return lambda *given: [each.numpy() for each in paddle.utils.flatten(layer(*map(paddle.to_tensor, given)))]


def config(path):
    has_weights = not IS_OLD or os.path.exists(f"{path}.pdiparams")
    made = paddle.inference.Config(f"{path}.{'pdmodel' if IS_OLD else 'json'}", f"{path}.pdiparams" * has_weights)
    made.disable_glog_info()
    made.disable_mkldnn()
    return made


def predict(made, *arrays):
    for name, array in zip(made.get_input_names(), arrays):
        made.get_input_handle(name).copy_from_cpu(array)
    made.run()
    return [made.get_output_handle(name).copy_to_cpu() for name in made.get_output_names()]


def predictor(function, arrays, folder):
    path, made = save(function, arrays, folder), {}

    def run(*given):
        """A predictor keeps the checks that it was made with."""
        key = programs.policy_in_force() is None
        if key not in made:
            made[key] = paddle.inference.create_predictor(config(path))
        return predict(made[key], *given)

    return run


TRACED = (source, dynamic, bytecode, executor)
SAVED = (loaded, predictor)
each_way = pytest.mark.parametrize("way", [*TRACED, *SAVED], ids=lambda way: way.__name__)


def refusal(run, *arguments, match=None):
    with pytest.raises(safeops.BadInputError, match=match) as caught:
        run(*arguments)
    return caught.value


def exactly(arrays):
    return [(array.dtype, array.shape, array.tobytes()) for array in map(np.array, arrays)]
