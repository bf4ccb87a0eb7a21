"""The Paddle backend. `bindings` ties kernels to ops, `intercept` guards eager mode, and `static` guards programs."""

from __future__ import annotations

from safeops._core.policy.policy import Policy


def install() -> None:
    from safeops._backends.paddle import bindings, static
    from safeops._backends.paddle.intercept import compiler
    from safeops._backends.paddle.training import loader, optimizer, schedule

    bindings.install()
    compiler.install()
    static.install()
    loader.install()
    optimizer.install()
    schedule.install()


def prepare(policy: Policy) -> None:
    from safeops._backends.paddle.intercept import reads
    from safeops._backends.paddle.training import optimizer, steps

    if policy.mode.at_reads:
        reads.install()
    if policy.stops_steps:
        optimizer.watch_users_classes()
        steps.watch_backward()
    if policy.mode.votes:
        steps.watch()
