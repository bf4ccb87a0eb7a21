"""The PyTorch backend. `intercept` brings calls to the core, and `bindings` ties its kernels to the ops."""

from __future__ import annotations

from safeops._core import catalog
from safeops._core.policy.policy import Policy
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state


def install() -> None:
    from safeops._backends.torch import bindings, tracing
    from safeops._backends.torch.intercept import compiler, declared, declared_graphs, decorators, graphs
    from safeops._backends.torch.training import hooks, schedule

    bindings.install()
    declared.install()
    declared_graphs.install()
    hooks.install()
    schedule.install()
    with attempt("torch", [catalog.COMPILED]):
        compiler.install()
        state.tracers.append(decorators.TRACER)
        graphs.install()
    tracing.install()


def prepare(policy: Policy) -> None:
    from safeops._backends.torch import tracing
    from safeops._backends.torch.bindings import indexing
    from safeops._backends.torch.intercept import mechanism, reads
    from safeops._backends.torch.native import activation
    from safeops._backends.torch.training import hooks

    hooks.prepare(policy)
    tracing.prepare(policy)
    if policy.mode.at_reads:
        reads.install()
    if policy.mode.watches:
        mechanism.install(indexing.ON_DEMAND)
    for name in sorted(policy.remedied_ops("torch")):
        base = name.removeprefix("aten::")
        if base in indexing.ON_DEMAND:
            mechanism.install({base: indexing.ON_DEMAND[base]})
        elif "::" in name:
            mechanism.install_by_name(name)
    activation.prepare(policy.settings.native)
