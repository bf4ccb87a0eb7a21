"""Keep `for x in dataset` from taking a refusal for the end of the data.

Python iterates over an object that has no `__iter__` by calling `__getitem__` until it raises an `IndexError`.
"""

from __future__ import annotations

import ast
import dis
import linecache
import sys
from types import FrameType

from safeops._core.errors import BadIndexError, BadInputError, SafeOpsError

# On the host the frameworks raise an IndexError for these themselves, and a dataset may end in that way.
_LOOKUPS = frozenset({"index", "index_select", "take", "embedding"})
_CAUGHT_BY = frozenset({"BadIndexError", "IndexError", "LookupError"})


def unlike_end_of_data(error: SafeOpsError) -> SafeOpsError:
    """`error`, or a plain `BadInputError` like it if an iteration would swallow it."""
    if not isinstance(error, BadIndexError) or (error.op in _LOOKUPS and error.device == "cpu"):
        return error
    frames = [sys._getframe(1)]
    while not _is_iterated(frames[-1]):
        if frames[-1].f_back is None:
            return error
        frames.append(frames[-1].f_back)
    return error if any(map(_expects_index_error, frames)) else BadInputError(*error.args, **vars(error))


def _is_iterated(frame: FrameType) -> bool:
    code, caller = frame.f_code, frame.f_back
    if code.co_name != "__getitem__" or caller is None or not code.co_argcount:
        return False
    if hasattr(type(frame.f_locals.get(code.co_varnames[0])), "__iter__"):
        return False
    calling = [each for each in dis.get_instructions(caller.f_code) if each.offset <= caller.f_lasti][-1].opname
    return not calling.startswith("BINARY_") and not ("CALL" in calling and "__getitem__" in caller.f_code.co_names)


def _expects_index_error(frame: FrameType) -> bool:
    """Whether its line is in a `try` that names one of our error's index types."""
    if _CAUGHT_BY.isdisjoint(frame.f_code.co_names):
        return False
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except (SyntaxError, SystemError):  # the file has changed, or Python 3.11 is parsing on another thread too
        return False
    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and node.body[0].lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0):
            named = (part for handler in node.handlers if handler.type for part in ast.walk(handler.type))
            if any(getattr(part, "id", getattr(part, "attr", None)) in _CAUGHT_BY for part in named):
                return True
    return False
