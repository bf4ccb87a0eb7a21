"""Keep graphs with checks apart from those without, in memory and on disk."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.graphs import building
from safeops._backends.mindspore.intercept.eager import patch
from safeops._core import catalog
from safeops._core.checks.guards import Launch
from safeops._core.evidence import console
from safeops._core.runtime import programs

_suffix = ""
_leaves_disk_alone = False


@contextmanager
def kept_apart(build: building.GraphBuild | None) -> Iterator[None]:
    """Around one compilation, and its second try."""
    global _suffix
    outer, _suffix = _suffix, _key(build)
    try:
        with internals.without_disk_cache() if _must_avoid_disk(build) else nullcontext():
            yield
    finally:
        _suffix = outer


def _key(build: building.GraphBuild | None) -> str:
    if build is None:
        return ".safeops"  # a decorator inside it has no effect, so it is neither of the other kinds
    if build.policy is None:
        return ""
    traits = programs.cache_key(build.policy), build.policy.mode.name, build.policy.settings.gradients, build.in_loss
    return f".safeops{zlib.crc32(repr(traits).encode())}"


def _must_avoid_disk(build: building.GraphBuild | None) -> bool:
    """A graph that is loaded is never parsed, so nothing would put checks in, or know of those that it has.

    Once true it stays so, because the files are numbered in the order in which the graphs are compiled.
    """
    global _leaves_disk_alone
    if not internals.caches_graphs():
        return False
    if build is not None and not _leaves_disk_alone:
        _leaves_disk_alone = True
        console.notice(
            ("mindspore", "cache"),
            "safeops: MindSpore's compilation cache is not used, because a graph from it would have no checks. "
            f"SAFEOPS_DISABLE={catalog.COMPILED} gives up the checks and keeps the cache.",
        )
    return _leaves_disk_alone


def _keyed(original: Launch) -> Launch:
    def generate_arguments_key(*args: Any, **kwargs: Any) -> Any:
        key = original(*args, **kwargs)
        return f"{key}{_suffix}" if _suffix else key

    return generate_arguments_key


def install() -> None:
    for executor in internals.graph_executors():
        patch(executor, "generate_arguments_key", _keyed)
