"""Keep graphs with checks apart from those without, in memory and on disk."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mindspore as ms

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.graphs import building
from safeops._backends.mindspore.intercept.eager import patch
from safeops._core import catalog
from safeops._core.checks.guards import Launch
from safeops._core.evidence import console
from safeops._core.runtime import programs

_VARIABLE = "MS_COMPILER_CACHE_ENABLE"
_suffix = ""
_is_bypassed = False


def _uses_disk() -> bool:
    setting = ms.get_context("enable_compile_cache")
    return (os.environ.get(_VARIABLE) if setting is None else setting) in (True, "1")


@contextmanager
def kept_apart(build: building.Build | None) -> Iterator[None]:
    """Around one compilation, and its second try."""
    global _suffix
    outer, policy = _suffix, build and build.policy
    traits = build and policy and (programs.cache_key(policy), policy.mode.name, policy.settings.gradients, build.in_loss)
    _suffix = f".safeops{zlib.crc32(repr(traits).encode())}" if traits else ""
    try:
        if build is not None and not _is_bypassed and _uses_disk():
            _bypass_disk()
        yield
    finally:
        _suffix = outer


def _bypass_disk() -> None:
    """A graph that is loaded is never parsed, so nothing would know of its checks, or put any in.

    It lasts, because the files are numbered in the order in which graphs are compiled.
    """
    global _is_bypassed
    _is_bypassed = True
    internals.stop_caching_graphs()
    console.notice(
        ("mindspore", "cache"),
        "safeops: MindSpore's compilation cache is not used, because a graph from it would have no checks. "
        f"SAFEOPS_DISABLE={catalog.COMPILED} gives up the checks and keeps the cache.",
    )


def _keyed(original: Launch) -> Launch:
    def generate_arguments_key(*args: Any, **kwargs: Any) -> Any:
        key = original(*args, **kwargs)
        return f"{key}{_suffix}" if _suffix else key

    return generate_arguments_key


def install() -> None:
    for executor in internals.graph_executors():
        patch(executor, "generate_arguments_key", _keyed)
