"""Compile `device.cc` against the installed Paddle's headers, and have Paddle load it."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from safeops._core.errors import ConfigError


def load(device: str) -> ctypes.CDLL:
    if not (device.isascii() and device.isalnum() and device.islower()):
        raise ConfigError(f"a simulated device's name is lowercase letters and digits, not {device!r}")
    if os.name == "nt":
        raise ConfigError("Paddle has no custom devices on Windows, so none can be simulated there")
    if "paddle" in sys.modules:
        raise ConfigError("Paddle looks for devices only as it is imported, so simulate one before `import paddle`")
    spec = importlib.util.find_spec("paddle")
    if spec is None or spec.origin is None:
        raise ConfigError("the simulated Paddle device needs Paddle: pip install 'safeops[paddle]'")
    with tempfile.TemporaryDirectory(prefix="safeops-") as folder:
        library = Path(folder, "device.dylib" if sys.platform == "darwin" else "device.so")
        _compile(device, Path(spec.origin).with_name("include"), library)
        # The second variable quiets Paddle's report of each step of the loading.
        with mock.patch.dict(os.environ, CUSTOM_DEVICE_ROOT=folder, GLOG_minloglevel="1"):
            importlib.import_module("paddle").set_device("cpu")
        return ctypes.CDLL(str(library))


def _compile(device: str, headers: Path, library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    options = ["-std=c++17", "-shared", "-fPIC", f'-DSAFEOPS_DEVICE="{device}"', f"-I{headers}", f"-o{library}"]
    source = Path(__file__).with_name("device.cc")
    try:
        subprocess.run([*compiler, *options, str(source)], check=True, capture_output=True, text=True)
    except OSError as error:
        raise ConfigError(f"the simulated Paddle device needs a C++ compiler; set CXX to one ({error})") from None
    except subprocess.CalledProcessError as error:
        raise ConfigError(f"the simulated Paddle device did not compile:\n{error.stderr}") from None
