"""A guard: one row of a backend's table, saying how to check and remedy one op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

from safeops._core.policy import names_of
from safeops._core.rules import Bound

Launch = Callable[..., Any]


class Adapted(NamedTuple):
    """Valid input that the kernel would reject or get wrong, in a form that it handles."""

    args: tuple[Any, ...]
    kind: str  # of the event
    what: str  # what was done, for the warning
    on_host: bool = False  # every tensor is now on the host


@dataclass(frozen=True, eq=False)
class Guard:
    """Each callable here takes the op's own arguments."""

    op: str
    bounds: Callable[..., Sequence[Bound]] | None = None
    cpu_checks: bool = False
    """The CPU kernel refuses all that `bounds` would, before it writes: run it, and explain a failure."""
    writes: bool = False
    """The op changes its first argument in place."""
    backward: bool = False
    """Only autograd calls it, with input that the forward op was checked for."""
    only_in_loss: bool = False
    """The check applies inside `safe_loss` alone."""
    adapt: Callable[..., Adapted | None] | None = None
    rewrite: Launch | None = None
    """The `rewrite` remedy. It returns NotImplemented for a malformed call, which the framework then refuses."""
    host: Launch | None = None
    """Our own host kernel, which the `cpu` remedy prefers to the framework's."""
    kernel: str | None = None
    """The framework's own name for the op, if settings may use it."""

    @property
    def names(self) -> tuple[str, ...]:
        return (*names_of(self.op), *filter(None, [self.kernel]))
