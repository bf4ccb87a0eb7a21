"""An op as all frameworks share it. `safeops._ops` describes the built-in ones, and `bindings` ties kernels to them."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple, Union

from safeops._core.checks.declarations import Check
from safeops._core.checks.rules import Bound
from safeops._core.checks.violations import Violation

RoleCheck = Union[Check, Callable[..., list[Bound]]]
"""A `Check` whose names are roles, or a function `(tensors, argument, checked_role, other_role, ...)` to bounds.

`tensors` is the framework's `Tensors`, and `argument` its name for the checked role. A role with a default is optional.
"""


class Results(enum.Enum):
    """What an op returns, which decides how far two sound kernels may differ."""

    COPIES = "values of its input"
    OVERWRITES = "its input with places overwritten, where any one of several writes to a place may win"
    SUMS = "sums with a term for each time that a place is addressed"
    BAG_SUMS = "sums with up to a term for each index"
    PATH_SUMS = "sums with a term for each time step"
    LOSSES = "a formula of each row"
    PIXELS = "samples of an image, where a coordinate in half precision may round to another pixel"
    KEPT_BOXES = "the boxes that NMS keeps, which is open at ties"
    CATEGORIES = "random draws among the columns of its input"
    OPEN = "random values, or values of which the order or a part is unspecified"


class Description(NamedTuple):
    name: str
    checks: tuple[RoleCheck, ...] = ()
    """A kernel gets each check whose roles it has. Of two `Check`s on one role, it gets the first that it can."""
    hint: str | Callable[[Violation], str | None] | None = None
    """The likely cause of a bad value other than NaN. Without one, `hints` goes by the kind of rule."""
    results: Results = Results.SUMS
    outputs: int = 1
    """How many of the results are compared. The rest are notes for the gradient, in each device's own format."""
    family: str | None = None
    """Another op, whose name in a setting or a patch file covers this one too."""
    aliases: tuple[str, ...] = ()
    """For an op that a user declared: the names, in lower case, by which a setting reaches it."""
    only_in_loss: bool = False
    """Its checks apply inside `safe_loss` alone."""
    samples: Mapping[str, Callable[[Any], Any]] = {}
    """By name, functions from a `SampleDraw` to an `OpSample`. The first is the default."""

    @property
    def is_repeatable(self) -> bool:
        return self.results not in (Results.CATEGORIES, Results.OPEN)
