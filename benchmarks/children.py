"""Run code in a fresh interpreter of a framework's own environment, since no two can share one."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
_MARK = "benchmark result: "  # frameworks print too
CAN_PIN = sys.platform == "linux"
# The last cores, since the first serves interrupts.
_PIN = "import os; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-{}:])\n"
_VARIABLES = {
    **dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"], "1"),
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or a pool of idle compilers would outlive each killed worker
    "PYTHONHASHSEED": "0",
    "PYTHONPATH": str(ROOT),
    "HF_HUB_OFFLINE": "1",
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
}


class ChildError(RuntimeError):
    pass


def python_of(framework: str) -> str:
    if framework == "torch":
        return sys.executable
    return str(ROOT / ".venvs" / framework / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))


def cores_for(device: str) -> int:
    """An accelerator's driver and its backward pass have threads of their own, which must not queue for a core."""
    return 1 if device in ("cpu", "simulated") else 4


def evaluate(
    framework: str, setup: str, expression: str, variables: Mapping[str, str] | None = None, cores: int = 1
) -> Any:
    """The value of `expression`, through JSON, in a child that has no safeops setting and first runs `setup`."""
    python = python_of(framework)
    if not Path(python).exists():
        raise ChildError(f"{python} is missing; `make bench` creates it")
    code = f"{setup}\nresult = {expression}\nimport json; print('\\n' + {_MARK!r} + json.dumps(result))"
    code = _PIN.format(cores) + code if CAN_PIN else code
    dropped = ("SAFEOPS_", "CUDA_LAUNCH_BLOCKING", "PYTHONDONTWRITEBYTECODE")  # an installed package has its bytecode
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    with tempfile.TemporaryDirectory() as folder:  # for the logs and settings that frameworks leave behind
        environment = {**inherited, **_VARIABLES, "YOLO_CONFIG_DIR": folder, **(variables or {})}
        child = subprocess.run([python, "-c", code], cwd=folder, env=environment, capture_output=True, text=True)
    if child.returncode:
        raise ChildError(f"{python} exited with status {child.returncode}:\n{child.stderr}")
    return json.loads(child.stdout.rpartition(_MARK)[2].splitlines()[0])


def call(framework: str, function: Callable, *arguments: Any, **options: Any) -> Any:
    """Call a function of this package in a child. Its arguments must be literals; the options are `evaluate`'s."""
    spec = sys.modules[function.__module__].__spec__  # which has the real name of a module run with -m
    assert spec is not None
    return evaluate(framework, f"import {spec.name} as m", f"m.{function.__name__}(*{arguments!r})", **options)
