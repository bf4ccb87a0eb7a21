"""Keep autograd's device thread from aborting the process.

torch calls the device's Python guard from that thread, in places that cannot take an exception.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import threading
from typing import Any

import torch

from safeops.testing._torch import memory

_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1
_raise_pending_error = ctypes.pythonapi.PyErr_Occurred  # ctypes raises whatever is pending after the call
_set_aside: list[BaseException] = []
_probing = threading.Lock()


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
    thread_owner: int | None = None  # a process id: the device's thread does not survive a fork
    probed = False

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        with _probing:
            if not self.probed:
                probe = threading.Thread(target=self._probe)  # out of reach of the caller's modes
                probe.start()
                probe.join()
                self.probed = True
        threaded = self.thread_owner is not None and torch.autograd.is_multithreading_enabled()
        try:
            with torch.autograd.set_multithreading_enabled(threaded):
                return super().run_backward(*args, **kwargs)
        except SystemError:  # torch found no error to pass on
            if not _set_aside:
                raise
        raise _set_aside.pop()

    def _probe(self) -> None:
        """Autograd starts its threads once, so a device added after the first backward pass has none."""
        with contextlib.suppress(RuntimeError):
            self._visit_thread()
            self.thread_owner = os.getpid()

    def wait_for_thread(self) -> None:
        """The thread tidies up after `backward()` returns, and aborts if Python has shut down meanwhile."""
        if self.thread_owner == os.getpid():
            self._visit_thread()

    def _visit_thread(self) -> None:
        """A backward pass that launches no kernel and leaves the thread no Python object to release."""
        leaf, gradient = (memory.on_device(torch.zeros(1, device=memory.CPU)) for _ in range(2))
        with torch.enable_grad():
            root = leaf.requires_grad_().view(1)
        leaf.requires_grad_(False)
        super().run_backward((root,), (gradient,), False, False, (), True, True)


def install() -> None:
    engine = torch.autograd.Variable._execution_engine = _Engine()
    atexit.register(engine.wait_for_thread)
