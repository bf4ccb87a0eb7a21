"""Each optimizer step is a checkpoint, so no weight is updated from a batch with a deferred fault."""

from __future__ import annotations

from typing import Any, Callable

import torch

from safeops._backends import attempt
from safeops._backends.torch.adapter import BACKEND
from safeops._core import scopes
from safeops._core.errors import SafeOpsError


def _checkpoint(optimizer: torch.optim.Optimizer) -> None:
    try:
        scopes.check()
    except SafeOpsError:
        optimizer.zero_grad(set_to_none=True)  # a loop that catches this must not apply them later
        raise


def _before_step(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if BACKEND.is_tracing():
        return None
    _checkpoint(optimizer)
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or scopes.current() is None:
        return None

    def checked() -> Any:  # Lightning and L-BFGS run the forward and backward passes in here
        loss = closure()
        _checkpoint(optimizer)
        return loss

    return ((args[0], checked, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": checked})


def install() -> None:
    with attempt("torch", ["optimizer step"]):
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        register_optimizer_step_pre_hook(_before_step)
