"""In `async`, a graph's fault raises when Python next reads a tensor, so that no made-up value is ever seen."""

from __future__ import annotations

import functools
from typing import Any

from safeops._backends.mindspore import internals
from safeops._backends.mindspore.intercept import compiler
from safeops._backends.mindspore.intercept.eager import patch
from safeops._core import catalog
from safeops._core.checks.guards import Launch
from safeops._core.runtime import sync_points
from safeops._core.runtime.installation import attempt
from safeops._core.runtime.state import state

_READS = (
    "asnumpy numpy item tolist get_bytes __array__ __bool__ __int__ __index__ __float__ __repr__ __str__ __format__"
)


def _reading(original: Launch) -> Launch:
    def read(*args: Any, **kwargs: Any) -> Any:
        # A data pipeline's threads, and the Python that a graph falls back to, must not wait for the graph.
        if state.busy and not compiler.is_running() and sync_points.pending():
            sync_points.before_read()
        return original(*args, **kwargs)

    return read


@functools.cache
def install() -> None:
    with attempt("mindspore", [catalog.READS]):
        for owner in internals.tensor_classes():
            for name in _READS.split():
                if getattr(owner, name, None) not in (None, getattr(object, name, None)):
                    patch(owner, name, _reading)
