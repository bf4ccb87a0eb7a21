"""The gate among CUDA's streams, contexts and captures, behind the stand-in driver."""

import contextlib
import ctypes
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import safeops
from safeops._backends.torch.intercept import reads
from safeops._backends.torch.native.records import RECORDS
from tests.backends.torch.calls import at, data
from tests.backends.torch.native.stand_in import GLOBAL, RELAXED, THREAD_LOCAL

CAPTURE_UNSUPPORTED = 900


@pytest.fixture
def other_thread(gpu):
    """Runs a function on a second thread, which has a stream of its own."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gpu.use_new_stream, 0).result()
        yield lambda function, *args: pool.submit(function, *args).result()


@contextlib.contextmanager
def capturing(gpu, thread, mode):
    thread(gpu.begin_capture, mode)
    try:
        yield
    finally:
        thread(gpu.end_capture)


def current_context(gpu):
    context = ctypes.c_void_p()
    gpu.cuCtxGetCurrent(ctypes.byref(context))
    return context.value


def take(value):
    return data("npu", 3).take(at("npu", value))


def refuses(value):
    with pytest.raises(safeops.BadIndexError, match=f"index {value} "):
        take(value)
        safeops.check()


@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
def test_the_driver_refuses_what_cuda_does_beside_another_threads_capture(gpu, other_thread, mode):
    with capturing(gpu, other_thread, mode):
        assert gpu.cuCtxSynchronize() == CAPTURE_UNSUPPORTED
        assert gpu.cuStreamSynchronize(None) == (CAPTURE_UNSUPPORTED if mode == GLOBAL else 0)
    gpu.panel.refusals = 0


@pytest.mark.parametrize("capture", [GLOBAL, THREAD_LOCAL])
@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_calls_and_faults_leave_another_threads_capture_alone(gpu, other_thread, monkeypatch, mode, capture):
    monkeypatch.setattr(RECORDS, "_devices", {})  # so that the kernel is loaded, and records are made, meanwhile
    safeops.enable(mode=mode)
    with capturing(gpu, other_thread, capture):
        take(1).sum().backward()
        refuses(7)
        refuses(8)
    assert RECORDS._devices["npu:0"] and gpu.panel.refusals == 0


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_a_fault_drains_no_other_stream(gpu, other_thread, mode):
    other_thread(gpu.queue_other_work)
    safeops.enable(mode=mode)
    refuses(7)
    refuses(8)
    assert other_thread(gpu.has_work)


def test_a_second_stream_does_not_overtake_the_clearing_of_a_record(gpu):
    safeops.enable(mode="defer")
    refuses(7)
    take(1)
    try:
        gpu.use_new_stream(0)
        take(8)
        gpu.finish()
    finally:
        gpu.use_default_stream(0)
    with pytest.raises(safeops.BadIndexError, match="index 8"):
        safeops.check()


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_a_new_thread_is_left_with_no_context(gpu, other_thread, monkeypatch, mode):
    """With one, "cuda" would mean that GPU on the thread from then on."""

    def first_call():
        take(1)
        safeops.check()
        return current_context(gpu)

    monkeypatch.setattr(RECORDS, "_devices", {})
    safeops.enable(mode=mode)
    assert other_thread(first_call) is None and gpu.panel.launches


class CudaEvent(torch.Event):
    """It stands for a `torch.cuda.Event`, since the simulated device's own cannot be waited for."""

    def synchronize(self):
        pass


def recorded(kind):
    event = kind("npu")
    event.record()
    return event


def test_a_copy_that_does_not_block_adds_no_wait(gpu, simulate):
    simulator = simulate()
    safeops.enable(mode="async")
    gpu.queue_other_work()
    for _ in range(2):
        take(1).to("cpu", non_blocking=True)
        torch.empty(2).copy_(take(1), non_blocking=True)
    assert simulator.syncs == 0 and gpu.has_work()


def test_its_fault_raises_at_the_first_such_copy_after_it_has_arrived(gpu):
    safeops.enable(mode="async")
    take(7).to("cpu", non_blocking=True)
    gpu.finish()
    with pytest.raises(safeops.BadIndexError, match="index 7"):
        take(1).to("cpu", non_blocking=True)


@pytest.mark.parametrize(
    ("record", "wait"),
    [
        (lambda: recorded(CudaEvent), "synchronize"),
        (lambda: recorded(torch.Event), "query"),
        (lambda: torch.accelerator.current_stream().record_event(), "query"),
    ],
)
def test_its_fault_reaches_the_thread_that_waits_for_its_event_and_its_owner_too(gpu, other_thread, record, wait):
    safeops.enable(mode="async")
    reads._watch_device(types.SimpleNamespace(Event=CudaEvent))
    earlier = record()
    take(7).to("cpu", non_blocking=True)
    event = record()
    gpu.finish()
    other_thread(getattr(earlier, wait))  # any other event is none of its business
    with pytest.raises(safeops.BadIndexError, match="index 7"):
        other_thread(getattr(event, wait))
    with pytest.raises(safeops.BadIndexError, match="index 7"):
        safeops.check()


@pytest.mark.parametrize("wait", ["synchronize", "query"])
def test_its_fault_raises_when_its_stream_is_seen_to_have_finished(gpu, wait):
    safeops.enable(mode="async")
    take(7).to("cpu", non_blocking=True)
    gpu.finish()
    with pytest.raises(safeops.BadIndexError, match="index 7"):
        getattr(torch.accelerator.current_stream(), wait)()


def test_the_result_of_a_transposed_index_can_be_viewed_as_stocks_can(gpu):
    table, ids = torch.arange(6.0).to("npu"), torch.arange(6).view(2, 3).to("npu").t()
    expected = table[ids].t().view(-1).tolist()
    safeops.enable(mode="async")
    assert table[ids].t().view(-1).tolist() == expected and gpu.panel.launches


def test_a_loss_keeps_the_layout_of_its_images(gpu):
    images = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).to("npu")
    expected = torch.nn.functional.binary_cross_entropy(images, images, reduction="none")
    safeops.enable(mode="async")
    found = torch.nn.functional.binary_cross_entropy(images, images, reduction="none")
    assert found.stride() == expected.stride() == images.stride() and torch.equal(found, expected)
