"""Optimizer steps: each is a checkpoint, moves along a schedule, and in `skip` mode may be dropped."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from mindspore import ops

from safeops._backends import attempt
from safeops._backends.mindspore import compiler, internals, schedule
from safeops._backends.mindspore.adapter import BACKEND, device_types
from safeops._backends.mindspore.compiler import stepping
from safeops._backends.mindspore.intercept import patch
from safeops._core import pending, scopes, skipping
from safeops._core.errors import SafeOpsError
from safeops._core.guards import Launch
from safeops._core.policy import Policy
from safeops._core.progress import progress


def _copies(values: list[Any]) -> list[tuple[list[Any], Any]]:
    """Groups of like tensors, each with their values end to end. An op costs far more than the bytes that it copies."""
    groups: dict[Any, list[Any]] = {}
    for value in values:
        shape = value.shape
        groups.setdefault((shape, value.dtype) if shape else id(value), []).append(value)
    return [(group, ops.concat(group) if len(group) > 1 else group[0] * 1) for group in groups.values()]


class _Step:
    """What `skip` knows of the step under way."""

    def __init__(self) -> None:
        self.statistics: weakref.WeakKeyDictionary[Any, list[tuple[list[Any], Any]]] = weakref.WeakKeyDictionary()
        self.verdict = skipping.Verdict()

    def save_statistics(self, layer: Any) -> None:
        if layer.training and layer not in self.statistics and scopes.skip_policy() and BACKEND.is_training():
            kept = [value for value in layer.get_parameters(expand=False) if not value.requires_grad]
            kept += filter(BACKEND.is_tensor, vars(layer).get("_buffers", {}).values())
            self.statistics[layer] = _copies(kept)

    def end(self, *, dropped: bool) -> None:
        for saved in self.statistics.values() if dropped else ():
            for group, joined in saved:
                for value, before in zip(group, ops.split(joined, group[0].shape[0]) if len(group) > 1 else [joined]):
                    ops.assign(value, before)
        if dropped:
            BACKEND.synchronize(*device_types())  # an error may follow, and MindSpore then discards its queue
        self.statistics.clear()

    def drops(self, optimizer: Any, policy: Policy) -> bool:
        dropped = True  # also if the verdict is an error
        try:
            dropped = self.verdict.drops(optimizer, policy)
            return dropped
        finally:
            self.end(dropped=dropped)


_step = _Step()


def _checkpoint() -> None:
    if scopes.state.waits:  # otherwise nothing is pending but a schedule, which reads its own step
        scopes.check_before_step()


def _stepping(original: Launch) -> Launch:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if stepping.active or internals.is_recording():
            return original(self, *args, **kwargs)
        try:
            _checkpoint()
            policy = scopes.skip_policy() if scopes.state.waits else None
            if policy is not None and _step.drops(self, policy):
                return False  # `ops.depend` needs a value
            for watch in schedule.watches(self):
                watch.before_step(from_host=True)
            stepping.active = True
            return original(self, *args, **kwargs)
        finally:
            stepping.active = False
            progress.step += 1

    return __call__


def _before_compiled_step() -> None:
    if stepping.active:
        return
    fault = pending.votes.take()
    _step.end(dropped=fault is not None)
    if fault is not None:
        raise skipping.undroppable(fault, "its optimizer is called from compiled code")
    _checkpoint()
    progress.step += 1


def _advance(watch: schedule.Watch) -> None:
    if not stepping.active:
        watch.before_step(from_host=False)


def _read(graph: compiler.Graph, function: Any) -> None:
    """Note the optimizers and the norm layers that a graph holds, since it will not call them from Python."""
    owner = getattr(function, "__self__", None)
    if getattr(function, "__name__", None) != "construct":
        return
    if isinstance(owner, internals.optimizer_bases()):
        graph.before[__name__] = _before_compiled_step
        graph.before.update({watch: functools.partial(_advance, watch) for watch in schedule.watches(owner)})
    elif isinstance(owner, internals.norm_layers()) and scopes.skip_policy() is not None:
        layer = weakref.ref(owner)
        graph.before[layer] = lambda: _step.save_statistics(layer())


def _saving(original: Launch) -> Launch:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        _step.save_statistics(self)
        return original(self, *args, **kwargs)

    return __call__


def _differentiating(original: Launch) -> Launch:
    def grad(*args: Any, **kwargs: Any) -> Any:
        _step.verdict.expire()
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
        scopes.on_change.append(_step.verdict.expire)
