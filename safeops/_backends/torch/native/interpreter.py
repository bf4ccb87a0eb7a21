"""Where each release of CPython keeps a thread's frames, so that the gate can tell a call's line without the GIL."""

from __future__ import annotations

import sys
from typing import NamedTuple


class Layout(NamedTuple):
    """Offsets in bytes on a 64-bit machine, from `offsetof` on each release's headers. A build's trial tests them."""

    switches: int  # `context_ver` in `PyThreadState`, which `id` follows
    frame: int  # there too: the innermost frame, or the `_PyCFrame` that leads to it
    through: int  # `current_frame` in that `_PyCFrame`, or -1 if there is none
    code: int  # the last three are in a frame
    instruction: int
    caller: int


_LAYOUTS = {
    (3, 10): Layout(248, 24, -1, 32, 96, 24),
    (3, 11): Layout(232, 56, 8, 32, 56, 48),
    (3, 12): Layout(216, 56, 0, 0, 56, 8),
    (3, 13): Layout(216, 72, -1, 0, 56, 8),
    (3, 14): Layout(216, 72, -1, 0, 56, 8),
}
LAYOUT = _LAYOUTS.get(sys.version_info[:2]) if sys.implementation.name == "cpython" else None
