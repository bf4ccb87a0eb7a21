"""Watch the calls of one family of torch's layers. A global hook would slow the calls of every module."""

from __future__ import annotations

from typing import Any, Callable

from torch.nn import Module

from safeops._backends.torch import internals
from safeops._core.runtime.state import state


def watch(
    family: type[Module],
    before: Callable[[Module, Any], object],
    after: Callable[[Any], object] = lambda result: None,
) -> None:
    """In eager code, while a fault may wait: `before` gets the layer and its arguments, and `after` its result."""

    def call(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        onward = getattr(super(family, self), internals.CALL_METHOD)
        if internals.is_compiling() or not state.waits:
            return onward(*args, **kwargs)
        before(self, (args, kwargs))
        result = onward(*args, **kwargs)
        after(result)
        return result

    setattr(family, internals.CALL_METHOD, call)
