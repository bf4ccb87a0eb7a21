"""Save the buffers that compiled code may change, just before it runs. No hook on a layer fires in there.

A graph serves every model of its kind, so the buffers are found anew at each call.
"""

from __future__ import annotations

import functools
import sys
from types import CodeType, FrameType
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from safeops._backends.torch import internals
from safeops._backends.torch.intercept import hooking
from safeops._backends.torch.training import statistics
from safeops._backends.torch.training.skip import buffers
from safeops._backends.torch.training.steps import STEPS
from safeops._core.runtime.forgiveness import forgiven
from safeops._core.runtime.state import state


class _Inputs(NamedTuple):
    """What matters among the inputs of one graph."""

    statistics: list[int]  # the positions of the buffers of norm layers in training mode
    models: list[CodeType]  # expressions for the models that have buffers, in the variables of `function`
    function: CodeType  # that the graph was traced from


@forgiven("compiled buffers")
def _survey(output: Any) -> _Inputs | None:
    function, variables = internals.traced_function(output)
    value_of = functools.cache(lambda expression: internals.evaluate(expression, *variables))
    norms, models = [], {}
    for position, (model, owner) in internals.modules_of_inputs(output).items():
        models[model] = value_of(model)
        if owner is not None and isinstance(value_of(owner), internals.NORM_LAYER) and value_of(owner).training:
            norms.append(position)
    wanted = [compile(name, "<model>", "eval") for name, model in models.items() if _has_buffers(model)]
    return _Inputs(norms, wanted, function) if norms or wanted else None


def _has_buffers(model: object) -> bool:
    modules, seen = [model], {id(model)}  # `model.modules()` would hash the user's layers
    for module in modules:
        if isinstance(module, Module):
            if internals.buffers_of(module):
                return True
            children = {id(child): child for _, child in internals.children_of(module).items()}
            modules += [child for key, child in children.items() if key not in seen]
            seen.update(children)
    return False


def _compile(original: Callable[..., Any], output: Any, /, *args: Any, **kwargs: Any) -> Any:
    inputs = None if output.export else _survey(output)
    compiled = original(output, *args, **kwargs)
    if inputs is None:
        return compiled

    def run(*values: Any) -> Any:
        if not state.waits:
            return compiled(*values)
        if STEPS.skipping:
            _save_models(inputs)
        norms: list[Tensor] = [values[position] for position in inputs.statistics]
        if not (norms and statistics.may_need_undoing()):
            return compiled(*values)
        with statistics.undone_after_a_fault(norms):
            return compiled(*values)

    return run


@forgiven("compiled buffers")
def _save_models(inputs: _Inputs) -> None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is_compiled_form(frame.f_code, inputs.function):
        frame = frame.f_back
    if frame is not None:
        models = [internals.evaluate(model, frame.f_locals, frame.f_globals) for model in inputs.models]
        buffers.save([model for model in models if model.training or torch.is_grad_enabled()], buffers.PROVISIONAL)


def _is_compiled_form(code: CodeType, function: CodeType) -> bool:
    return (code.co_name, code.co_filename) == (function.co_name, function.co_filename)


def install() -> None:
    hooking.wrap_on_import(internals.BACKEND_CALLER, _compile)
