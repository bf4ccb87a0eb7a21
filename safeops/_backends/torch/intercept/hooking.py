"""What the hooks on torch's compiler share. They wait for its modules, which take seconds to import."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, Callable

import wrapt

from safeops._backends.torch.native.records import RECORDS
from safeops._core import catalog, patching
from safeops._core.evidence import console
from safeops._core.runtime import scopes
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state


def on_import(module: str, patch: Callable[[Any], None]) -> None:
    """Call `patch` with this module once it has been imported, which may be now."""

    def hook(imported: Any) -> None:
        with attempt("torch", [catalog.COMPILED]):
            patch(imported)

    wrapt.register_post_import_hook(hook, module)


def wrap_on_import(place: str, wrapper: Callable[..., Any]) -> None:
    """Wrap `module:function` or `module:Class.method`, if this release of torch has it."""
    module, _, path = place.partition(":")
    *owners, name = path.split(".")

    def patch(imported: Any) -> None:
        owner = functools.reduce(lambda outer, inner: getattr(outer, inner, None), owners, imported)
        if hasattr(owner, name):
            patching.wrap(owner, name, wrapper)

    on_import(module, patch)


def say_unguarded(what: str, advice: str = "Debug it with TORCH_COMPILE_DISABLE=1") -> None:
    scope = state.current()
    if scope is not None and not scope.policy.disables([catalog.COMPILED]):
        text = f"safeops: {what}. {advice}, or set SAFEOPS_DISABLE=compiled to silence this."
        console.notice(("compiled", what), text)


def expect_devices(types: Iterable[str]) -> None:
    """Compiled code will run on these. On a GPU that has the native checks, its faults wait in every mode."""
    if RECORDS.library and any(kind in RECORDS.vendors for kind in types):
        scopes.expect_late_faults()
