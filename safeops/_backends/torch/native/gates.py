"""Put the library's gate in front of each Python kernel that checks."""

from __future__ import annotations

from pathlib import Path

from safeops._backends.torch.adapter import STRICTER_GRADIENT
from safeops._backends.torch.intercept import dispatcher, mechanism
from safeops._backends.torch.native import routes
from safeops._backends.torch.native.keeper import KEEPER
from safeops._backends.torch.native.library import GateLibrary, NativeError


def load(path: Path) -> None:
    library = GateLibrary(path)
    library.link(routes.LINKS, STRICTER_GRADIENT.encode())
    KEEPER.library, KEEPER.failure = library, None


def cover() -> None:
    """Those that have none yet: torchvision's kernels come later than torch's."""
    kernels = mechanism.chosen()
    assert KEEPER.library is not None and isinstance(kernels, dispatcher.Kernels)
    while kernels.ungated:
        op, key, guard = kernels.ungated.pop()
        name, _, overload = op.name().partition(".")
        checking = None if guard.checks is None else guard
        problem = KEEPER.library.add_gate(name.encode(), overload.encode(), key.encode(), checking)
        if problem is not None:
            raise NativeError(f"torch refused the gate of {name} ({problem.splitlines()[0]!r})")
