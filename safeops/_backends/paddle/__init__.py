"""The Paddle backend. `intercept` wraps the ops of eager mode, and `bindings` ties its kernels to the ops."""

from __future__ import annotations

from safeops._core.policy.policy import Policy


def install() -> None:
    from safeops._backends.paddle import bindings
    from safeops._backends.paddle.intercept import compiler
    from safeops._backends.paddle.training import loader, optimizer, schedule

    bindings.install()
    compiler.install()
    loader.install()
    optimizer.install()
    schedule.install()


def prepare(policy: Policy) -> None:
    from safeops._backends.paddle.training import optimizer, steps

    if policy.stops_steps:
        optimizer.watch_users_classes()
        steps.watch_backward()
    if policy.mode.votes:
        steps.watch()
