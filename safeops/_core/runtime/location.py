"""Find the user's line, and the library line that made a call, on the current stack."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from safeops._core import classes
from safeops._core.catalog import FRAMEWORKS
from safeops._core.terminal import inert

_USER, _LIBRARY, _FRAMEWORK, _HIDDEN = range(4)
_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))) + os.sep
_STANDARD_FOLDER = os.path.dirname(os.path.abspath(getattr(os, "__file__", sys.executable))) + os.sep
# Inductor names its code by a hash.
_GENERATED = re.compile(r".*[\\/](?P<folder>[a-z0-9]{2})[\\/]c(?P=folder)[a-z0-9]{49}\.py")
# PyG writes a layer's code to a temporary file, named after its class or module and eight random letters.
_TEMPLATED = re.compile(r"(torch_geometric\..*|.*_(propagate|edge_updater))_[a-z0-9_]{8}\.py")
# What pip writes for a command: a script with no suffix beside the interpreter, or on Windows a zipped program.
_LAUNCHER = re.compile(r".*[\\/]bin[\\/](?![^\\/]*\.py$)[^\\/]+|.*\.exe[\\/]__main__\.py|.*-script\.pyw?")
_INSTALLED = re.compile(r".*[\\/](?:site|dist)-packages[\\/](?P<path>(?P<package>[^\\/]+).*)")


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        if self == _NO_FRAME:
            return self.file
        cell = _cell(self.file)
        if cell:
            return f"{cell}:{self.number}"
        installed = _INSTALLED.match(self.file)
        if installed:
            return f"{installed['path']}:{self.number}"
        try:
            return inert(f"{self.file.removeprefix(os.path.join(os.getcwd(), ''))}:{self.number}")
        except OSError:  # the working directory was deleted
            return f"{self.file}:{self.number}"


class Location(NamedTuple):
    user: Line
    library: Line | None = None


# A device's autograd thread runs no Python of the user's.
_NO_FRAME = Line("<backward pass>", 0)


def _cell(file: str) -> str | None:
    """`Cell In[3]`, for the name under which IPython compiled that cell. It tells since 8.5."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    describe = getattr(getattr(shell, "compile", None), "format_code_name", None)
    words = describe and describe(file)
    return " ".join(words) if words else None


def _is_launcher(file: str) -> bool:
    """A project's own `bin/train` is the user's, so the folder must be one that Python installs commands in."""
    if not _LAUNCHER.fullmatch(file):
        return False
    import sysconfig

    folders = {
        os.path.dirname(sys.executable),
        *(sysconfig.get_path("scripts", s) for s in sysconfig.get_scheme_names()),
    }
    return os.path.realpath(file).startswith(tuple(os.path.join(os.path.realpath(folder), "") for folder in folders))


@functools.cache
def is_compiled(file: str) -> bool:
    """Whether torch.compile wrote it."""
    return _GENERATED.fullmatch(file) is not None


@functools.cache
def origin(file: str) -> int:
    """The lower it is, the more a line of this file tells the user."""
    if (
        os.path.abspath(file).startswith(_OWN_FOLDER)
        or file.startswith(("<frozen ", "<eval_with_key>"))
        or is_compiled(file)
        or _TEMPLATED.fullmatch(os.path.basename(file))
        or _is_launcher(os.path.abspath(file))
    ):
        return _HIDDEN
    installed = _INSTALLED.match(file)
    if installed is None:
        return _HIDDEN if file.startswith(_STANDARD_FOLDER) else _USER
    package = installed["package"]
    return _FRAMEWORK if package in FRAMEWORKS else _HIDDEN if package == "wrapt" else _LIBRARY


def is_users(file: str) -> bool:
    return origin(file) == _USER


def locate() -> Location:
    """Cheap enough for every deferred or remedied call: it builds no text and reads no locals."""
    frame: FrameType | None = sys._getframe(1)
    library: Line | None = None
    library_rank = _HIDDEN
    while frame is not None:
        file = frame.f_code.co_filename
        rank = origin(file)
        if rank == _USER:
            return Location(Line(file, frame.f_lineno), library)
        if rank < library_rank:  # a model's own package says more than the framework's plumbing
            library, library_rank = Line(file, frame.f_lineno), rank
        frame = frame.f_back
    return joined(None, library)


def in_compiled_code() -> bool:
    """Whether a compiled graph made this call, with no code of the user's or of a library's between."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_compiled(file := frame.f_code.co_filename):
        if origin(file) < _FRAMEWORK:
            return False
        frame = frame.f_back
    return frame is not None


def chosen(lines: Iterable[Line]) -> tuple[Line | None, Line | None]:
    """The user's line and the library's, as `locate` would pick them from a stack that was recorded earlier."""
    library, library_rank = None, _HIDDEN
    for line in lines:
        rank = origin(line.file)
        if rank == _USER:
            return line, library
        if rank < library_rank:
            library, library_rank = line, rank
    return None, library


def joined(user: Line | None, library: Line | None) -> Location:
    return Location(user, library) if user else Location(library or _NO_FRAME)


def selves(kind: type = object) -> list[Any]:
    """The `self` of each method on the stack that is a `kind`, innermost first. Too slow for every call."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and _may_serve(frame, kind):
            found.append(frame.f_locals.get("self"))
        frame = frame.f_back
    return [each for each in found if issubclass(type(each), kind)]


def _may_serve(method: FrameType, kind: type) -> bool:
    """Before Python 3.13, reading a frame's locals keeps them alive, so the methods of unrelated classes go unread."""
    owner: Any = method.f_globals.get(getattr(method.f_code, "co_qualname", "").rpartition(".")[0])
    if not issubclass(type(owner), type) or issubclass(owner, kind):
        return True
    return any(issubclass(child, kind) for child in classes.family(owner))
