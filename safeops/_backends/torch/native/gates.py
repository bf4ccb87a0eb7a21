"""Put the library's gate in front of each Python kernel that checks."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from safeops._backends.torch.adapter import STRICTER_GRADIENT
from safeops._backends.torch.intercept import checked, dispatcher, mechanism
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
    assert isinstance(kernels, dispatcher.Kernels)
    while kernels.ungated:
        op, key, guard = kernels.ungated.pop()
        _add(op, key, None if guard.checks is None else guard)
    while checked.ungated:
        _add(checked.ungated.pop(), "BackendSelect", checked.plain_guards)


def _add(op: Any, key: str, guard: object) -> None:
    assert KEEPER.library is not None
    name, _, overload = op.name().partition(".")
    problem = KEEPER.library.add_gate(name.encode(), overload.encode(), key.encode(), guard)
    if problem is not None:
        raise NativeError(f"torch refused the gate of {name} ({problem.splitlines()[0]!r})")
