"""A fault belongs to whoever caused it, and no way out of a scope loses it."""

import asyncio
import contextlib
import copy
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import safeops
from safeops._core.runtime.state import state
from tests.backends.torch.calls import at, data
from tests.backends.torch.skip.training import Net, adam, assert_same, batch, loss_of, skips, state_of, step
from tests.process import run_script

pytestmark = pytest.mark.filterwarnings("ignore::safeops.SafeOpsWarning")
in_scope_or_not = pytest.mark.parametrize("wrap", [lambda function: function, safeops.guard], ids=["auto", "scopes"])


def look_up(place, value):
    return data(place, 3).detach().take(at(place, value))


def in_a_thread(function, *args):
    thread = threading.Thread(target=function, args=args)
    thread.start()
    thread.join()


@in_scope_or_not
def test_each_thread_gets_its_own_error_and_no_other(place, wrap):
    @wrap
    def handle(value, turns):
        look_up(place, value)
        for _ in range(turns):
            both.wait()
        try:
            safeops.check()
        except safeops.BadIndexError as error:
            refused[value] = error.value
        for _ in range(2 - turns):
            both.wait()

    safeops.enable(mode="defer")
    both, refused = threading.Barrier(2, timeout=60), {}
    bad = threading.Thread(target=handle, args=(7, 2))
    bad.start()
    handle(1, 1)
    bad.join()
    assert refused == {7: 7}


@in_scope_or_not
@pytest.mark.parametrize("around", [contextlib.nullcontext, safeops.guard])
def test_each_task_gets_its_own_error_and_no_other(place, wrap, around):
    @wrap
    async def handle(value, pauses):
        look_up(place, value)
        for _ in range(pauses):
            await asyncio.sleep(0)
        safeops.check()

    async def serve():
        return await asyncio.gather(handle(7, 3), handle(1, 1), return_exceptions=True)

    safeops.enable(mode="defer")
    with around():
        bad, good = asyncio.run(serve())
    assert (bad.value, good) == (7, None)


def test_a_scope_answers_for_its_finished_tasks_but_not_for_one_that_still_runs(place):
    async def job(value, pauses):
        look_up(place, value)
        for _ in range(pauses):
            await asyncio.sleep(0)
        if pauses:
            safeops.check()

    async def main():
        with pytest.raises(safeops.BadIndexError, match="index 7"), safeops.guard(mode="defer"):
            running = asyncio.create_task(job(9, 20))
            await asyncio.create_task(job(7, 0))
        with pytest.raises(safeops.BadIndexError, match="index 9"):
            await running

    asyncio.run(main())


def test_a_pools_job_hands_its_fault_back_with_its_result(place):
    async def through_a_thread():
        return await asyncio.to_thread(look_up, place, 8)

    safeops.enable(mode="defer")
    with ThreadPoolExecutor(1) as pool:
        bad, good = pool.submit(look_up, place, 7), pool.submit(look_up, place, 1)
    assert (bad.exception().value, good.exception()) == (7, None)
    with pytest.raises(safeops.BadIndexError, match="index 8"):
        asyncio.run(through_a_thread())


@pytest.mark.parametrize("elsewhere", [in_a_thread, lambda function: function()], ids=["thread", "same thread"])
@pytest.mark.parametrize("trains", [False, True])
def test_one_models_fault_leaves_anothers_gradients(place, elsewhere, trains):
    def fail():
        with contextlib.suppress(safeops.BadIndexError), safeops.guard(mode="defer"):
            loss = loss_of(other, batch(0, "id", place))
            if trains:
                loss.backward()

    model, other = Net().to(place), Net().to(place)
    optimizers = [adam(model), adam(other)]
    loss_of(model, batch(0, device=place)).backward()
    elsewhere(fail)
    for optimizer in optimizers:
        optimizer.step()
    assert [bool(optimizer.state) for optimizer in optimizers] == [True, False]
    assert safeops.events()[0].kind == "fault"


@pytest.mark.parametrize("mode", ["defer", "skip"])
def test_gradients_that_no_optimizer_owns_are_discarded_too(place, mode):
    safeops.enable(mode=mode)
    model = Net().to(place)
    optimizer = adam(model.head)
    with contextlib.suppress(safeops.BadValueError):
        step(model, optimizer, batch(0, "nan", place))
    assert not any(weight.grad is not None and weight.grad.any() for weight in model.parameters())


def test_threads_that_train_different_models_drop_only_their_own_steps():
    def train(model, fault, meet):
        optimizer = adam(model)
        for seed in range(3):
            optimizer.zero_grad()
            loss = loss_of(model, batch(seed, fault if seed == 1 else None))
            meet()
            loss.backward()
            meet()
            optimizer.step()

    expected, good, bad, both = Net(), Net(), Net(), threading.Barrier(2, timeout=60)
    train(expected, None, bool)
    safeops.enable(mode="skip")
    other = threading.Thread(target=train, args=(bad, "nan", both.wait))
    other.start()
    train(good, None, both.wait)
    other.join()
    assert_same(state_of(good), state_of(expected))
    assert (bad.norm.num_batches_tracked, skips()) == (2, 1) and bad.norm.running_mean.isfinite().all()


@pytest.mark.parametrize("mode", ["defer", "skip"])
def test_a_step_sees_the_fault_of_a_replicas_thread(place, mode):
    safeops.enable(mode=mode)
    model, outputs = Net().to(place), []
    optimizer = adam(model)
    in_a_thread(lambda: outputs.append(model(*batch(0, "id", place)[:2])))
    outputs[0].sum().backward()
    with pytest.raises(safeops.BadIndexError) if mode == "defer" else contextlib.nullcontext():
        optimizer.step()
    assert not optimizer.state


@pytest.mark.current
def test_a_read_sees_the_fault_of_a_data_parallel_replica(device):
    safeops.enable(mode="async")
    replica = torch.nn.Embedding(3, 2).to(device)
    with torch.no_grad():
        (result,) = torch.nn.parallel.parallel_apply([replica] * 2, [at(device, 1), at(device, 7)])[1:]
    with pytest.raises(safeops.BadIndexError, match="id 7"):
        result.tolist()


def test_requests_that_reach_no_sync_point_do_not_pile_up(place):
    safeops.enable(mode="defer")
    for request in range(400):
        in_a_thread(look_up, place, 7 if request == 3 else 1)
    assert len(state.busy) <= 130
    assert [event.kind for event in safeops.events()] == ["fault"]
    safeops.check()


@pytest.mark.parametrize("way_out", [KeyboardInterrupt, SystemExit, asyncio.CancelledError])
def test_a_scope_that_is_left_in_another_way_keeps_its_fault_for_later(place, way_out):
    with pytest.raises(way_out), safeops.guard(mode="defer"):
        look_up(place, 7)
        raise way_out
    with pytest.raises(safeops.BadIndexError):
        safeops.check()


@pytest.mark.parametrize(
    "ending",
    [
        "guarded(lambda: (work(), sys.exit(0)))()",
        "threading.Thread(target=guarded(lambda: (work(), sys.exit(0)))).start()",
        "async def job(): work()\n@guarded\nasync def start(): return asyncio.create_task(job())\n"
        "async def main(): await (await start())\nasyncio.run(main())",
    ],
    ids=["sys.exit", "thread", "task that outlives its scope"],
)
def test_exit_sees_every_fault(tmp_path, ending):
    start = "import asyncio, sys, threading, numpy, safeops\nguarded = safeops.guard(mode='defer')\n"
    work = "work = lambda: safeops.safe_loss(lambda x: 0.0)(numpy.array([numpy.nan]))\n"
    done = run_script(tmp_path, start + work + ending)
    assert done.returncode == 1 and "still pending at exit" in done.stderr


def test_an_async_generator_is_guarded_while_it_runs_and_its_consumer_is_not():
    @safeops.guard
    async def stream():
        try:
            sent = yield state.current().checks
            await asyncio.sleep(0)
            yield look_up("cpu", sent)
        finally:
            closed.append(state.current().checks)

    async def consume():
        items, abandoned = stream(), stream()
        assert (await items.asend(None), state.current().checks) == (True, False)
        with pytest.raises(safeops.BadIndexError):
            await items.asend(7)
        await abandoned.asend(None)
        await abandoned.aclose()

    closed = []
    asyncio.run(consume())
    assert inspect.isasyncgenfunction(stream) and closed == [True, True]


class Labels(torch.utils.data.Dataset):
    labels = torch.tensor([0, 1, 3, 2])

    def __getitem__(self, position):
        if position >= len(self.labels):
            raise IndexError
        return F.one_hot(self.labels[position], 3)


class Forgiving(Labels):
    def __getitem__(self, position):
        try:
            return F.one_hot(self.labels[position.__index__()], 3) if position < 4 else super().__getitem__(position)
        except safeops.BadIndexError:
            return None


class Lookups:
    def __getitem__(self, position):
        return torch.arange(3).index_select(0, torch.tensor([position]))


@pytest.mark.parametrize("dataset", [Labels(), torch.utils.data.Subset(Labels(), range(4))], ids=["plain", "subset"])
def test_a_loop_over_a_dataset_does_not_take_a_refusal_for_its_end(dataset):
    safeops.enable()
    for read in (list, lambda items: [item for item in items], lambda items: (*items,)):  # noqa: C416
        with pytest.raises(safeops.BadInputError, match="label 3") as caught:
            read(dataset)
        assert caught.value.value == 3
    for read in (lambda: dataset[2], lambda: dataset.__getitem__(2)):
        with pytest.raises(safeops.BadIndexError):
            read()


def test_a_dataset_may_still_catch_the_error_or_end_by_torchs_own():
    safeops.enable()
    assert [item is None for item in Forgiving()] == [False, False, True, False]
    assert len(list(Lookups())) == 3


def test_patched_methods_copy_and_pickle_as_before():
    safeops.enable(mode="skip")
    model = torch.nn.Linear(2, 2)
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 10)
    scaler = (getattr(getattr(torch, "amp", None), "GradScaler", None) or torch.cuda.amp.GradScaler)(enabled=False)
    methods = [model.load_state_dict, model.state_dict, model.named_buffers, scaler.update, type(scheduler).get_lr]
    functions = [torch.nn.Module.load_state_dict, torch.nn.parallel.parallel_apply, ThreadPoolExecutor.submit]
    for trip in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        assert [method.__name__ for method in trip(methods)] == [method.__name__ for method in methods]
        assert trip(functions) == functions
    assert b"safeops" not in pickle.dumps([methods, functions])


def test_a_loss_that_is_a_custom_function_has_its_gradients_cleared():
    class Total(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values):
            return values.sum()

        @staticmethod
        def backward(ctx, grad):
            return grad.expand(1)

    safeops.enable(mode="defer")
    weight = torch.ones(3, requires_grad=True)
    Total.apply(weight.gather(0, torch.tensor([3]))).backward()
    with pytest.raises(safeops.BadIndexError):
        safeops.check()
    assert weight.grad is None
