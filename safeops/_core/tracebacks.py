"""Keep our own frames out of the tracebacks that pytest and IPython show for our errors."""

from __future__ import annotations

import functools
import sys
from types import FrameType
from typing import Any

_MARK = "__tracebackhide__"


def _is_ours(name: object) -> bool:
    return isinstance(name, str) and name.startswith("safeops.")


def _is_for_the_user(caught: Any) -> bool:
    """Any other error may be a bug in safeops, and then its frames are wanted."""
    return caught is not None and type(caught.value).__module__ == "safeops"


@functools.lru_cache(maxsize=1)
def _mark_modules(imported: int) -> None:
    """A scan makes thousands of errors, so this runs again only when the number of imported modules has changed."""
    for name, module in list(sys.modules.items()):
        if _is_ours(name) and module is not None:
            vars(module)[_MARK] = _is_for_the_user


def hide_frames() -> None:
    """Called as an error is made, so a clean call pays nothing. pytest reads a module's mark, IPython a frame's."""
    _mark_modules(len(sys.modules))
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _is_ours(frame.f_globals.get("__name__")):
            frame.f_locals[_MARK] = _is_for_the_user
        frame = frame.f_back
