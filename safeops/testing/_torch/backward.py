"""Keep autograd's device thread from aborting the process.

torch calls the device's Python guard from that thread, in places that cannot take an exception.
"""

from __future__ import annotations

import atexit
import ctypes
import os
from typing import Any

import torch

from safeops.testing._simulator import Simulator

_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1
_raise_pending_error = ctypes.pythonapi.PyErr_Occurred  # ctypes raises whatever is pending after the call
_set_aside: list[BaseException] = []


class DeviceGuard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        # When a hook or a custom Function raises, torch calls this with the error still pending, and
        # would abort if it were still pending on return.
        try:
            _raise_pending_error()
        except BaseException as error:
            _set_aside.append(error)
        return _DEVICE_TYPE


class _Engine(torch._C._ImperativeEngine):
    used_by: int | None = None  # a process id: autograd's threads do not survive a fork

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        _Engine.used_by = _Engine.used_by or os.getpid()
        try:
            return super().run_backward(*args, **kwargs)
        except SystemError:  # torch found no error to pass on
            if not _set_aside:
                raise
        raise _set_aside.pop()


def _wait_for_thread(simulator: Simulator) -> None:
    """Run one last backward pass, made to leave the thread no Python object to release.

    The thread tidies up after `backward()` has returned, and aborts if Python has shut down meanwhile.
    """
    if _Engine.used_by != os.getpid():
        return
    state = dict(vars(simulator))  # later exit handlers may still use the device
    simulator._defects, simulator._dead = {}, False
    leaf = torch.zeros(1, dtype=torch.float32, device=simulator._name, requires_grad=True)
    torch.autograd.Variable._execution_engine.run_backward(
        (leaf,), (torch.zeros_like(leaf),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )
    vars(simulator).update(state)


def install(simulator: Simulator) -> None:
    torch.autograd.Variable._execution_engine = _Engine()
    atexit.register(_wait_for_thread, simulator)
