"""Put into words what tracing knows of a refused NaN or infinity."""

from __future__ import annotations

import math

from safeops._causes.nan.lineage import BORN, PLACED, Reading, Suspect, Taint
from safeops._core.errors import BadValueError, add_line
from safeops._core.evidence.origins import Origin
from safeops._core.terminal import inert

_MOST_OPERANDS = 5


def _number(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:.5g}"


def _range(reading: Reading) -> str:
    low, high = map(_number, reading.extremes)
    return low if low == high else f"[{low}, {high}]"


def _cause(suspect: Suspect) -> str:
    operation, result = suspect.operation, suspect.result
    traits, example = operation.traits, operation.example
    if example and example[0]:
        operands = list(map(_number, example[2:]))
        overflowed = math.isinf(example[1]) and 0 not in example[2:] and traits.name in ("exp", "exp2", "pow", "div")
    else:
        constants = [value for value in operation.constants if not (operation.inputs and value in (0, 1))]
        operands = [*map(_range, operation.inputs), *map(_number, constants)]
        is_finite = all(each.is_finite for each in operation.inputs) and all(map(math.isfinite, constants))
        overflowed = traits.overflows and bool(operation.inputs) and (is_finite or not result.has_nan)
    operands[_MOST_OPERANDS:] = ["more"] if operands[_MOST_OPERANDS:] else []
    listed = " and ".join(filter(None, [", ".join(operands[:-1]), *operands[-1:]]))
    text = f"{traits.name} of {listed or 'no floating-point values'}"
    if traits.takes_mask and suspect.source and not any(math.inf in each.infinities for each in operation.inputs):
        text += ", as when a whole row is masked"
    return f"overflow in {result.dtype}, in {text}" if overflowed else text


def _place(suspect: Suspect) -> str:
    operation = suspect.operation
    location, layer = operation.place.location, operation.place.find_layer()
    text = f"at {location.user}{f', in {layer}' if layer else ''}{f' ({location.library})' if location.library else ''}"
    if operation.gradient_of is None:
        return inert(text)
    if operation.backward_at is None:
        return inert(f"in the gradient of {operation.gradient_of}, in the backward pass {text}")
    line = operation.backward_at.user  # a device's autograd thread has none
    run = f"in the backward pass at {line}" if line.number else "in the backward pass"
    return inert(f"{run}, in the gradient of {operation.gradient_of}, whose forward call is {text}")


def _given(noun: str, suspect: Suspect) -> str:
    name = suspect.operation.traits.name
    if suspect.kind == PLACED:
        return f"The {noun} was given to {name} as a constant, {_place(suspect)}."
    return f"The {noun} was already there when {name} read it, {_place(suspect)}."


def is_born(suspect: Suspect) -> bool:
    return suspect.kind == BORN


def _origin(suspect: Suspect) -> Origin:
    operation = suspect.operation
    layer, where = operation.place.find_layer(), str(operation.place.location.user)
    backward = operation.gradient_of is not None
    return Origin(
        operation.gradient_of or operation.traits.name, where, layer and layer.path, backward, _cause(suspect)
    )


def tell(error: BadValueError, value: float, taint: Taint) -> None:
    noun = "NaN" if math.isnan(value) else "infinity"
    suspects = taint.nan if math.isnan(value) else taint.inf or taint.nan
    suspects = tuple(each for each in suspects if each.kind != PLACED) or suspects
    if not suspects:
        add_line(error, f"No traced op made this {noun}.")
    elif not suspects[0].sure:
        add_line(error, "Tracing cannot tell which of these is still there, and which was dropped on the way:")
        for each in suspects:
            add_line(error, f"- {_cause(each)}, {_place(each)}" if each.kind == BORN else f"- {_given(noun, each)}")
    elif suspects[0].kind != BORN:
        add_line(error, _given(noun, suspects[0]))
    else:
        first = suspects[0]
        error.origin = _origin(first)
        began = "began as an infinity" if noun == "NaN" and not first.result.has_nan else "was born"
        add_line(error, f"The {noun} {began} {_place(first)}: {error.origin.cause}.")
        if first.source is not None and first.source.kind != BORN:
            add_line(error, _given("infinity", first.source))
