"""The MindSpore backend.

Eager calls go through `intercept`, and each op family's module is a table of guards. Compiled code runs no Python,
so `compiler` hands MindSpore's parser checking versions of the functions that matter, and watches each graph run.
"""

from __future__ import annotations

from safeops._core.policy import Policy


def install() -> None:
    from safeops._backends.mindspore import (
        compiler,
        decorators,
        indexing,
        layers,
        nms,
        optim,
        schedule,
        subscripts,
        tables,
    )

    for family in (indexing, subscripts, layers, nms, compiler, decorators, tables, schedule, optim):
        family.install()


def prepare(policy: Policy) -> None:
    from safeops._backends.mindspore import optim

    if policy.mode == "skip":
        optim.prepare_to_skip()
