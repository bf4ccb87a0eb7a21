"""Choose how to intercept this torch's ops, by what it offers and never by its version, and install guards so."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import Protocol

import torch

from safeops._backends import attempt, status
from safeops._core import catalog
from safeops._core.errors import ConfigError
from safeops._core.guards import Guard

_ACCELERATORS = ("cuda", "npu", "xpu", "mlu")
_COPIES = frozenset({"aten::copy", "aten::_copy_from", "aten::_to_copy", "aten::to"})
_RETURNS_VIEW = re.compile(r"Tensor\(\w+ -> \*\)|\) -> .*Tensor(\[\])?\(\w+\)")


class Mechanism(Protocol):
    """Making one raises if torch lacks a hook that it needs, and changes nothing."""

    out_of_reach: Mapping[str, str]
    """The ops that it is known not to reach, each with the reason."""

    def guard(self, name: str, guard: Guard) -> bool:
        """Guard every form of an op, such as `gather` or `torchvision::nms`. False if it has none within reach."""


@functools.cache
def chosen() -> Mechanism:
    from safeops._backends.torch import dispatch, keyless

    for kind in (dispatch.Kernels, keyless.KeylessKernels):
        with contextlib.suppress(Exception):
            return kind()
    from safeops._backends.torch import named

    return named.Wrappers()


def install(table: Mapping[str, Guard]) -> None:
    """Guard the ops that each key names, separated by spaces."""
    for names, guard in table.items():
        if guard.op in chosen().out_of_reach:
            status["torch", guard.op] = chosen().out_of_reach[guard.op]
            continue
        with attempt("torch", [guard.op]):
            found = [chosen().guard(name, guard) for name in names.split()]
            if not any(found) and not guard.backward:
                raise LookupError(f"torch {torch.__version__} has no {names}")


def why_not_wait() -> str | None:
    """A program that goes on after bad input may index with it, and only a guarded `t[i]` survives that.

    The CPU refuses such an index by itself, so a process that uses no accelerator can wait all the same.
    """
    if status.get(("torch", "index")) is None:
        return None
    for name in _ACCELERATORS:
        if getattr(vars(torch).get(name), "is_initialized", bool)():
            return f"t[i] cannot be guarded in this torch, so going on with bad input could fault the {name} device"
    return None


def _schemas(name: str) -> list[str]:
    return [str(schema) for schema in torch._C._jit_get_schemas_for_operator(name)]  # private, in every torch so far


def install_by_name(name: str) -> None:
    """Make any torch op, such as `aten::cumsum`, ready for the `cpu` remedy."""
    status.pop(("torch", name), None)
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
            names = {schema.name for schema in torch._C._jit_get_all_schemas()}
            mistake = f"torch has no op {name!r}.{catalog.suggestion(name, names)}"
        else:  # its library may be imported later
            status["torch", name] = "no imported library defines it; import that before enabling safeops"
    if mistake is not None:
        del status["torch", name]
        raise ConfigError(f"fallback: {mistake}")
