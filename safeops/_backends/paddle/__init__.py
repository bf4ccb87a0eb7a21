"""The Paddle backend. `intercept` wraps the ops of eager mode, and each module in `ops` is a table of guards."""

from __future__ import annotations

from safeops._core.policy.policy import Policy


def install() -> None:
    from safeops._backends.paddle.intercept import compiler, eager
    from safeops._backends.paddle.ops import composites, detection, indexing, losses, parts, subscripts
    from safeops._backends.paddle.training import loader, optimizer, schedule

    eager.install({**indexing.GUARDS, **losses.GUARDS, **detection.GUARDS})
    eager.install(parts.GUARDS, legacy=False)
    eager.install_functions({**composites.FUNCTIONS, **parts.FUNCTIONS})
    compiler.install()
    subscripts.install()
    detection.install()
    loader.install()
    optimizer.install()
    schedule.install()


def prepare(policy: Policy) -> None:
    from safeops._backends.paddle.training import optimizer, steps

    if policy.mode.waits:
        optimizer.watch_users_classes()
        steps.watch_backward()
    if policy.mode.votes:
        steps.watch()
