"""Say that a framework's compiled code runs with no guard."""

from __future__ import annotations

from safeops._core import catalog
from safeops._core.evidence import console
from safeops._core.runtime.state import state


def say_compiled(framework: str, compiler: str, to_run_eagerly: str) -> None:
    """Once, unless safeops is off here, or a `safe_loss` around the code checks what goes in."""
    scope = state.current()
    if scope is None or not scope.checks or scope.in_loss or scope.policy.disables([catalog.COMPILED]):
        return
    console.notice(
        (framework, catalog.COMPILED),
        f"safeops: the ops in code that {compiler} compiles are not checked. Put safeops.safe_loss on the step or its "
        f"loss to check the labels and inputs, or {to_run_eagerly} to check every op. "
        f"SAFEOPS_DISABLE={catalog.COMPILED} hides this line.",
    )
