"""A guard says how to check and remedy one kernel. `bindings.bind` makes one from an op's description."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

from safeops._core.catalog import COMPILED, names_of
from safeops._core.checks.points import Point
from safeops._core.checks.ranges import DeviceRange, Rules
from safeops._core.checks.rules import Bound
from safeops._core.checks.tensors import Tensors

Launch = Callable[..., Any]
Cancel = Callable[..., tuple[Launch, tuple[Any, ...], dict[str, Any]]]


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


class Trial(NamedTuple):
    """Known answers for the kernels that a rewrite would run for one call."""

    subject: str  # such as "on npu:0, adding torch.float16"; calls with the same subject share a verdict
    run: Callable[[], str | None]  # gives the first mistake, in words


@dataclass(frozen=True, eq=False)
class Guard:
    """Each callable here takes the op's own arguments."""

    op: str
    checks: Rules | None = None
    """If they are `Checks`, the native gate applies them without Python."""
    ranges: tuple[DeviceRange, ...] = ()
    """The devices on which `checks` differ. A call's plan applies them."""
    cpu_checks: bool = False
    """The CPU kernel refuses all that `checks` would, before it writes. So there they run only after it has failed."""
    writes: bool = False
    """The op changes its first tensor argument in place."""
    cancel: Cancel | None = None
    """For a write whose indices were replaced: a call that does the same if they were valid, and else nothing.

    It takes each index paired with its replacement, then the launch, the arguments and the keywords. It returns the
    last three anew. Without it, the host waits for the check of an in-place write, and leaves a bad one out.
    """
    backward: bool = False
    """Only autograd calls it, with input that the forward op was checked for."""
    stricter: Callable[..., Any] | None = None
    """For a gradient that faults on input which its forward op accepts, and so is checked whenever it runs.

    It gives the location of the forward call, or None.
    """
    narrow: Callable[..., Sequence[Bound]] | None = None
    """From the bounds that `checks` give, and then the op's arguments, to those on the values that the kernel reads."""
    only_in_loss: bool = False
    """The check applies inside `safe_loss` alone."""
    adapt: Adaptation | None = None
    rewrite: Launch | None = None
    """The `rewrite` remedy. It returns NotImplemented for a malformed call, which the framework then refuses."""
    trial: Callable[..., Trial] | None = None
    """What the rewrite must pass before its first use."""
    may_use_ai_cpu: Callable[..., bool] | None = None
    """False for a call that an Ascend is known to run on its AI Core, which a patch may then leave alone."""
    host: Launch | None = None
    """Our own host kernel, which the `cpu` remedy prefers to the framework's."""
    kernel: str | None = None
    """The framework's own name for the op, if settings may use it."""
    point: Point | None = None
    """Set if this is a check that was put into a compiled graph, and not an op of the user's."""

    @property
    def names(self) -> tuple[str, ...]:
        return (*names_of(self.op), *filter(None, [self.kernel, self.point and COMPILED]))

    def bounds(self, tensors: Tensors, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Bound]:
        if self.checks is None:
            return ()
        bounds = self.checks(*args, **kwargs) if callable(self.checks) else self.checks.bounds(tensors, args, kwargs)
        return self.narrow(bounds, *args, **kwargs) if self.narrow else bounds
