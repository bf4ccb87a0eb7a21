"""`skip` mode: watch the forward and backward passes of a step, vote on it, and undo it if it was bad."""

from __future__ import annotations

import functools
import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, Callable

import torch
import wrapt
from torch.nn import Module
from torch.optim import Optimizer

from safeops._backends import attempt
from safeops._backends.torch import skip_buffers, skip_phase, skip_ranks
from safeops._backends.torch.adapter import BACKEND, is_compiling
from safeops._backends.torch.dispatch import hidden_from_compiler
from safeops._core import nested, pending, scopes, skipping
from safeops._core.errors import ConfigError, SafeOpsError
from safeops._core.policy import Policy

# Private, since torch 2.1: autograd numbers its nodes in the order in which they are made.
_next_node: Callable[[], int] | None = getattr(torch.autograd, "_get_sequence_nr", None)

_Mark = tuple[Callable[[], Any], int]
"""A weak reference to a gradient, and its version."""

optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
"""Every optimizer that has been made or has stepped."""


class _Drop:
    """The latest dropped step, until one of its optimizers steps again.

    A GAN's generator steps after its discriminator, through the same forward pass, so a later backward pass
    that reaches the dropped step's nodes is bad too.
    """

    def __init__(self, fault: SafeOpsError, earlier: _Drop | None) -> None:
        self.fault = fault
        first = earlier.nodes.start if earlier and earlier.nodes else state.first_node
        # Where nodes have no numbers, each other optimizer's next step is taken to reach them.
        self.nodes: range | None = range(first, _next_node()) if _next_node else None
        self.optimizers: weakref.WeakSet[Optimizer] = earlier.optimizers if earlier else weakref.WeakSet()
        self.reached = False


class _State:
    def __init__(self) -> None:
        self.hook: Any = None  # the handle of the forward hook, while `skip` is in force
        self.fresh = False  # a backward pass has run since the last vote
        self.pipelined = False
        self.bad = False  # the last vote's verdict
        self.served: weakref.WeakSet[Optimizer] | None = None  # the optimizers that have had that verdict
        self.drop: _Drop | None = None
        self.emptied: weakref.WeakKeyDictionary[Optimizer, list[_Mark]] = weakref.WeakKeyDictionary()
        self.first_node = 0  # of this step
        # By first weight, so that a good step of another model does not end a streak, nor does a new optimizer.
        self.streaks: dict[int, skipping.Streak] = {}


state = _State()


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


# Private, since torch 2.1. Unlike the public form, it does not import the compiler until it is called.
uncompiled: Callable[..., Any] = getattr(torch, "_disable_dynamo", lambda function: function)(_call)
"""Call a function as plain Python. In code that is being compiled, this is a graph break."""


def weights_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"])


def should_drop(policy: Policy, optimizer: Optimizer, undo: Callable[[], None] | None = None) -> bool:
    """Decide an optimizer's step. Those that follow the same backward pass share one vote."""
    emptied = state.emptied.pop(optimizer, None) if state.emptied else None
    if state.served is None or state.fresh or optimizer in state.served:
        if _decide(policy, optimizer, undo):
            return True
    else:
        state.served.add(optimizer)
    # Other steps may have come between the drop and this one, which has nothing but that drop's zeros to apply.
    if not state.bad and not (emptied and _is_unchanged(optimizer, emptied)):
        return False
    if state.drop is not None:
        state.drop.optimizers.add(optimizer)
    if undo is not None:
        undo()
    return True


def _decide(policy: Policy, optimizer: Optimizer, undo: Callable[[], None] | None) -> bool:
    first = next(weights_of(optimizer), None)
    fault = _vote(optimizer, torch.device("cpu") if first is None else first.device)
    state.fresh, state.bad, state.served = False, fault is not None, weakref.WeakSet([optimizer])
    if fault is None:
        skip_buffers.begin_step()
        state.streaks.pop(id(first), None)
        return False
    skip_buffers.restore()
    skip_buffers.begin_step()
    _zero_gradients()
    state.emptied.update({other: _gradient_marks(other) for other in list(optimizers) if other is not optimizer})
    if undo is not None:
        undo()
    return skipping.settle(policy, fault, state.streaks.setdefault(id(first), skipping.Streak()))


def _vote(optimizer: Optimizer, device: torch.device) -> SafeOpsError | None:
    if not BACKEND.may_sync(device.type):
        raise ConfigError(
            "skip mode cannot drop an optimizer step that is captured in a graph, because the host decides each "
            "step. Keep optimizer.step() out of the capture, or use SAFEOPS_MODE=defer."
        )
    fault, drop = pending.votes.take(), state.drop
    inherited = False
    if drop is not None:
        again = optimizer in drop.optimizers
        inherited = fault is None and (not again if drop.nodes is None else drop.reached)
        fault, drop.reached = drop.fault if inherited else fault, False
        state.drop = None if again else drop
    fault = skip_ranks.vote(fault, device, everyone=state.pipelined)
    skip_ranks.mark()
    if fault is not None and not inherited:
        state.drop = _Drop(fault, state.drop)
    if fault is not None and state.drop is not None:
        state.drop.optimizers.add(optimizer)
    state.pipelined, state.first_node = False, _next_node() if _next_node else 0
    return fault


def _zero_gradients() -> None:
    """Those of every optimizer, since one that steps less often has accumulated the bad batch too.

    Zeros, not None: the loop may go on to read them, and GradScaler refuses an optimizer that has none.
    """
    with torch.no_grad():
        for optimizer in list(optimizers):
            for weight in weights_of(optimizer):
                if weight.grad is not None:
                    weight.grad.zero_()


def _gradient_marks(optimizer: Optimizer) -> list[_Mark]:
    gradients = (weight.grad for weight in weights_of(optimizer) if weight.grad is not None)
    return [(weakref.ref(gradient), gradient._version) for gradient in gradients]


def _is_unchanged(optimizer: Optimizer, marks: list[_Mark]) -> bool:
    now = _gradient_marks(optimizer)
    return len(now) == len(marks) and all(a() is b() and old == new for (a, old), (b, new) in zip(marks, now))


def _before_forward(module: Module, inputs: Any) -> None:
    if is_compiling():
        if module._buffers:
            from torch._dynamo.comptime import comptime  # private, since torch 2.0; it adds nothing to the graph

            comptime(_while_compiling)
    else:
        _observe(module)


@hidden_from_compiler
def _observe(module: Module) -> None:
    level = skip_buffers.level_of(module)
    if level == skip_buffers.FINAL and id(module) not in skip_phase.models:  # most calls
        return
    gradients = torch.is_grad_enabled()
    if (gradients and level != skip_buffers.FINAL) or id(module) in skip_phase.models:
        skip_phase.note_call(module, gradients)
    if level != skip_buffers.FINAL and (gradients or module.training) and _is_real():
        skip_ranks.refuse_uneven_inputs(module)
        if gradients or level == skip_buffers.UNSAVED:
            skip_buffers.save([module], skip_buffers.FINAL if BACKEND.is_training() else skip_buffers.PROVISIONAL)


def _is_real() -> bool:
    """False under a tracer, and under a mode that would make each copy a fake tensor."""
    if BACKEND.is_tracing():
        return False
    probe = torch.empty(0, device="cpu")
    # torch 2.1 compiles with functional tensors, which have no type of their own.
    return type(probe) is torch.Tensor and not torch._is_functional_tensor(probe)


def _while_compiling(context: Any) -> None:
    traced = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    module = getattr(traced, "value", None)
    if isinstance(module, Module):
        skip_buffers.save_compiled(module)


def _backward(original: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if state.hook is not None:
        uncompiled(_before_backward, args[:1] or kwargs)
    return original(*args, **kwargs)


def _before_backward(outputs: Any) -> None:
    if BACKEND.is_tracing() or BACKEND.in_backward():
        return
    skip_phase.note_backward()
    skip_ranks.announce(idle=not skip_phase.phase.has_optimizer)
    if not state.fresh:
        state.fresh = True
        skip_ranks.mark()
    # A pipeline's stages exchange gradients point to point, which not every backend counts.
    state.pipelined = state.pipelined or ("torch.distributed.pipelining" in sys.modules and _is_pipelined())
    if state.drop is not None and state.drop.nodes and not state.drop.reached:
        state.drop.reached = _reaches(outputs, state.drop.nodes)


def _is_pipelined() -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining"):
        frame = frame.f_back
    return frame is not None


def _reaches(outputs: Any, numbers: range) -> bool:
    """Whether the graph behind `outputs` has a node with one of these numbers."""
    waiting = [getattr(output, "grad_fn", None) for _, output in nested.leaves(outputs)]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            if node._sequence_nr() in numbers:
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


def _load_state_dict(original: Callable[..., Any], model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return original(*args, **kwargs)
    finally:
        if state.hook is not None:
            skip_buffers.reloaded(model)


@functools.cache
def _install() -> None:
    with attempt("torch", ["skip mode"]):
        hidden_from_compiler(_before_forward)  # marks it where torch can; a wrapper could not be inlined
        # Private, since torch 2.3. It sits below both public functions, and so sees their early aliases.
        for name in (
            ["_engine_run_backward"] if hasattr(torch.autograd, "_engine_run_backward") else ["backward", "grad"]
        ):
            wrapt.wrap_function_wrapper(torch.autograd, name, _backward)
        wrapt.wrap_function_wrapper(Module, "load_state_dict", _load_state_dict)
        wrapt.wrap_function_wrapper(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", skip_phase.loading)


def follow_policy() -> None:
    """Watch modules only while `skip` is in force, since any global hook slows every module's call."""
    if scopes.skip_policy() is None:
        if state.hook is not None:
            state.hook.remove()
            state.__init__()  # type: ignore[misc]
            skip_buffers.forget()
            skip_phase.forget()
    elif state.hook is None:
        _install()
        # It warns that the hook will fire for the compiled wrapper too, which is what the hook needs.
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks", UserWarning)
        state.first_node = _next_node() if _next_node else 0
        state.hook = torch.nn.modules.module.register_module_forward_pre_hook(_before_forward)
        skip_ranks.mark()
