"""The gate keeps Python's answers, so a call that it has seen before takes no GIL."""

import asyncio
import contextlib
import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F

import safeops
from safeops._backends.torch.native import answers
from safeops._core.runtime import sync_points
from tests.backends.torch.calls import at, data
from tests.backends.torch.native.test_gate import NO_REMEDY, python_kernels

QUESTIONS = ("scope", "ledger", "guard", "weights", "route", "site", "code")
# TorchScript runs it without the GIL. It counts in flags[0], and goes on once flags[1] is set.
SCRIPT = """
def work(flags, table, ids):
    flags[0].fill_(1)
    while not bool(flags[1]):
        pass
    rows = torch.embedding_bag(table, ids, ids)[0] + table.index_select(0, ids).index_add(0, ids, table[:2])
    flags[0].fill_(2)
    return rows, table, ids  # torch itself would take the GIL to let go of these
"""


def finishes_while_the_gil_is_held(*, seen_before, patience):
    work, flags = torch.jit.CompilationUnit(SCRIPT).work, torch.zeros(2, dtype=torch.long)
    shared, table, ids = memoryview(flags.numpy()), torch.ones(3, 2), torch.tensor([0, 1])

    def call():
        with torch.jit.optimized_execution(False):
            if seen_before:
                work(torch.ones(2), table, ids)
            work(flags, table, ids)

    thread, interval = threading.Thread(target=call), sys.getswitchinterval()
    thread.start()
    while not shared[0] and thread.is_alive():
        time.sleep(0.001)
    sys.setswitchinterval(1000)  # so that this thread never hands the GIL over
    try:
        shared[1], end = 1, time.monotonic() + patience
        while shared[0] != 2 and time.monotonic() < end:
            pass
        return shared[0] == 2
    finally:
        sys.setswitchinterval(interval)
        time.sleep(0)
        thread.join()


@contextlib.contextmanager
def questions():
    """Those that the gate asks meanwhile, on any thread. It takes the GIL for nothing else."""
    asked = []
    with pytest.MonkeyPatch.context() as patch:
        for name in QUESTIONS:
            answer = getattr(answers, name)
            patch.setattr(answers, name, lambda *args, name=name, answer=answer: asked.append(name) or answer(*args))
        yield asked


@pytest.mark.parametrize("mode", ["raise", "async", "defer"])
def test_a_clean_call_finishes_while_another_thread_holds_the_gil(mode):
    safeops.enable(mode=mode)
    assert finishes_while_the_gil_is_held(seen_before=True, patience=20)


def test_after_disable_so_does_a_threads_first_call():
    safeops.enable(mode="async")
    safeops.disable()
    assert finishes_while_the_gil_is_held(seen_before=False, patience=20)


def test_a_portable_check_does_not():
    safeops.enable(native="off")
    assert not finishes_while_the_gil_is_held(seen_before=True, patience=0.05)


@pytest.mark.parametrize("mode", ["raise", "async", "defer", "skip"])
def test_a_step_on_a_device_asks_python_nothing_once_it_has_been_seen(device, mode):
    def step():
        with questions() as asked, python_kernels() as entered:
            F.cross_entropy(model(ids)[ids], ids).backward()
        optimizer.step()
        return asked, entered

    safeops.enable(mode=mode, **NO_REMEDY)
    model, ids = torch.nn.Embedding(3, 2).to(device), at(device, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    first, *_, last = [step() for _ in range(4)]  # in `skip`, the gate trusts a model only once it has been trained
    assert first[0] and last == ([], [])


def test_after_disable_no_call_or_read_reaches_python(device):
    safeops.enable(mode="async")
    safeops.disable()
    called = []
    sys.setprofile(lambda frame, event, _: called.append(frame.f_globals["__name__"]))
    try:
        data(device, 3)[at(device, 1)].cpu().sum().item()
        torch.ones(3, device="meta").index_select(0, at("meta", 1))
        torch.ones(3, 3).index_add(0, at("cpu", 1), torch.ones(2, 3))
    finally:
        sys.setprofile(None)
    assert not [module for module in called if module.startswith("safeops._backends")]


def test_a_fault_that_waits_at_disable_still_raises_at_the_next_read(device):
    safeops.enable(mode="async")
    result = data(device, 3).take(at(device, 7))
    safeops.disable()
    with pytest.raises(safeops.BadIndexError):
        result.cpu()


def test_a_write_to_a_weight_is_noticed_although_its_optimizer_is_newer_than_the_plan(device):
    safeops.enable(mode="defer", **NO_REMEDY)
    weight, ones = data(device, 3), torch.ones(2, device=device)
    weight.data.put_(at(device, 1), ones)
    with questions() as asked:
        weight.data.put_(at(device, 1), ones)
    assert "weights" not in asked
    optimizer = torch.optim.SGD([weight], lr=1)
    with pytest.raises(safeops.BadIndexError, match="it writes to a weight"):
        optimizer.param_groups[0]["params"][0].data.put_(at(device, 7), ones)


def test_each_line_and_each_caller_of_a_library_has_its_own_site(device):
    def lookups(first, second):
        layer(at(device, first))
        layer(at(device, second))
        with pytest.raises(safeops.BadIndexError) as caught:
            safeops.check()
        return int(caught.value.where.rpartition(":")[2]) - lookups.__code__.co_firstlineno

    safeops.enable(mode="defer")
    layer = torch.nn.Embedding(3, 2).to(device)
    assert [lookups(*values) for values in [(7, 1), (1, 7)] * 2] == [1, 2, 1, 2]


def test_code_that_comes_and_goes_is_not_taken_for_its_predecessor(device):
    safeops.enable(mode="defer")
    for number in range(20):
        exec(compile("table.take(ids)", f"cell{number}", "exec"), {"table": data(device, 3), "ids": at(device, 7)})
        with pytest.raises(safeops.BadIndexError, match=f"cell{number}:1"):
            safeops.check()


def test_tasks_that_take_turns_on_a_thread_keep_their_own_scopes_and_faults(device):
    async def request(mode, value):
        with safeops.guard(mode=mode):
            for _ in range(3):
                await asyncio.sleep(0)
                data(device, 3).take(at(device, value))
                waiting[mode, value] = len(sync_points.pending())

    async def serve():
        return await asyncio.gather(*(request(*each) for each in requests), return_exceptions=True)

    waiting, requests = {}, [("defer", 1), ("raise", 1), ("defer", 7)]
    assert [getattr(result, "value", None) for result in asyncio.run(serve())] == [None, None, 7]
    assert waiting == dict(zip(requests, (1, 0, 1)))
