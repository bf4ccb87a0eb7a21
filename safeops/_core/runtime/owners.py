"""Whom a fault belongs to: the asyncio task that is running, or else the thread."""

from __future__ import annotations

import sys
import threading
from typing import Any


class Owner:
    """Stands for a thread, or for one job on a pool's thread, and is freed when that ends. A task stands for itself."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def done(self) -> bool:
        return False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.owner = Owner()
        self.principal: Any = None  # the owner whose optimizer step this thread is taking


thread = _Thread()


def running() -> Any:
    if thread.principal is not None:
        return thread.principal
    asyncio = sys.modules.get("asyncio.tasks")
    loop = asyncio and sys.modules["asyncio.events"]._get_running_loop()
    return (asyncio and loop and asyncio.current_task(loop)) or thread.owner
