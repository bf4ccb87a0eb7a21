"""Put a patch file's checks on a library, when the program imports it. Nothing here imports one."""

from __future__ import annotations

import atexit
import functools
import inspect
import sys
from types import ModuleType
from typing import Any

from safeops import _backends
from safeops._core import catalog
from safeops._core.errors import ConfigError
from safeops._core.evidence import console
from safeops._core.policy.declarations import Target
from safeops._core.policy.patches import ChecksPatch
from safeops._core.policy.policy import Policy
from safeops._core.runtime import decoration
from safeops._core.runtime.state import state
from safeops._decorators import declaring

_watched: set[tuple[Target, tuple[str, ...]]] = set()
_unmatched: set[str] = set()
outcomes: dict[tuple[str, str, str], str | None] = {}
"""By patch, module and path, for each module that was imported: None if its checks are on, else why they are not."""


def watch(policy: Policy) -> None:
    import wrapt  # slow to import, and `off` never needs it

    for patch in reversed(policy.patches):  # of two declarations on one op, the later holds
        if not isinstance(patch, ChecksPatch) or policy.disables([patch.name]):
            continue
        for target in patch.targets:
            if (target, patch.requires) not in _watched:
                _watched.add((target, patch.requires))
                was_imported = target.module in sys.modules
                wrapt.register_post_import_hook(
                    functools.partial(_on_import, patch, target, was_imported), target.module
                )
    if policy.awaited and not _unmatched:
        atexit.register(_say_unmatched)
    _unmatched.update(policy.awaited)


def _say_unmatched() -> None:
    known = catalog.declared_names()
    for name in sorted(_unmatched.difference(known)):
        near = catalog.suggestion(name, (*known, *catalog.OPS))
        console.notice(("disable", name), f"safeops: SAFEOPS_DISABLE names {name!r}, which matched nothing.{near}")


def _on_import(patch: ChecksPatch, target: Target, was_imported: bool, module: ModuleType) -> None:
    """The module may be a part of its framework, which is then still being imported."""
    _backends.when_installed(patch.framework, functools.partial(_attempt, patch, target, was_imported, module))


def _attempt(patch: ChecksPatch, target: Target, was_imported: bool, module: ModuleType) -> None:
    key = (patch.name, target.module, target.path)
    outcomes[key] = patch.unmet
    try:
        if outcomes[key] is None:
            _apply(target, module, was_imported)
    except Exception as error:  # the program's import must not fail
        outcomes[key] = reason = str(error) if isinstance(error, ConfigError) else repr(error)
        # An old release of a framework lacks what a built-in patch names, and then has nothing to guard.
        if not (patch.is_built_in and target.module.partition(".")[0] == patch.framework):
            text = f"safeops: the patch {patch.name} cannot check {target.module}'s {target.path}: {reason}"
            console.notice(key, text)


def _apply(target: Target, module: ModuleType, was_imported: bool) -> None:
    if "::" in target.path:
        declaring.declare(target.declaration, target.path)
        return
    owner: Any = module
    *holders, name = target.path.split(".")
    for holder in holders:
        owner = _attribute(owner, holder)
    found = _attribute(owner, name)
    original = getattr(found, "__func__", found)
    if inspect.isroutine(original):
        earlier = decoration.declared(original)
        is_replaced = earlier is not None and earlier.declaration.patch == target.declaration.patch
        new = declaring.decorate(target.declaration, earlier.function if earlier and is_replaced else original)
        new = type(found)(new) if isinstance(found, (staticmethod, classmethod)) else new
    else:
        new = declaring.declare(target.declaration, found)
    if new is not found:
        setattr(owner, name, new)
        if was_imported and not holders:
            _replace_copies(found, new)


def _attribute(owner: Any, name: str) -> Any:
    """`getattr` could run a lazy module's import."""
    found = inspect.getattr_static(owner, name, None)
    if found is None:
        raise ConfigError(f"it has no {name!r}.{catalog.suggestion(name, vars(owner))}")
    return found


def _replace_copies(old: Any, new: Any) -> None:
    """Follow the `from library import function` of the modules that were imported before safeops was on."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            names.update({name: new for name, value in list(names.items()) if value is old})


state.on_new_policy.append(watch)
