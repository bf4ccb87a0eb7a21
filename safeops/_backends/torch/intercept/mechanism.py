"""Choose how to intercept this torch's ops, by what it offers and never by its version, and install guards so."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import Protocol

import torch

from safeops._backends.torch import internals
from safeops._core import catalog
from safeops._core.checks.guards import Guard
from safeops._core.errors import ConfigError
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state

_COPIES = frozenset({"aten::copy", "aten::_copy_from", "aten::_to_copy", "aten::to"})
_RETURNS_VIEW = re.compile(r"Tensor\(\w+ -> \*\)|\) -> .*Tensor(\[\])?\(\w+\)")


class Mechanism(Protocol):
    """Making one raises if torch lacks a hook that it needs, and changes nothing."""

    out_of_reach: Mapping[str, str]
    """The ops that it is known not to reach, each with the reason."""

    def guard(self, name: str, guard: Guard) -> bool:
        """Guard every form of an op, such as `gather` or `torchvision::nms`, or one, such as `normal.out`.

        False if it has none within reach.
        """


@functools.cache
def chosen() -> Mechanism:
    from safeops._backends.torch.intercept import dispatcher
    from safeops._backends.torch.intercept.legacy import keyless

    for kind in (dispatcher.Kernels, keyless.KeylessKernels):
        with contextlib.suppress(Exception):
            return kind()
    from safeops._backends.torch.intercept.legacy import named

    return named.Wrappers()


def replaces_kernels() -> bool:
    """Whether a kernel of ours can stand in front of one of torch's on the same key, as a factory's guard must."""
    from safeops._backends.torch.intercept import dispatcher

    return type(chosen()) is dispatcher.Kernels and hasattr(torch.library, "get_kernel")


def install(table: Mapping[str, Guard]) -> None:
    """Guard the ops that each key names, separated by spaces."""
    for names, guard in table.items():
        if guard.op in chosen().out_of_reach:
            state.status["torch", guard.op] = chosen().out_of_reach[guard.op]
            continue
        with attempt("torch", [guard.op]):
            found = [chosen().guard(name, guard) for name in names.split()]
            if not any(found) and not guard.backward:
                raise LookupError(f"torch {torch.__version__} has no {names}")


def _schemas(name: str) -> list[str]:
    return [str(schema) for schema in internals.schemas(name)]


def install_by_name(name: str) -> None:
    """Make any torch op, such as `aten::cumsum`, ready for the `cpu` remedy."""
    state.status.pop(("torch", name), None)
    mistake = None
    with attempt("torch", [name]):
        known = [*_schemas(name), *_schemas(f"{name}_")]
        if name in _COPIES:
            mistake = f"{name} is how tensors reach the host, so it cannot run there."
        elif any(map(_RETURNS_VIEW.search, known)):
            mistake = f"{name} returns a view, which a copy from the host cannot be."
        elif known:
            if not any([chosen().guard(form, Guard(name)) for form in (name, f"{name}_")]):  # noqa: C419 - try both
                raise LookupError(f"it is out of reach in torch {torch.__version__}")
        elif name.startswith("aten::"):
            mistake = f"torch has no op {name!r}.{catalog.suggestion(name, internals.op_names())}"
        else:  # its library may be imported later
            state.status["torch", name] = "no imported library defines it; import that before enabling safeops"
    if mistake is not None:
        del state.status["torch", name]
        raise ConfigError(f"fallback: {mistake}")
