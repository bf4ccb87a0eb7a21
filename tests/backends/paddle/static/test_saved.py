"""Saved models, and the predictor that serves them."""

from pathlib import Path

import numpy as np
import paddle
import pytest

import safeops
from tests import process
from tests.backends.paddle.static import ways
from tests.backends.paddle.static.ways import refusal

GOOD, BAD = np.array([0, 2]), np.array([0, 5])


@pytest.fixture
def path(tmp_path):
    paddle.jit.save(paddle.nn.Sequential(paddle.nn.Embedding(5, 4)), str(tmp_path / "model"), ways.specs([GOOD], True))
    return str(tmp_path / "model")


def test_a_saved_model_is_byte_for_byte_stocks(tmp_path):
    source = """
        import sys, paddle
        guarded = lambda function: function
        if sys.argv[1] == "guarded":
            import safeops.auto
            guarded = safeops.safe_loss(labels="ids", num_classes=5)

        class Model(paddle.nn.Layer):
            def __init__(self):
                super().__init__()
                self.table = paddle.nn.Embedding(5, 4)

            @guarded
            def forward(self, ids):
                return self.table(ids)[ids] * paddle.nn.functional.one_hot(ids, 4)

        paddle.seed(0)
        model = paddle.jit.to_static(Model(), [paddle.static.InputSpec([None], "int64")], full_graph=True)
        model(paddle.to_tensor([0, 1]))
        paddle.jit.save(model, sys.argv[1] + "/model")
    """
    saved, printed = [], []
    for name in ("stock", "guarded"):
        finished = process.run_script(tmp_path, source, name)
        process.output_of(finished)
        printed.append(finished.stderr.count("\n"))
        saved.append({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()})
    if ways.IS_OLD:  # its file holds the Python stack of each op, and the log names the ops that are not checked
        saved = [{name: data for name, data in files.items() if "pdiparams" in name} for files in saved]
    assert saved[0] == saved[1] and (ways.IS_OLD or printed[0] == printed[1])


@ways.rewritten
def test_each_way_to_get_a_predictor_is_guarded_and_shows_only_the_models_outputs(path):
    before = sorted(Path(path).parent.iterdir())
    stock = paddle.inference.create_predictor(ways.config(path))
    safeops.enable()
    first, pool = (
        paddle.inference.create_predictor(ways.config(path)),
        paddle.inference.PredictorPool(ways.config(path), 2),
    )
    for made in (first, first.clone(), paddle.inference.Predictor(ways.config(path)), pool.retrieve(1)):
        assert made.get_output_names() == stock.get_output_names()
        refusal(ways.predict, made, BAD, match=r"embedding: id 5 at x\[1\] is outside \[0, 5\)")
        refusal(made.run, [paddle.to_tensor(BAD)])
        (result,) = made.run([paddle.to_tensor(GOOD)])
        assert ways.exactly([result]) == ways.exactly(ways.predict(stock, GOOD))
    assert sorted(Path(path).parent.iterdir()) == before


@ways.rewritten
def test_a_predictor_that_saves_its_optimized_model_is_left_alone(path, caplog):
    safeops.enable()
    config = ways.config(path)
    config.enable_save_optim_model(True)
    ways.predict(paddle.inference.create_predictor(config), GOOD)
    assert any("because its config sets save_optimized_model" in message for message in caplog.messages)
    stored = list(Path(path).parent.glob("*optimized*.json"))
    assert stored and not any("safeops" in file.read_text() for file in stored)


@ways.rewritten
def test_a_refused_write_spoils_no_buffer_of_a_predictor(tmp_path):
    class Counts(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", paddle.zeros([5]))

        def forward(self, ids):
            self.seen[ids] = 1.0
            return self.seen.cumsum()

    paddle.jit.save(Counts(), str(tmp_path / "model"), ways.specs([GOOD]))
    safeops.enable()
    made = paddle.inference.create_predictor(ways.config(tmp_path / "model"))
    refusal(ways.predict, made, BAD)
    assert ways.predict(made, GOOD)[0].tolist() == [1, 1, 2, 2, 2]


@ways.rewritten
def test_a_predictor_names_its_device(path, simulate):
    safeops.enable()
    config = ways.config(path)
    config.enable_custom_device(simulate().name, 0)
    assert refusal(ways.predict, paddle.inference.create_predictor(config), BAD).device == "simdev:0"


@ways.rewritten
def test_an_edited_program_is_guarded_afresh():
    safeops.enable()
    program = paddle.static.Program()
    with ways.static_mode(), paddle.static.program_guard(program):
        executor, ids = paddle.static.Executor(), paddle.static.data("ids", [2], "int64")
        assert executor.run(program, {"ids": BAD}, [ids * 2])[0].tolist() == [0, 10]
        rows = paddle.gather(paddle.ones([5]), ids)
        refusal(executor.run, program, {"ids": BAD}, [rows])


@ways.rewritten
def test_an_inference_model_under_the_executor(path):
    safeops.enable()
    with ways.static_mode():
        executor = paddle.static.Executor()
        program, (name,), wanted = paddle.static.load_inference_model(path, executor)
        refusal(executor.run, program, {name: BAD}, wanted, match="embedding: id 5")
        assert [result.shape for result in executor.run(program, {name: GOOD}, wanted)] == [(2, 4)]
