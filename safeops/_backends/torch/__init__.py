"""The PyTorch backend. `mechanism` intercepts calls; each op family's module is a table of guards."""

from __future__ import annotations

from safeops._backends import status
from safeops._core.policy import Policy


def install() -> None:
    from safeops._backends.torch import embedding, indexing, losses, mechanism, optim, schedule

    for table in (indexing.GUARDS, embedding.GUARDS, losses.GUARDS):
        mechanism.install(table)
    status.update({("torch", op): None for op in indexing.ON_DEMAND})
    optim.install()
    schedule.install()


def prepare(policy: Policy) -> None:
    from safeops._backends.torch import indexing, mechanism

    if policy.mode == "debug":
        mechanism.install(indexing.ON_DEMAND)
    for name in sorted(policy.remedied_ops("torch")):
        base = name.removeprefix("aten::")
        if base in indexing.ON_DEMAND:
            mechanism.install({base: indexing.ON_DEMAND[base]})
        elif "::" in name:
            mechanism.install_by_name(name)
