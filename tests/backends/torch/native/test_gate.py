"""The gate: what a clean call costs, and how it uses streams, events and contexts."""

import contextlib
import ctypes
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

import safeops
from safeops._backends.torch.native.records import RECORDS
from safeops._core.checks.messages import Site
from safeops._core.checks.rules import Rule
from safeops._core.runtime import location, pipeline, sync_points
from safeops._core.runtime.records import Waiting
from safeops._core.runtime.state import state
from tests.backends.torch.calls import CALLS, at, data, with_gradients

NO_REMEDY = {"disable": "ascend-index-put"}
DECLARED = [form for form in CALLS if form != "ctc_loss"]


@contextlib.contextmanager
def python_kernels():
    """The ops whose Python kernel runs meanwhile, on any thread."""
    entered, original = [], pipeline.Plan.call

    def call(plan, *args):
        if plan.guard.checks is not None:  # once `async` has been used, the host's reads come here too
            entered.append(plan.guard.op)
        return original(plan, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline.Plan, "call", call)
        yield entered


@contextlib.contextmanager
def our_functions():
    """Those of the core and the backends that this thread runs meanwhile."""
    called = set()

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith(("safeops._core", "safeops._backends")):
            called.add(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield called
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("form", DECLARED)
def test_a_clean_call_and_its_gradient_stay_out_of_python(place, form, mode):
    expected = with_gradients(CALLS[form].run(place, 1))
    for native in ("off", "on"):
        with python_kernels() as entered, safeops.guard(mode=mode, native=native, **NO_REMEDY):
            torch.testing.assert_close(with_gradients(CALLS[form].run(place, 1)), expected, rtol=0, atol=0)
        assert bool(entered) == (native == "off" or (mode == "defer" and "max_norm" in form))
        safeops.disable()


@pytest.mark.parametrize("mode", ["raise", "defer", "skip"])
def test_no_function_of_ours_runs_once_a_line_has_been_seen(place, mode):
    safeops.enable(mode=mode, **NO_REMEDY)
    model = torch.nn.Embedding(3, 2).to(place)
    ids, _ = at(place, 1), torch.optim.SGD(model.parameters(), lr=1)
    for _ in range(3):  # in `skip`, the gate trusts a model only once it has been trained
        scores = model(ids)
        with our_functions() as called:
            loss = F.cross_entropy(scores[ids], ids)
        loss.backward()
    # The simulated device's own kernels step outside the guards.
    assert called <= {"unguarded", "at_level"}


# One further launch makes a write in place do nothing if its index is bad.
WRITES = ("t[i, j] = v", "scatter_, number", "scatter_add_", "index_add_", "index_copy_", "index_fill_", "put_")


@pytest.mark.parametrize("mode", ["raise", "defer"])
@pytest.mark.parametrize("form", [form for form in DECLARED if "max_norm" not in form])
def test_a_calls_checks_are_one_launch(gpu, simulate, form, mode):
    def kernels():
        simulator.reset()
        CALLS[form].run("npu", 1)
        return {name: count for name, count in simulator._launches.items() if "empty" not in name}, simulator.syncs

    simulator = simulate()
    stock, syncs = kernels()
    safeops.enable(mode=mode, **NO_REMEDY)
    launched, waited = kernels()
    if mode == "defer" and form in WRITES:
        assert sum(launched.values()) - sum(stock.values()) == 1 and waited == syncs
    else:
        assert (launched, waited) == (stock, syncs + (mode == "raise"))
    assert gpu.panel.launches == 1


def test_more_indices_than_one_launch_holds_are_all_checked(gpu):
    ids = [at("npu", 1)] * 7 + [at("npu", 2)]
    with pytest.raises(safeops.BadIndexError, match=r"indices\[7\]\[1\]"), safeops.guard(mode="defer"):
        torch.zeros([2] * 8, device="npu")[tuple(ids)].cpu()


@pytest.mark.parametrize("through", ["gate", "safe_loss"])
def test_a_sync_point_waits_for_the_checks_and_not_for_the_stream(gpu, through):
    safeops.enable(mode="defer")
    table = data("npu", 3)
    table.take(at("npu", 1)) if through == "gate" else safeops.safe_loss(torch.sum)(table)
    gpu.queue_other_work()
    safeops.check()
    assert gpu.panel.launches and gpu.has_work()


@pytest.mark.parametrize(
    ("value", "meanwhile", "launches"),
    [(1, "nothing", 1), (1, "finish", 0), (1, "check", 0), (3, "finish", 1), (3, "check", 1)],
)
def test_a_gradient_gets_stand_ins_only_while_a_check_is_unfinished_or_has_failed(gpu, value, meanwhile, launches):
    safeops.enable(mode="defer")
    table = data("npu", 3)
    loss = table.gather(0, at("npu", value)).sum()
    with contextlib.suppress(safeops.BadIndexError):
        {"nothing": bool, "finish": gpu.finish, "check": safeops.check}[meanwhile]()
    gpu.panel.launches = 0
    loss.backward()
    assert gpu.panel.launches == launches
    assert table.grad.sum().item() == 2


def test_a_sync_point_sees_every_stream(gpu):
    safeops.enable(mode="defer")
    try:
        for value in (1, 7, 1):
            gpu.use_new_stream(0)
            data("npu", 3).take(at("npu", value))
    finally:
        gpu.use_default_stream(0)
    with pytest.raises(safeops.BadIndexError, match="index 7"):
        safeops.check()


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_threads_with_no_context_yet_each_get_their_own_answers(gpu, mode):
    def serve(number):
        gpu.use_new_stream(0)
        start.wait()
        for request in range(20):
            try:
                with safeops.guard(mode=mode):
                    table.take(at("npu", 100 * number + request if request % 3 == 0 else 1))
            except safeops.BadIndexError as error:
                refused[number].append(error.value)

    safeops.enable()
    table, start, refused = data("npu", 3).detach(), threading.Barrier(4), {number: [] for number in range(1, 5)}
    threads = [threading.Thread(target=serve, args=[number]) for number in refused]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert refused == {number: [100 * number + request for request in range(0, 20, 3)] for number in refused}


def test_more_owners_than_one_block_of_records_wait_at_once(gpu):
    safeops.enable()
    with contextlib.ExitStack() as scopes:
        for _ in range(70):
            scopes.enter_context(safeops.guard(mode="raise"))  # so that the next has a ledger of its own
            scopes.enter_context(safeops.guard(mode="defer"))
            data("npu", 3).take(at("npu", 1))
        with pytest.raises(safeops.BadIndexError), safeops.guard(mode="raise"), safeops.guard(mode="defer"):
            data("npu", 3).take(at("npu", 3))


def test_a_second_gpu_has_its_own_kernel_and_record_and_the_current_one_stays_current(gpu):
    """The simulated device has no twin, so the second GPU's check is handed to the library directly."""

    def current():
        context = ctypes.c_void_p()
        gpu.cuCtxGetCurrent(ctypes.byref(context))
        return context.value

    safeops.enable(mode="defer")
    data("npu", 3).take(at("npu", 1))
    before, ids, scope, (ledger,) = current(), torch.tensor([0, 9]), state.current(), sync_points.pending()
    site = Site("gather", "npu:1", location.locate())
    check = Waiting(next(state.clock), site, scope.policy.settings, Rule("index", "index", 0, 3), (2,), (2,))
    assert RECORDS.add(ledger, [check], [ids])
    assert sorted(RECORDS.devices(ledger)) == ["npu:0", "npu:1"]
    fault = sync_points.first_fault([ledger])
    assert (fault.value, fault.device, current()) == (9, "npu:1", before)


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_nothing_that_cuda_refuses_is_called_during_a_capture(gpu, simulate, monkeypatch, mode):
    simulator = simulate()
    safeops.enable(mode=mode, **NO_REMEDY)
    CALLS["embedding"].run("npu", 1)
    table, ids = data("npu", 3), at("npu", 1)
    with simulator._capturing():  # not through torch's graphs, so no replay would be seen
        table[ids].sum().backward()
        safeops.check()
        assert gpu.cuCtxSynchronize() == 900  # as CUDA would refuse it
        gpu.panel.refusals -= 1
    safeops.check()

    monkeypatch.setattr(RECORDS, "_devices", {})  # a first call inside a capture cannot load the kernel
    safeops.enable(mode=mode, **NO_REMEDY)
    for capture in (simulator._capturing, contextlib.nullcontext):
        assert RECORDS._devices == {}
        with capture():
            table[ids]
    assert RECORDS._devices["npu:0"]
    safeops.check()


def test_a_kernel_that_gives_a_wrong_answer_is_not_used(gpu, monkeypatch, caplog):
    monkeypatch.setattr(RECORDS, "_devices", {})
    monkeypatch.setattr(RECORDS, "failure", None)
    monkeypatch.setattr(gpu.panel, "spoil", 1)
    safeops.enable(native="auto")
    for form in ("gather", "embedding"):
        with pytest.raises(safeops.BadIndexError):
            CALLS[form].run("npu", 3)
    assert [message for message in caplog.messages if "portable" in message] == [
        "safeops: npu:0 uses the slower, portable checks, because the kernel gave a wrong answer for valid ids."
    ]
    safeops.enable(native="on")
    with pytest.raises(safeops.ConfigError, match="wrong answer"):
        CALLS["gather"].run("npu", 1)


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_a_device_that_has_died_is_reported_in_torchs_words(gpu, simulate, mode):
    simulate(faulting=["cumsum"])
    table, ids = data("npu", 3), at("npu", 1)
    with pytest.raises(RuntimeError, match="507018"), safeops.guard(mode=mode):
        table.cumsum(0).take(ids)
