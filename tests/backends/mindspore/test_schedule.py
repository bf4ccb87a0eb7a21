import warnings

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import safeops
from tests.backends.mindspore.calls import floats, ints

RATES = [0.4, 0.2, 0.1]


def weight(name="weight"):
    return ms.Parameter(floats([10]), name=name)


def plain():
    return nn.SGD([weight()], learning_rate=RATES)


def grouped():
    return nn.SGD([{"params": [weight("fixed")], "lr": 0.5}, {"params": [weight()], "lr": RATES}])


class Decays(nn.Cell):
    def __init__(self):
        super().__init__()
        self.table = floats([0, 0, 0.5])

    def construct(self, global_step):
        return ops.gather(self.table, global_step, 0)


class SubscriptedDecays(Decays):
    def construct(self, step):
        return self.table[step] * 1


def decayed():
    decay = Decays()
    return nn.Momentum([weight()], 0.1, 0.0, weight_decay=decay)


def grouped_decay():
    decay = SubscriptedDecays()
    return nn.Momentum([{"params": [weight()], "weight_decay": decay}], 0.1, 0.0)


# The weight after five steps on a gradient of 1, with the last entry held.
DECAYED = ((9.8 * 0.95 - 0.1) * 0.95 - 0.1) * 0.95 - 0.1
OPTIMIZERS = {plain: 9.1, grouped: 9.1, decayed: DECAYED, grouped_decay: DECAYED}


def stepper(optimizer, compiled):
    count = len(optimizer.parameters)

    def step(gradient):
        return optimizer((gradient,) * count)

    step = ms.jit(step) if compiled else step
    return lambda times=1: [step(floats([1])) for _ in range(times)]


def value(optimizer):
    return optimizer.parameters[-1].asnumpy().item()


each_caller = pytest.mark.parametrize("compiled", [False, True], ids=["called from Python", "inside a compiled step"])


@each_caller
@pytest.mark.parametrize("make", OPTIMIZERS, ids=lambda make: make.__name__)
def test_the_step_past_the_end_is_refused_unless_the_last_rate_is_held(make, compiled):
    safeops.enable()
    optimizer = make()
    step = stepper(optimizer, compiled)
    step(3)
    safeops.check()
    before = value(optimizer)
    with pytest.raises(safeops.ScheduleError) as caught:
        step()
    assert (caught.value.step, caught.value.length, value(optimizer)) == (3, 3, before)
    safeops.check()

    safeops.enable(schedule="hold")
    step(2)
    safeops.check()
    assert value(optimizer) == pytest.approx(OPTIMIZERS[make])
    assert [event.kind for event in safeops.events()][:2] == ["fault", "hold"]


def test_a_schedule_that_keeps_in_range_by_itself_is_left_alone():
    class Cycle(Decays):
        def construct(self, step):
            step = step % 3
            return self.table[step]

    safeops.enable()
    optimizer = nn.Momentum([weight()], 0.1, 0.0, weight_decay=Cycle())
    stepper(optimizer, compiled=False)(5)
    assert value(optimizer) == pytest.approx(9.8 * 0.95 - 0.3)
    assert not safeops.events()


def test_unguarded_the_step_past_the_end_fails_or_trains_at_a_rate_of_zero():
    safeops.enable(disable="schedule")
    optimizer = plain()
    try:
        stepper(optimizer, compiled=False)(5)
        assert value(optimizer) == pytest.approx(9.3)
    except RuntimeError as error:
        assert "Gather" in str(error)


@pytest.mark.parametrize(("step", "rate"), [(-1, 0.4), (3, 0.1)])
def test_a_read_outside_the_table_gives_the_nearest_rate_and_one_warning(step, rate, mode):
    safeops.enable()
    table = plain().learning_rate
    with pytest.warns(safeops.SafeOpsWarning, match=f"step {step} was read from a schedule of 3") as caught:
        rates = [table(ints(index)).asnumpy().item() for index in (step, [step], 1)]
    assert rates == pytest.approx([rate, rate, 0.2])
    assert len([warning for warning in caught if warning.category is safeops.SafeOpsWarning]) == 1


@each_caller
def test_a_resumed_run_goes_on_from_the_checkpoints_step(compiled, tmp_path):
    def keys(optimizer):
        stepper(optimizer, compiled)(2)
        ms.save_checkpoint(optimizer, str(tmp_path / "run.ckpt"))
        return list(ms.load_checkpoint(str(tmp_path / "run.ckpt")))

    stock = keys(plain())
    safeops.enable()
    assert keys(plain()) == stock
    optimizer = plain()
    ms.load_param_into_net(optimizer, ms.load_checkpoint(str(tmp_path / "run.ckpt")))
    step = stepper(optimizer, compiled)
    step()
    assert value(optimizer) == pytest.approx(9.3)
    with pytest.raises(safeops.ScheduleError, match="step 3"):
        step()


def twice_a_run(optimizer):
    """Like a data sink, it takes more steps than the host can count."""

    @ms.jit
    def steps(gradient):
        return ops.depend(optimizer((gradient,)), optimizer((gradient * 1,)))

    return lambda: steps(floats([1]))


def test_an_overrun_that_the_host_cannot_foresee_raises_once_at_the_next_boundary():
    safeops.enable()
    optimizer = plain()
    run = twice_a_run(optimizer)
    run()
    run()
    with pytest.raises(safeops.ScheduleError) as caught:
        safeops.check()
    assert (caught.value.step, caught.value.length) == (3, 3)
    assert value(optimizer) == pytest.approx(9.2)
    safeops.check()


def test_the_end_of_a_scope_is_a_boundary_and_obeys_the_scopes_setting():
    safeops.enable()
    held, strict = twice_a_run(plain()), twice_a_run(plain())
    with safeops.guard(schedule="hold"):
        held(), held()
    with pytest.raises(safeops.ScheduleError), safeops.guard():
        strict(), strict()


def test_a_long_compiled_run_reads_the_step_rarely_and_still_stops_on_time(monkeypatch):
    from safeops._backends.mindspore.training.schedule import Watch

    reads, read = [], Watch.read
    monkeypatch.setattr(Watch, "read", lambda watch: reads.append(1) or read(watch))
    safeops.enable()
    optimizer = nn.SGD([weight()], learning_rate=[0.01] * 250)
    with pytest.raises(safeops.ScheduleError):
        stepper(optimizer, compiled=True)(300)
    assert optimizer.global_step.asnumpy().item() == 250
    assert len(reads) <= 6


class Forgetful(nn.Optimizer):
    """It never adds to `global_step`."""

    def __init__(self):
        super().__init__(RATES, [weight()])

    def construct(self, gradients):
        rate = self.learning_rate(self.global_step)
        return ops.assign_sub(self.parameters[0], rate * gradients[0])


@each_caller
def test_a_global_step_that_never_advances_is_reported(compiled):
    safeops.enable()
    optimizer = Forgetful()
    with pytest.warns(safeops.SafeOpsWarning, match="global_step has stayed at 0"):
        stepper(optimizer, compiled)(4)
        safeops.check()
    assert value(optimizer) == pytest.approx(10 - 4 * 0.4)
    assert [(event.kind, event.count) for event in safeops.events()] == [("suspect", 1)]


class Logger(ms.Callback):
    """Reads the rate of the step before as a step begins, and of the step to come as it ends."""

    def __init__(self):
        self.rates = []

    def read(self, run_context, offset):
        optimizer = run_context.original_args().optimizer
        self.rates.append(optimizer.learning_rate(optimizer.global_step + offset).asnumpy().item())

    def on_train_step_begin(self, run_context):
        self.read(run_context, -1)

    def on_train_step_end(self, run_context):
        self.read(run_context, 0)


def train(epochs, callbacks=None):
    network = nn.Dense(1, 1, weight_init="ones", has_bias=False)
    columns = {"x": np.ones((3, 1, 1), np.float32) / 2, "y": np.zeros((3, 1, 1), np.float32)}
    model = ms.Model(network, nn.MSELoss(), nn.SGD(network.trainable_params(), RATES))
    model.train(epochs, ms.dataset.NumpySlicesDataset(columns, shuffle=False), callbacks, dataset_sink_mode=False)
    return network.weight.asnumpy().item()


def test_a_logging_callback_that_reads_outside_the_table_does_not_end_the_run(mode):
    expected = train(1)
    safeops.enable()
    logger = Logger()
    with pytest.warns(safeops.SafeOpsWarning, match="step -1 was read"):
        assert train(1, logger) == expected
    assert logger.rates == pytest.approx([0.4, 0.2, 0.4, 0.1, 0.2, 0.1])
    assert [(event.kind, event.count) for event in safeops.events()] == [("hold", 2)]


def test_unguarded_that_callback_fails_or_logs_wrong_rates():
    logger = Logger()
    try:
        train(1, logger)
        assert logger.rates[-1] == 0
    except RuntimeError as error:
        assert "Gather" in str(error)
    assert logger.rates[0] == pytest.approx(0.1)


def test_model_train_warns_first_and_raises_when_the_table_runs_out(mode):
    safeops.enable()
    with warnings.catch_warnings():
        warnings.simplefilter("error", safeops.SafeOpsWarning)
        train(1)
    short = pytest.warns(safeops.SafeOpsWarning, match="takes 6 steps from step 0, but the schedule has only 3")
    with short, pytest.raises(safeops.ScheduleError) as caught:
        train(2)
    assert (caught.value.step, caught.value.length) == (3, 3)


@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
def test_model_train_can_hold_the_last_rate(mode):
    safeops.enable(schedule="hold")
    assert train(2) == pytest.approx(np.prod([1 - rate / 2 for rate in [*RATES, 0.1, 0.1, 0.1]]))


@pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
def test_the_end_of_an_epoch_is_a_boundary(graph_mode):
    class Jump(ms.Callback):
        """Moves the counter behind the host's back, as loading a checkpoint would."""

        def on_train_step_begin(self, run_context):
            run = run_context.original_args()
            if run.cur_step_num == 3:
                ops.assign(run.optimizer.global_step, ints([7]))

    safeops.enable()
    with pytest.raises(safeops.ScheduleError) as caught:
        train(1, [Jump()])
    assert "on_train_epoch_end" in [entry.name for entry in caught.traceback]
