"""Say whether a model's weights were already not finite. This needs no tracing, and runs only after a refusal."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Module

from safeops._backends.torch import internals
from safeops._backends.torch.tracing import readings
from safeops._backends.torch.training import passes
from safeops._core.errors import add_line
from safeops._core.evidence.causes import Refusal
from safeops._core.runtime import location
from safeops._core.runtime.state import state
from safeops._core.terminal import inert


def _variables() -> Iterator[Any]:
    """Those of each call on the stack, the attributes of its `self`, and the globals of the user's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        variables = dict(frame.f_locals)
        yield from variables.values()
        if "self" in variables and type(variables["self"]).__dictoffset__:
            yield from list(vars(variables["self"]).values())
        if location.is_users(frame.f_code.co_filename):
            yield from list(frame.f_globals.values())
        frame = frame.f_back


def _roots(candidates: Any) -> list[Module]:
    """The models with weights among some objects, less those that are part of another."""
    found = {id(each): each for each in candidates if issubclass(type(each), Module) and internals.is_built(each)}
    inner = {id(layer) for model in found.values() for layer in model.modules() if layer is not model}
    return [model for key, model in found.items() if key not in inner and any(True for _ in model.parameters())]


def in_sight() -> list[Module]:
    return _roots(_variables())


def _models(values: Any) -> list[Module]:
    """Those that the values are computed from, or else those that are running, or else all that are in sight."""
    seen = in_sight()
    leaves = passes.leaves([passes.Pass(values, {})]) if isinstance(values, Tensor) else {}
    fed = [model for model in seen if any(id(weight) in leaves for weight in model.parameters())]
    return fed or _roots(location.selves()) or seen


def _weights(model: Module) -> Iterator[tuple[str, Tensor, bool]]:
    """Each with whether it is a buffer. In training, the refused batch itself may have spoilt the buffers."""
    yield from ((name, weight, False) for name, weight in model.named_parameters())
    for path, layer in model.named_modules():
        for name, buffer in () if layer.training else internals.buffers_of(layer).items():
            if buffer is not None:
                yield f"{path}.{name}".lstrip("."), buffer, True


def explain(refusal: Refusal) -> None:
    if refusal.values is not None and not isinstance(refusal.values, Tensor):
        return
    models = _models(refusal.values)
    weights = [(model, *each) for model in models for each in _weights(model) if each[1].is_floating_point()]
    with internals.unobserved():
        readable = [each for each in weights if readings.is_readable(each[2])]
        extremes = [[weight.detach().min(), weight.detach().max()] for _, _, weight, _ in readable]
        readings.fetch(extremes)
    bad = [
        (model, name, "NaN" if math.isnan(low) else "an infinity")
        for (model, name, _, is_buffer), (low, high) in zip(readable, extremes)
        if math.isnan(low) or not (is_buffer or (math.isfinite(low) and math.isfinite(high)))  # a mask is a buffer
    ]
    if bad:
        model, name, value = bad[0]
        others = f", and {len(bad) - 1} more {'is' if len(bad) == 2 else 'are'} not finite" if bad[1:] else ""
        add_line(refusal.error, inert(f"The weight {name!r} of {type(model).__name__} already holds {value}{others}."))
    elif readable and len(readable) == len(weights):  # a sharded model has only some of them here
        names = " and ".join(dict.fromkeys(type(model).__name__ for model in models))
        is_traced = any(settings.trace == "nan" for settings in state.settings_in_force())
        advice = "" if is_traced else " SAFEOPS_TRACE=nan finds the op where the value was born."
        add_line(refusal.error, inert(f"The weights of {names} are finite.{advice}"))
