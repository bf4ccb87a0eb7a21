"""The MindSpore backend.

Eager calls go through `intercept.eager`, and `bindings` ties their kernels to the ops. Compiled code runs no Python,
so `intercept.compiler` has `graphs` put the same guards into the code that MindSpore parses, and watches each run.
"""

from __future__ import annotations

from safeops._core.policy.policy import Policy


def install() -> None:
    from safeops._backends.mindspore import bindings
    from safeops._backends.mindspore.intercept import compiler, declared, decorators
    from safeops._backends.mindspore.training import optimizer, schedule, tables

    for part in (bindings, compiler, decorators, declared, tables, schedule, optimizer):
        part.install()


def prepare(policy: Policy) -> None:
    from safeops._backends.mindspore.intercept import reads
    from safeops._backends.mindspore.training import optimizer

    if policy.mode.at_reads:
        reads.install()
    if policy.mode.votes:
        optimizer.prepare_to_skip()
