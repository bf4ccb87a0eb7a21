"""Optimizer steps: each is a sync point, moves along a schedule, and in `skip` mode may be dropped."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

from mindspore import nn, ops

from safeops._backends.mindspore import adapter, internals
from safeops._backends.mindspore.adapter import BACKEND
from safeops._backends.mindspore.intercept import compiler
from safeops._backends.mindspore.intercept.eager import patch
from safeops._backends.mindspore.snapshots import Snapshot, statistics_of
from safeops._backends.mindspore.training import schedule
from safeops._core.checks.guards import Launch
from safeops._core.errors import SafeOpsError
from safeops._core.identity import ByIdentity
from safeops._core.runtime import sync_points
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.nesting import thread
from safeops._core.runtime.state import state
from safeops._training.gradients import Pairs
from safeops._training.steps import Steps, undroppable


class MindSporeSteps(Steps):
    backend = BACKEND

    def __init__(self) -> None:
        super().__init__()
        self.given: Sequence[Any] = ()  # the gradients that the optimizer is being called with
        self.statistics: ByIdentity[Any, Snapshot] = ByIdentity()

    def save_statistics(self, layer: Any) -> None:
        if layer.training and layer not in self.statistics and state.skip_policy() and self.step_follows():
            self.statistics[layer] = Snapshot(statistics_of(layer))

    def end(self, optimizer: Any, *, dropped: bool) -> None:
        for saved in self.statistics.values() if dropped else ():
            saved.restore()
        self.statistics.clear()

    def gradients_of(self, optimizer: Any) -> Pairs:
        pairs = zip(getattr(optimizer, "parameters", ()), self.given)
        return [(weight, gradient) for weight, gradient in pairs if BACKEND.is_tensor(gradient)]

    def totals(self, gradients: Sequence[Any]) -> Sequence[Any]:
        # Each op costs far more than the bytes that it reads, and a check is read on the host anyway.
        kinds = dict.fromkeys(gradient.dtype for gradient in gradients)
        return [ops.concat([each.reshape(-1) for each in gradients if each.dtype == kind]).sum() for kind in kinds]

    def step_follows(self, inputs: Any = None) -> bool:
        if adapter.thread.graph is not None and any(adapter.thread.graph):
            return True
        # MindSpore's own flag stays set once a gradient has been taken, so ask who is calling.
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code = frame.f_code
            if code.co_name == internals.GRADIENT_FORWARD:
                return True
            if code.co_name == "__call__" and code.co_varnames[:1] == ("self",):
                cell = frame.f_locals["self"]
                if isinstance(cell, nn.Cell) and cell.requires_grad and cell.training:
                    return True
            frame = frame.f_back
        return False


STEPS = MindSporeSteps()


def _stepping(original: Launch) -> Launch:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if thread.stepping or internals.is_recording():
            return original(self, *args, **kwargs)
        try:
            given = args[0] if args else kwargs.get("gradients")
            STEPS.given = given if isinstance(given, (tuple, list)) else ()
            # If nothing waits, nothing is pending but a schedule, which reads its own step.
            if state.waits and not STEPS.admit(self):
                return False  # `ops.depend` needs a value
            for watch in schedule.watches(self):
                watch.before_step(from_host=True)
            thread.stepping = True
            return original(self, *args, **kwargs)
        finally:
            thread.stepping, STEPS.given = False, ()
            state.step += 1

    return __call__


def _before_compiled_step(graph: compiler.Graph) -> None:
    if thread.stepping:
        return
    state.step += 1
    checks = graph.checks if graph.checks and graph.checks.traits.holds_steps else None
    waiting = sync_points.pending(votes=True, step=True)
    if checks is None:
        fault = sync_points.first_fault(waiting)
        STEPS.end(None, dropped=fault is not None)
        if fault is not None:
            raise undroppable(fault, "its optimizer is in a graph that was compiled without checks")
    elif any(sync_points.settle(ledger) and (ledger.held or ledger.owed) for ledger in waiting):
        checks.record.hold_next_step()
    # A graph holds its own steps back, so its earlier runs need not be waited for.
    if state.waits and not (checks and checks.is_all_that_waits()):
        STEPS.wait(None)


def _after_compiled_step(graph: compiler.Graph, optimizer: Any) -> None:
    if thread.stepping or graph.checks is None or not graph.checks.traits.holds_steps:
        return
    if state.skip_policy() is not None:
        STEPS.admit(optimizer(), judge=False)  # the graph has judged its gradients, and has dropped the step if bad
    elif state.waits and not graph.checks.mode().at_reads:
        STEPS.wait(None)


def _before_compiled_layer(graph: compiler.Graph, layer: Any) -> None:
    """For a step that a later call takes. A graph that takes the step itself puts its own statistics back."""
    traits = graph.checks.traits if graph.checks else adapter.GraphTraits(differentiates=False)
    if not traits.holds_steps:
        with adapter.in_graph(traits):
            STEPS.save_statistics(layer())


def _advance(watch: schedule.Watch) -> None:
    if not thread.stepping:
        watch.before_step(from_host=False)


def _read(graph: compiler.Graph, function: Any) -> None:
    """Note the optimizers and the norm layers that a graph holds, since it will not call them from Python."""
    owner = getattr(function, "__self__", None)
    if getattr(function, "__name__", None) != "construct":
        return
    if isinstance(owner, internals.optimizer_bases()):
        graph.before[__name__] = functools.partial(_before_compiled_step, graph)
        graph.after[id(owner)] = functools.partial(_after_compiled_step, graph, weakref.ref(owner))
        graph.before.update({watch: functools.partial(_advance, watch) for watch in schedule.watches(owner)})
    elif isinstance(owner, internals.norm_layers()) and state.skip_policy() is not None:
        graph.before[id(owner)] = functools.partial(_before_compiled_layer, graph, weakref.ref(owner))


def _saving(original: Launch) -> Launch:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        STEPS.save_statistics(self)
        return original(self, *args, **kwargs)

    return __call__


def _differentiating(original: Launch) -> Launch:
    def grad(*args: Any, **kwargs: Any) -> Any:
        STEPS.note_backward()
        return original(*args, **kwargs)

    return grad


def _recovering(original: Launch) -> Launch:
    def forward(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except SafeOpsError:
            internals.eager_executor().clear_res()  # or a later gradient crashes, or `t[1]` fails for good
            raise

    return forward


@functools.cache
def prepare_to_skip() -> None:
    with attempt("mindspore", ["skipped steps"]):
        patch(type(internals.eager_executor()), "grad", _differentiating)
        for layer in internals.norm_layers():
            patch(layer, "__call__", _saving)


def install() -> None:
    with attempt("mindspore", ["optimizer step"]):
        for base in internals.optimizer_bases():
            patch(base, "__call__", _stepping)
        compiler.readers.append(_read)
        for gradient in internals.fragile_gradients():
            patch(gradient, internals.GRADIENT_FORWARD, _recovering)
        state.training["mindspore"] = STEPS
