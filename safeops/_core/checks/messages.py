"""Turn a violation into the error that the user reads."""

from __future__ import annotations

import math
from typing import NamedTuple

from safeops._core.checks import hints
from safeops._core.checks.rules import KINDS, Number
from safeops._core.checks.violations import Violation
from safeops._core.errors import BadIndexError, BadInputError, BadValueError
from safeops._core.runtime.location import Location

_COMPILED = "This is compiled code. If the same input passes with TORCH_COMPILE_DISABLE=1, the compiler is at fault."


class Layer(NamedTuple):
    path: str | None  # None for a model's root
    type: str

    def __str__(self) -> str:
        return f"{self.path} ({self.type})" if self.path else self.type


class Site(NamedTuple):
    """The call that broke a rule."""

    op: str
    device: str
    location: Location
    layer: Layer | None = None
    compiled: bool = False


def _number(value: Number) -> str:
    if isinstance(value, int):
        return str(value)
    if math.isnan(value):
        return "NaN"
    short = float(f"{value:.7g}")
    # 1.0000001 must not read "1.0 is outside [0, 1]".
    return repr(value if short.is_integer() else short)


def _headline(op: str, violation: Violation) -> str:
    rule, kind = violation.rule, KINDS[violation.rule.kind]
    value = _number(violation.value)
    place = f"{rule.argument}{list(violation.position) or ''}"
    limits = f"{kind.brackets[0]}{rule.low}, {rule.high}{kind.brackets[1]}"
    text = kind.problem.format(
        value=value, place=place, range=limits, high=rule.high, most=rule.high - 1, text=rule.text
    )
    if "{value}" in kind.problem:
        return f"{op}: {text}"
    if rule.dim is not None:
        text += f" for dim {rule.dim}"
    if rule.ignore:
        text += f" and is not the ignored {' or '.join(map(str, rule.ignore))}"
    nouns = f"{kind.noun}s".replace("indexs", "indices")
    tally = f"{violation.offenders} of {math.prod(violation.shape)} {nouns}"
    if violation.largest is not None and violation.largest > max(violation.value, rule.high):
        tally += f", the largest {_number(violation.largest)}"
    return f"{op}: {kind.noun} {value} at {place} {text} ({tally})"


def describe(site: Site, violation: Violation) -> BadInputError:
    rule, location, layer = violation.rule, site.location, site.layer
    lines = [
        _headline(site.op, violation),
        f"at {location.user}{f', in {layer}' if layer else ''}, on {site.device}",
        f"called from {location.library}" if location.library else "",
        hints.hint(site.op, violation, layer.path if layer else None),
        _COMPILED if site.compiled else "",
    ]
    is_index = KINDS[rule.kind].is_index and not math.isnan(violation.value)
    return (BadIndexError if is_index else BadValueError)(
        "\n  ".join(filter(None, lines)),
        op=site.op,
        argument=rule.argument,
        value=violation.value,
        position=violation.position,
        count=violation.offenders,
        valid=(rule.low, rule.high),
        device=site.device,
        where=str(location.user),
        module=layer.path if layer else None,
    )
