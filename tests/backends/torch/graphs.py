"""Graphs for the simulated device, with the interface of `torch.cuda.CUDAGraph`.

As in CUDA, a capture keeps each launch with the addresses of its arguments and results, and a replay runs those
launches alone: no Python, no dispatcher, no autograd.
"""

import contextlib
import functools

import torch

from safeops._backends.torch.intercept import graphs
from safeops._core.runtime import nesting
from safeops.testing._torch import placement
from safeops.testing._torch.host_call import describe
from safeops.testing._torch.kernels import DeviceKernels

_capturing = []


def add_node(run):
    for graph in _capturing:
        graph.nodes.append(run)


def _recorded(kernels, name, args, run, original=DeviceKernels._recorded):
    result = original(kernels, name, args, run)
    if not describe(name).overload.is_view and "empty" not in name:
        add_node(functools.partial(_run_again, run, list(placement.tensors(result))))
    return result


def _run_again(run, places):
    for place, fresh in zip(places, placement.tensors(run())):
        if place.data_ptr() != fresh.data_ptr():
            place.data.copy_(fresh)


class Graph:
    def capture_begin(self):
        self.nodes, self._stack = [], contextlib.ExitStack()
        self._stack.enter_context(simulator()._capturing())
        self._stack.callback(setattr, DeviceKernels, "_recorded", DeviceKernels._recorded)
        DeviceKernels._recorded = _recorded
        _capturing.append(self)

    def capture_end(self):
        _capturing.remove(self)
        self._stack.close()

    def replay(self):
        with torch.no_grad(), nesting.unguarded():
            for run in self.nodes:
                run()


def simulator():
    return torch.npu._simulator


@functools.cache
def _install():
    torch.npu.NPUGraph = Graph
    graphs.watch(torch.npu, "npu")


def capture(work):
    """Returns the graph, and what `work()` returned during the capture."""
    _install()
    graph = torch.npu.NPUGraph()
    graph.capture_begin()
    try:
        return graph, work()
    finally:
        graph.capture_end()
