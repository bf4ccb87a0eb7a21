"""PyTorch's workloads."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import psutil
import torch
import torch._dynamo  # an optimizer imports it, which would cost each forked worker seconds

from benchmarks import timing
from benchmarks.workloads.torch.modes import Counter


def select(device: str) -> str:
    torch.set_num_threads(1)
    if device.startswith("npu"):
        importlib.import_module("torch_npu")
    torch.manual_seed(0)
    return device


def simulate() -> str:
    from safeops import testing

    select("cpu")
    testing.simulate("npu")
    os.environ["SAFEOPS_DEVICES"] = "npu"  # the device computes with CPU kernels, which must not be guarded again
    return "npu"


def synchronizer(device: str) -> Callable[[], object]:
    if device == "cpu":
        return lambda: None
    module = getattr(torch, torch.device(device).type)
    return (lambda: module.synchronize(device)) if ":" in device else module.synchronize


def _simulator() -> Any:
    from safeops import testing  # not at the top, since most stock workers must run without safeops

    return testing.simulate("npu")


def count_syncs(call: Callable[[], object]) -> int:
    device = _simulator()
    before = device.syncs
    call()
    return device.syncs - before


def count_launches(call: Callable[[], object]) -> int:
    with _simulator()._record() as recording:
        call()
    return len(recording.work)


def host_seconds(call: Callable[[], object], calls: int) -> float:
    """The time of a call on the simulated device, less the time that the host spent doing the device's work."""
    with _simulator()._record() as recording:
        seconds = timing.seconds_per_call(call, calls)
    return seconds - recording.seconds / calls


def count_checked(call: Callable[[], object]) -> int:
    """Forward calls in which the portable path checks values on a device.

    Gradients and sync points are left out, so that their cost is charged to these calls. So are calls that need no
    launch, such as `t[mask]` or an index on the host, which would make the average look better.
    """
    from safeops._core.runtime import screening

    with mock.patch.object(screening, "apply", wraps=screening.apply) as apply:
        call()
    checked = ([bound.values for bound in each.args[1]] for each in apply.call_args_list)
    return sum(any(values.numel() and not values.is_cpu for values in tensors) for tensors in checked)


def count_selected(call: Callable[[], object]) -> int:
    """Calls of ops with a `BackendSelect` kernel. safeops intercepts those that it adds to stock's count."""
    with Counter() as counter:
        call()
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return sum(count for name, count in counter.calls.items() if has_kernel(name, "BackendSelect"))


def count_grown_bytes(call: Callable[[], object]) -> int:
    """By how much the process grows over more calls than safeops keeps batches for."""
    before = psutil.Process().memory_info().rss
    for _ in range(140):
        call()
    return psutil.Process().memory_info().rss - before


def training(optimizer: torch.optim.Optimizer, loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step
