"""Declared checks on the native path: on the simulated device, behind the stand-in driver."""

import contextlib
import math

import pytest
import torch
import triton

import safeops
from safeops import checks
from safeops._core.runtime import pipeline
from tests.backends.torch.declared.ops import RULES, ints, lookup_op, rows
from tests.backends.torch.graphs import capture
from tests.backends.torch.native.stand_in import without_kernel

pytestmark = pytest.mark.usefixtures("gpu")


@safeops.checked(**RULES, share=checks.within(-1, 5))
def function(table, ids, starts=None, share=None):
    return ids, starts, share


def kernel():
    """Triton cannot launch on the simulated device, so this stops where the launch would be."""

    @triton.jit
    def lookup(table, ids, starts):
        pass

    lookup.run = lambda *args, **kwargs: None
    return safeops.checked(**RULES)(lookup)[(1,)]


@pytest.fixture
def in_python(monkeypatch):
    """The ops whose checks Python has made."""
    entered, original = [], pipeline.screen
    monkeypatch.setattr(pipeline, "screen", lambda *call: entered.append(call[1].op) or original(*call))
    return entered


@pytest.mark.parametrize("mode", ["raise", "async", "defer"])
@pytest.mark.parametrize("kind", ["function", "op", "kernel"])
def test_a_clean_call_adds_one_launch_and_in_a_waiting_mode_no_wait(gpu, simulate, in_python, kind, mode):
    simulator, call = simulate(), {"function": function, "op": lookup_op(**RULES), "kernel": kernel()}[kind]
    given = (rows("npu"), ints("npu", 1, -1), ints("npu", 0, 4))

    def work():
        with simulator._record() as recording:
            call(*given)
        return [each.kernel for each in recording.work]

    stock = work()
    safeops.enable(mode=mode)
    gpu.panel.launches = simulator.syncs = 0
    assert work() == stock
    assert (gpu.panel.launches, simulator.syncs, in_python) == (1, mode == "raise", [])


def test_the_gate_gives_the_portable_fault_and_replacements(in_python):
    def outcome(native, name, values):
        safeops.enable(mode="defer", native=native)
        given = {"ids": ints("npu", 0), name: torch.tensor(values).to("npu")}
        passed = dict(zip(("ids", "starts", "share"), function(rows("npu"), **given)))[name].tolist()
        with pytest.raises(safeops.BadInputError) as caught:
            safeops.check()
        return passed, str(caught.value).splitlines()[0], caught.value.valid

    cases = {
        "ids": ([-1, 4, -2], [[0, 7], [2**40, -1]]),
        "starts": ([1, 2], [0, 3, 2], [0, 5]),
        "share": ([-3.0, 0], [5.5, math.nan], [6, -1, -2]),
    }
    cases = [(name, values) for name, each in cases.items() for values in each]
    expected = [outcome("off", *case) for case in cases]
    del in_python[:]
    for device in (contextlib.nullcontext, without_kernel):
        with device():
            assert [outcome("on", *case) for case in cases] == expected
    assert in_python == []


@pytest.mark.parametrize("kind", ["function", "op"])
def test_a_captured_graph_checks_each_replay(kind):
    call = (lambda table, ids: function(table, ids)[0]) if kind == "function" else lookup_op(**RULES)
    safeops.enable()
    table, ids = rows("npu").detach(), ints("npu", 1)
    graph, result = capture(lambda: call(table, ids))
    for value in (2, 4):
        ids.copy_(ints("cpu", value))
        graph.replay()
        if value == 2:
            assert result.tolist() in ([2], [[4, 5]])
    with pytest.raises(safeops.BadIndexError, match=r"index 4 at ids\[0\]"):
        result.tolist()
