"""A forward pass that may hold a made-up value spoils every later step whose gradients flow through it.

Paddle's tensors cannot be found after a fault, as torch's can. So a result gets a hook while its checks are waiting.
"""

from __future__ import annotations

import weakref
from typing import Any

import paddle
from paddle import Tensor

from safeops._core import containers
from safeops._core.errors import SafeOpsError
from safeops._core.identity import ByIdentity
from safeops._core.runtime import sync_points
from safeops._core.runtime.forgiveness import forgiven
from safeops._core.runtime.state import state
from safeops._training import reuse


class _Watch:
    """The hook on one call's results. It lives as long as their graph."""

    def __init__(self) -> None:
        self.owner = weakref.ref(state.caller())
        self.fault: SafeOpsError | None = None

    def __call__(self, gradient: Any) -> None:
        if self.fault is not None:
            self.owner = weakref.ref(state.caller())
            _reached.add(self)


_waiting: ByIdentity[_Watch, None] = ByIdentity()
_reached: set[_Watch] = set()  # by a backward pass, since the last step


@forgiven("result")
def watch(result: Any) -> None:
    if state.busy and paddle.in_dynamic_mode():
        hook = _Watch()
        for _, leaf in containers.leaves(result):
            if isinstance(leaf, Tensor) and not (leaf.stop_gradient or leaf.is_leaf):
                leaf.register_hook(hook)
                _waiting[hook] = None


def settle(fault: SafeOpsError | None) -> None:
    """The checks that the caller's step answers for have been read, and this is what they found."""
    for hook in _waiting:
        if sync_points.step_answers_for(hook.owner()):
            _waiting.pop(hook, None)
            hook.fault = reuse.again(fault) if fault is not None and reuse.spoils(fault) else None


def take_reused() -> SafeOpsError | None:
    """The fault that a backward pass for the caller's step has brought back."""
    own = [hook for hook in list(_reached) if sync_points.step_answers_for(hook.owner())]
    _reached.difference_update(own)
    return next((reuse.again(hook.fault) for hook in own if hook.fault is not None), None)
