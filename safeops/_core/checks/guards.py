"""A guard: one row of a backend's table, saying how to check and remedy one op."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

from safeops._core.catalog import names_of
from safeops._core.checks.declarations import Checks, Tensors
from safeops._core.checks.rules import Bound

Launch = Callable[..., Any]


class Adapted(NamedTuple):
    """Valid input that the kernel would reject or get wrong, in a form that it handles."""

    args: tuple[Any, ...]
    kind: str  # of the event
    what: str  # what was done, for the warning
    on_host: bool = False  # every tensor is now on the host


class Sign(enum.IntEnum):
    """What a call must show for an adaptation to apply, in terms that the native gate can test."""

    MIXED_DEVICES = 1  # the first tensor is on the host, and another is not
    STRIDED_INT32 = 2
    HALF_PRECISION = 3


class Adaptation(NamedTuple):
    sign: Sign
    apply: Callable[..., Adapted | None]


@dataclass(frozen=True, eq=False)
class Guard:
    """Each callable here takes the op's own arguments."""

    op: str
    checks: Checks | Callable[..., Sequence[Bound]] | None = None
    """A function is for the few rules that do not fit a declaration."""
    cpu_checks: bool = False
    """The CPU kernel refuses all that `checks` would, before it writes: run it, and explain a failure."""
    writes: bool = False
    """The op changes its first argument in place."""
    backward: bool = False
    """Only autograd calls it, with input that the forward op was checked for."""
    only_in_loss: bool = False
    """The check applies inside `safe_loss` alone."""
    adapt: Adaptation | None = None
    rewrite: Launch | None = None
    """The `rewrite` remedy. It returns NotImplemented for a malformed call, which the framework then refuses."""
    host: Launch | None = None
    """Our own host kernel, which the `cpu` remedy prefers to the framework's."""
    kernel: str | None = None
    """The framework's own name for the op, if settings may use it."""

    @property
    def names(self) -> tuple[str, ...]:
        return (*names_of(self.op), *filter(None, [self.kernel]))

    def bounds(self, tensors: Tensors, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Bound]:
        if isinstance(self.checks, Checks):
            return self.checks.bounds(tensors, args, kwargs)
        return self.checks(*args, **kwargs) if self.checks else ()
