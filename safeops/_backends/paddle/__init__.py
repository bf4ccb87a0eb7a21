"""The Paddle backend. `intercept` wraps the ops of eager mode; each op family's module is a table of guards."""

from __future__ import annotations

from safeops._core.policy import Policy


def install() -> None:
    from safeops._backends.paddle import compiler, detection, indexing, intercept, losses, optim, schedule, subscripts

    intercept.install({**indexing.GUARDS, **losses.GUARDS, **detection.GUARDS})
    compiler.install()
    subscripts.install()
    detection.install()
    optim.install()
    schedule.install()


def prepare(policy: Policy) -> None:
    if policy.mode == "skip":
        from safeops._backends.paddle import step

        step.watch()
