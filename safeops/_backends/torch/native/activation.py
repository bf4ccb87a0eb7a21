"""Decide whether to use the native checks. Nothing here starts a device, so an import does not spoil a later fork."""

from __future__ import annotations

import glob
import importlib.util
import os
import sys
import sysconfig

import torch

from safeops._backends.torch.intercept import mechanism
from safeops._backends.torch.native import building, gates, interpreter
from safeops._backends.torch.native.cache import Cache
from safeops._backends.torch.native.library import NativeError
from safeops._backends.torch.native.records import RECORDS
from safeops._core import catalog
from safeops._core.runtime.state import state

_STATUS = ("torch", catalog.NATIVE)


def prepare(setting: str) -> None:
    """Make the native checks ready if `setting` asks for them. With `on`, a failure is a ConfigError."""
    state.native_records["torch"] = RECORDS
    try:
        if RECORDS.library is None and (setting == "on" or RECORDS.failure is None):
            state.status[_STATUS] = "SAFEOPS_NATIVE is off" if setting == "off" else _start(setting)
        if RECORDS.library is not None:
            gates.cover()
    except (NativeError, OSError) as error:
        reason = str(error) if isinstance(error, NativeError) else f"its cache cannot be used ({error})"
        state.status[_STATUS] = RECORDS.failure = reason
        if setting == "on":
            RECORDS.insist()
        RECORDS.give_up("torch", reason)


def _start(setting: str) -> str | None:
    """Load the library, building it if need be. Returns None, or why it is not wanted."""
    wanted, unfit = setting == "on" or _has_accelerator(), _why_unfit()
    if unfit is not None:
        if wanted:
            raise NativeError(unfit)
        return unfit
    cache = Cache()
    if not wanted and not cache.libraries():
        return "they are not built, and there is no accelerator; `safeops build` builds them"
    gates.load(cache.sound_library() or building.build(cache, retry=setting == "on"))
    return None


def _has_accelerator() -> bool:
    """Whether this torch can drive a device whose file is there. WSL shows every GPU as /dev/dxg."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    files = {
        "/dev/nvidia[0-9]* /dev/kfd /dev/dxg": bool(torch.version.cuda or torch.version.hip) and not is_hidden,
        "/dev/dri/renderD* /dev/dxg": bool(getattr(torch.version, "xpu", None)),
        "/dev/davinci[0-9]*": "torch_npu" in sys.modules or importlib.util.find_spec("torch_npu") is not None,
    }
    return any(glob.glob(pattern) for patterns, usable in files.items() if usable for pattern in patterns.split())


def _why_unfit() -> str | None:
    if sys.platform != "linux":
        return "the native checks are for Linux only"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "the native checks need a Python with a GIL"
    if not mechanism.replaces_kernels():
        return f"the native checks need torch 2.9 or later, not {torch.__version__}"
    if interpreter.LAYOUT is None:
        return f"the native checks need CPython 3.10 to 3.14, not {sys.implementation.cache_tag}"
    return None
