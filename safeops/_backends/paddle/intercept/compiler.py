"""Keep the bytecode compiler of `to_static` out of safeops.

After a graph break it compiles every Python frame that runs, and it fails on ours and on those of the libraries
that we call. None of them holds any of the user's graph.
"""

from __future__ import annotations

import importlib.util
import logging
import os
import sysconfig
from pathlib import Path
from typing import Any, Callable

import wrapt

from safeops._backends.paddle import tensors
from safeops._core.runtime.installation import attempt

_PACKAGES = ("safeops", "wrapt", "packaging", "tomli")


def _uncompiled(function: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    callback = tensors.core.set_eval_frame(None)
    try:
        return function(*args, **kwargs)
    finally:
        tensors.core.set_eval_frame(callback)


def install() -> None:
    skip = getattr(tensors.core, "eval_frame_skip_file_prefix", None)  # private, and as old as that compiler: 2.6
    if skip is None:
        return
    with attempt("paddle", ["to_static"]):
        standard = Path(sysconfig.get_path("stdlib")).iterdir()
        paths = [path for path in standard if not path.name.endswith("-packages")]
        paths += [Path(spec.origin).parent for spec in map(importlib.util.find_spec, _PACKAGES) if spec and spec.origin]
        prefixes = [str(path) if path.suffix else f"{path}{os.sep}" for path in paths]
        skip((*prefixes, "<string>"))  # the last is where the methods of a dataclass come from
        wrapt.wrap_function_wrapper(logging.getLogger("safeops"), "handle", _uncompiled)  # handlers can be anyone's
