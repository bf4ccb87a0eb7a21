"""MindSpore's workloads, in PyNative mode."""

from __future__ import annotations

import os
from collections.abc import Callable

import mindspore as ms
from mindspore.graph.api import _pynative_executor

_TARGETS = {"cpu": "CPU", "cuda": "GPU", "npu": "Ascend"}


def select(device: str) -> str:
    # With AVX-512, 2.10 gets oneDNN's reference convolution. That is a hundred times as slow, and would hide our cost.
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    kind, _, number = device.partition(":")
    ms.set_device(_TARGETS[kind], int(number) if number else None)
    ms.set_seed(0)
    return device


def use_one_thread() -> None:
    """MindSpore's queue threads spin while they wait. On one core that makes a step ten times as long."""
    ms.device_context.cpu.op_tuning.threads_num(1)
    ms.runtime.launch_blocking()


def synchronizer(device: str) -> Callable[[], object]:
    """Ops are queued even on the CPU, for which there is no public way to wait."""
    return _pynative_executor.sync
