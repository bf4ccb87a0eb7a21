"""The line that says where a run's figures come from."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path

from benchmarks import children

_DISTRIBUTIONS = {
    "torch": ("torch", "torchvision", "transformers", "ultralytics"),
    "mindspore": ("mindspore",),
    "paddle": ("paddlepaddle", "paddlepaddle-gpu"),
}


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def _versions(framework: str) -> list[str]:
    installed = children.evaluate(
        framework, "from importlib.metadata import distributions", "{d.name: d.version for d in distributions()}"
    )
    return [f"{name} {installed[name]}" for name in _DISTRIBUTIONS[framework] if name in installed]


def _accelerator(device: str) -> str:
    setup = f"import torch\nfrom benchmarks.workloads.torch import select\ndevice = torch.device(select({device!r}))"
    return children.evaluate("torch", setup, "getattr(torch, device.type).get_device_name(device)")


def describe(device: str, frameworks: Iterable[str]) -> str:
    pinned = f" pinned to {children.cores_for(device)} of them" if children.CAN_PIN else ""
    hardware = f"{_processor()}, {os.cpu_count()} cores, one thread{pinned}"
    if device != "cpu":
        hardware = f"{_accelerator(device)} ({device}); {hardware}"
    versions = [
        version for name in frameworks if Path(children.python_of(name)).exists() for version in _versions(name)
    ]
    return f"{hardware}; {platform.system()}, Python {platform.python_version()}, {', '.join(versions)}."
