"""Watch each module's calls while `skip` is in force, to save its buffers and to tell training from evaluation."""

from __future__ import annotations

import warnings
from typing import Any, Callable

import torch
from torch.nn import Module

from safeops._backends.torch import internals
from safeops._backends.torch.adapter import BACKEND
from safeops._backends.torch.training.skip import buffers, carried, phase, ranks
from safeops._core.runtime import location

_on_model_call: list[Callable[[], None]] = []


def watch(on_model_call: Callable[[], None]) -> Any:
    """Returns the hook's handle. It should be removed when `skip` ends, since any global hook slows every call."""
    _on_model_call[:] = [on_model_call]
    phase.begin()
    internals.hidden_from_compiler(_before_forward)  # marks it where torch can; a wrapper could not be inlined
    # It warns that the hook will fire for the compiled wrapper too, which is what the hook needs.
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks", UserWarning)
    return torch.nn.modules.module.register_module_forward_pre_hook(_before_forward)


def _before_forward(module: Module, inputs: Any) -> None:
    if internals.is_compiling():
        if internals.buffers_of(module):
            internals.at_compile_time()(_while_compiling)
        return
    # Most calls end here. Each follows a kernel that has emptied the caches, so even one more function shows in a step.
    layer, model = buffers.layers.get(id(module)), phase.models.get(id(module))
    level = buffers.UNSAVED if layer is None else layer.latest.level
    if level != buffers.FINAL or not (model is None or (model.is_part and module.training)):
        _observe(module, inputs, level, is_model=model is not None)


@internals.hidden_from_compiler
def _observe(module: Module, inputs: Any, level: int, *, is_model: bool) -> None:
    gradients = torch.is_grad_enabled()
    if (gradients and level != buffers.FINAL) or is_model:
        if phase.note_call(module, gradients):
            carried.note_inputs(inputs)
        if not BACKEND.in_backward():
            _on_model_call[0]()
    if level != buffers.FINAL and (gradients or module.training) and _is_real():
        ranks.refuse_uneven_inputs(module)
        if gradients or level == buffers.UNSAVED:
            level = buffers.FINAL if phase.step_follows(None) else buffers.PROVISIONAL
            phase.note_parts(module, buffers.save([module], level))
            _save_callers(level)


def before_closure() -> None:
    """Lightning calls `training_step` from an optimizer's closure, so nothing of the step has happened yet."""
    if _is_real():
        _save_callers(buffers.FINAL)


def _save_callers(level: int) -> None:
    """No hook sees a module that is entered through another method, such as `training_step`, so find it on the stack.

    Its parts that have no weights to train are saved with it, since a queue or a running mean may never be called.
    """
    for module in filter(internals.is_built, location.selves(Module)):
        layer = buffers.layers.get(id(module))
        if layer is None or layer.latest.level < level:
            parts = [part for part in module.modules() if internals.buffers_of(part) and not _learns(part)]
            buffers.save_entered([module, *parts], level)
            phase.note_entered(module)


def _learns(module: Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _is_real() -> bool:
    """False under a tracer, and under a mode that would make each copy a fake tensor."""
    if BACKEND.is_tracing():
        return False
    probe = torch.empty(0, device="cpu")
    # torch 2.1 compiles with functional tensors, which have no type of their own.
    return type(probe) is torch.Tensor and not internals.is_functional(probe)


def _while_compiling(context: Any) -> None:
    module = internals.traced_local(context, "module")
    if isinstance(module, Module):
        buffers.save_compiled(module)
