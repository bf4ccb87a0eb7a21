"""Drawing at random. The samples leave chance no part."""

from __future__ import annotations

import functools
from typing import Any

from safeops._core.catalog import describe
from safeops._core.checks import hints, rules
from safeops._core.checks.declarations import Check
from safeops._core.checks.descriptions import Results
from safeops._core.checks.rules import Bound
from safeops._core.checks.tensors import Tensors
from safeops._core.checks.violations import Violation
from safeops._ops.samples import CLASSES, Bad, OpSample, SampleDraw, np


def _weights(tensors: Tensors, argument: str, weights: Any) -> list[Bound]:
    if not tensors.is_floating(weights) or not weights.shape or tensors.is_empty(weights):
        return []
    return rules.derived_from(weights, rules.weights(tensors.operand(weights), argument))


def _not_a_chance(violation: Violation) -> str:
    if hints.is_nearly_a_probability(violation.value):
        return "This looks like rounding in an earlier step. Clamp it to [0, 1]."
    return "These look like logits or percentages. Apply sigmoid first, or divide by 100."


def _one_category(draw: SampleDraw) -> OpSample:
    weights = 2 * np.eye(CLASSES)[draw.picks(CLASSES) if draw.count else [1]]
    return OpSample((weights,), lambda given: given.argmax(1)[:, None], Bad(0, -1.0), differentiable=(), constants=(1,))


def _certain(highest: int, draw: SampleDraw) -> OpSample:
    """Chances of 0 or 1, or rates of 0."""
    given = draw.random.randint(highest + 1, size=(draw.count, 3)) * 1.0
    return OpSample((given,), lambda given: given, Bad(0, -1.0), differentiable=())


def _no_spread(draw: SampleDraw) -> OpSample:
    means = draw.values(draw.count, 3)
    return OpSample((means, np.zeros_like(means)), lambda means, _: means, Bad(1, -1.0), (0, 1), ())


describe("multinomial", _weights, results=Results.CATEGORIES, samples={"one category": _one_category})
describe(
    "bernoulli",
    Check("probability", "chances"),
    hint=_not_a_chance,
    results=Results.OPEN,
    samples={"zeros and ones": functools.partial(_certain, 1)},
)
describe(
    "poisson",
    Check("magnitude", "rates"),
    hint="A rate cannot be negative. If this is a logarithm, apply exp first.",
    results=Results.OPEN,
    samples={"zeros": functools.partial(_certain, 0)},
)
describe(
    "normal",
    Check("magnitude", "std"),
    hint="A standard deviation cannot be negative. If this is its logarithm, apply exp or softplus first.",
    results=Results.OPEN,
    samples={"no spread": _no_spread},
)
