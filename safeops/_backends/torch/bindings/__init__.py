"""Which of torch's kernels is which op. Each key of a table lists kernels, or single overloads, between spaces."""

from __future__ import annotations

from safeops._backends.torch.bindings import assertions, embedding, indexing, losses, sampling, segments, sparse, vision
from safeops._backends.torch.intercept import mechanism
from safeops._core.runtime.state import state

_FAMILIES = (indexing, embedding, losses, sampling, segments, assertions)
GUARDS = {names: guard for family in _FAMILIES for names, guard in family.GUARDS.items()}
_TABLES = (GUARDS, indexing.ON_DEMAND, sparse.GUARDS, vision.GUARDS, vision.FUNCTIONS)
OPS = {guard.op for table in _TABLES for guard in table.values()}


def install() -> None:
    """`vision` is installed when torchvision is imported."""
    mechanism.install(GUARDS)
    sparse.install()
    state.status.update({("torch", op): None for op in indexing.ON_DEMAND})
